"""Where one contender runs: a folder, a port, and processes that can be frozen between turns."""

import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

HOST = "127.0.0.1"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "ORT_DISABLE_TELEMETRY": "1"}
START_SECONDS = 180


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class Stage:
    def __init__(self, folder: Path, log: Path) -> None:
        self.folder, self.log, self.port = folder, log, free_port()
        self.grpc_port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.remark = ""  # For what shows only once the server runs; it is reported with the settings.
        self._process: subprocess.Popen[bytes] | None = None

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def launch(self, *command: object, ready: str, **variables: str) -> None:
        """Start the server, and wait until it answers a GET of `ready`."""
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [str(each) for each in command],
                cwd=self.folder,
                env=os.environ | NO_TELEMETRY | {"TMPDIR": str(self.folder)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Some peers signal their whole process group as they end.
            )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), closing(HTTPConnection(HOST, self.port, timeout=5)) as probe:
                probe.request("GET", ready)
                if probe.getresponse().status == 200:
                    return self._require_loopback()
            time.sleep(0.2)
        last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"did not start; {self.log.name} ends with: {last[-200:]}")

    def freeze(self) -> None:
        """Some servers poll while idle, which would tax whoever is being measured."""
        time.sleep(0.3)  # Requests that a load left behind would otherwise time out while frozen.
        _each(self._tree(), psutil.Process.suspend)

    def thaw(self) -> None:
        _each(self._tree(), psutil.Process.resume)

    def close(self) -> None:
        tree = self._tree()
        self.thaw()
        _each(tree[:1], psutil.Process.terminate)
        psutil.wait_procs(tree[:1], timeout=5)
        _each(tree, psutil.Process.kill)

    def _tree(self) -> list[psutil.Process]:
        if self._process is None or self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def _require_loopback(self) -> None:
        pids = {each.pid for each in self._tree()}
        for each in psutil.net_connections("tcp"):
            if each.pid in pids and each.status == psutil.CONN_LISTEN and not each.laddr.ip.endswith(HOST):
                raise RuntimeError(f"listens on {each.laddr.ip} port {each.laddr.port}, beyond loopback")


def _each(processes: list[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)
