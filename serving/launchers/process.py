"""One worker, as a subprocess of this one."""

import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from serving.errors import ModelbayError
from serving.launchers.memory import MemoryUse, read_memory
from serving.launchers.output import forward_lines
from serving.worker.protocol import hang_up

_MEMORY_CHECK_SECONDS = 0.02
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
# OpenMP's idle threads spin for milliseconds by default. On a shared core, that keeps the thread that they
# wait for from running, in each of a forward pass's hundreds of products.
_SPINS_BEFORE_SLEEP = 300
SECRET_VARIABLES = ("MODELBAY_TOKEN", "MODELBAY_TOKEN_SHA256", "MODELBAY_PREDICT_TOKEN", "MODELBAY_TO_TOKEN")
_SERVER_PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_OFFLINE_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",  # On a GPU, transformers would fetch kernels from the Hub, and fail to load.
}


def find_python(environment: Path | None) -> Path | None:
    """Return the interpreter of a virtual environment, or the path itself if that is an interpreter."""
    python = environment / "bin/python" if environment and environment.is_dir() else environment
    if python and not shutil.which(python):
        raise ModelbayError("load_failed", f"the environment has no interpreter at {python}")
    return python


class Subprocess:
    """A `Process` on this machine, owned by a replica, or by a `Host` on a cluster.

    One thread of its own reads the output, one waits for the exit, and `limit_memory` starts a third.
    """

    node: str | None = None
    stranded = False

    def __init__(
        self,
        python: Path | None,
        folder: str,
        scratch: str,
        threads: int,
        variables: Mapping[str, str],
        output: Callable[[int, str], None],
        shared_descriptor: int | None = None,
    ) -> None:
        self.socket, worker_socket = socket.socketpair()
        # The lifeline closes when this process dies, which tells the worker to exit.
        # It is a pipe, because a socket raises no signal while a thread waits on it.
        reading, writing = os.pipe()
        worker_lifeline, self._lifeline = io.FileIO(reading), io.FileIO(writing, "w")
        with worker_socket, worker_lifeline, ExitStack() as on_failure:
            on_failure.callback(self._close_descriptors)
            descriptors = [worker_socket.fileno(), worker_lifeline.fileno()]
            arguments = [*map(str, descriptors), scratch]
            if shared_descriptor is not None:
                descriptors.append(shared_descriptor)
                arguments.append(str(shared_descriptor))
            self._popen = subprocess.Popen(
                # -P: the bundle's files must not shadow modules before the worker is ready for that.
                [python or sys.executable, "-P", "-u", "-m", "serving.worker", *arguments],
                pass_fds=descriptors,
                cwd=folder,
                env={**worker_variables(threads, python), **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                bufsize=0,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # One signal to the group then ends whatever the model started.
            )
            on_failure.pop_all()
        self.pid = self._popen.pid
        self.folder = folder
        self.alive = True
        self.over_limit = False
        self._scratch = scratch
        self._limit = 0
        self._killed = False
        self._reader = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._waiter = threading.Thread(target=self._wait, daemon=True)
        self._reader.start()
        self._waiter.start()

    def memory(self) -> MemoryUse | None:
        return read_memory(self.pid) if self.alive else None

    def limit_memory(self, limit: int) -> None:
        """Poll the worker's resident memory, and kill the worker if it exceeds `limit` bytes.

        This is watched from outside: a limit on address space would also count memory that is only reserved,
        and a thread in the worker would not run while the model holds the GIL.
        """

        def watch() -> None:
            while self.alive:
                time.sleep(_MEMORY_CHECK_SECONDS)
                self._check_memory()

        is_watched = bool(self._limit)
        self._limit = limit
        self._check_memory()
        if not is_watched:
            threading.Thread(target=watch, daemon=True).start()

    def log_stack(self) -> None:
        self._popen.send_signal(signal.SIGUSR1)

    def kill(self, grace: float) -> None:
        """Kill the worker unless it exits within `grace` seconds."""
        self._waiter.join(grace)
        if self._popen.returncode is None:
            self._killed = True
            self._popen.kill()

    def end(self, grace: float) -> str:
        self.kill(grace)
        self._waiter.join()
        self._reader.join(1)  # A process that left the group may hold the pipe for ever.
        self._close_descriptors()
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self.over_limit:
            return f"outgrew memory_limit ({self._limit / (1 << 20):,.0f} MiB) and was ended"
        if self._killed and self._popen.returncode == -signal.SIGKILL:
            return "stopped answering but did not exit, so the server killed it"
        return _describe_exit(self._popen.returncode)

    def _close_descriptors(self) -> None:
        self.socket.close()
        self._lifeline.close()

    def _check_memory(self) -> None:
        use = self.memory()
        if use and use.resident > self._limit:
            self.over_limit = True
            self._popen.kill()

    def _read(self, output: Callable[[int, str], None]) -> None:
        assert isinstance(self._popen.stdout, io.RawIOBase)
        with self._popen.stdout as pipe:
            forward_lines(pipe, lambda line: output(self.pid, line))

    def _wait(self) -> None:
        self._popen.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.alive = False
        hang_up(self.socket)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out)" if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


def worker_variables(threads: int, other_python: Path | None) -> dict[str, str]:
    """Build a worker's environment: the server's, without its tokens, offline, and with thread limits."""
    left_out = (*SECRET_VARIABLES, *(_SERVER_PYTHON_VARIABLES if other_python else ()))
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    if other_python:
        environment["PATH"] = os.pathsep.join([str(other_python.parent), *os.get_exec_path()])
    if search_path := environment.get("PYTHONPATH"):  # The worker runs in another folder.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    python = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
    if "OMP_WAIT_POLICY" not in environment:
        environment.setdefault("GOMP_SPINCOUNT", str(_SPINS_BEFORE_SLEEP))
    return environment | python | _OFFLINE_VARIABLES | dict.fromkeys(_THREAD_VARIABLES, str(threads))
