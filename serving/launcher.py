"""Where a pool gets its workers from, and the launcher that starts them on this machine."""

import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from backends.messages import Assignment
from backends.options import unknown
from serving.errors import ModelbayError
from serving.wire import Channel

Output = Callable[[int, str], None]
"""Takes a worker's pid and one line that it wrote."""

_LONGEST_LINE = 8192
_MEMORY_CHECK_SECONDS = 0.02
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_SECRETS = ("MODELBAY_TOKEN", "MODELBAY_PREDICT_TOKEN")
_OUR_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_CACHES = (
    "TMPDIR",
    "HF_MODULES_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR",
)
"""Where libraries write what they derive from a model."""
_NO_CALLS_HOME = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Process(Protocol):
    pid: int
    channel: Channel
    alive: bool
    over_limit: bool
    """Whether `limit_memory` has killed it."""

    def limit_memory(self, limit: int) -> None:
        """Kill the worker if it has more bytes resident than this, now or later."""

    def log_stack(self) -> None:
        """Have the worker write what it is doing to its output."""

    def end(self, grace: float) -> str:
        """Kill the worker unless it exits within `grace` seconds. Says how it ended, once it is gone."""


class Launcher(Protocol):
    def check(self, environment: str | None) -> None:
        """Raise if no worker could be started in this environment."""

    def launch(
        self, assignment: Assignment, environment: str | None, output: Output, on_exit: Callable[[], None]
    ) -> Process: ...


class LocalLauncher:
    def __init__(self, temporary: Path, environments: Mapping[str, Path]) -> None:
        self._temporary, self._environments = temporary, environments

    def check(self, environment: str | None) -> None:
        self._python(environment)

    def launch(
        self, assignment: Assignment, environment: str | None, output: Output, on_exit: Callable[[], None]
    ) -> Process:
        python = self._python(environment)
        scratch = tempfile.mkdtemp(dir=Path(assignment.path).parent if assignment.sealed else self._temporary)
        return _Subprocess(python, assignment, scratch, output, on_exit)

    def _python(self, environment: str | None) -> Path | None:
        if environment is None:
            return None
        if environment not in self._environments:
            problem = unknown("environment", environment, self._environments)
            raise ModelbayError(
                "invalid_input", f"{problem} (the server's `environments` names them)", "environment"
            )
        python = self._environments[environment]
        python = python / "bin/python" if python.is_dir() else python
        if not shutil.which(python):
            raise ModelbayError(
                "load_failed", f'the environment "{environment}" has no interpreter at {python}'
            )
        return python


class _Subprocess:
    def __init__(
        self,
        python: Path | None,
        assignment: Assignment,
        scratch: str,
        output: Output,
        on_exit: Callable[[], None],
    ) -> None:
        ours, theirs = socket.socketpair()
        # A pipe, because a socket raises no signal while a thread waits on it.
        reading, writing = os.pipe()
        their_lifeline, self._lifeline = io.FileIO(reading), io.FileIO(writing, "w")
        with theirs, their_lifeline:
            descriptors = (theirs.fileno(), their_lifeline.fileno())
            self._popen = subprocess.Popen(
                # -P: the bundle's files must not shadow modules before the worker is ready for that.
                [
                    python or sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "serving.worker",
                    *map(str, descriptors),
                    scratch,
                ],
                pass_fds=descriptors,
                cwd=assignment.path,
                env=_variables(assignment.threads, python)
                | dict.fromkeys(_CACHES * assignment.sealed, scratch),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # One signal to the group then ends whatever the model started.
            )
        self.pid, self.channel, self.alive = self._popen.pid, Channel(ours), True
        self._scratch = scratch
        self.over_limit, self._limit = False, 0
        self._reader = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._waiter = threading.Thread(target=self._wait, args=(on_exit,), daemon=True)
        self._reader.start()
        self._waiter.start()

    def limit_memory(self, limit: int) -> None:
        """Watched from outside: a limit on address space would also count what is only reserved, and a
        thread of the worker's would not run while the model holds the GIL.
        """

        def watch() -> None:
            while self.alive:
                time.sleep(_MEMORY_CHECK_SECONDS)
                self._check_memory()

        is_watched, self._limit = bool(self._limit), limit
        self._check_memory()
        if not is_watched:
            threading.Thread(target=watch, daemon=True).start()

    def log_stack(self) -> None:
        self._popen.send_signal(signal.SIGUSR1)

    def end(self, grace: float) -> str:
        self._waiter.join(grace)
        self._popen.kill()
        self._waiter.join()
        self._reader.join(1)  # A process that left the group may hold the pipe for ever.
        self.channel.close()
        self._lifeline.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self.over_limit:
            return f"outgrew memory_limit ({self._limit / (1 << 20):,.0f} MiB) and was ended"
        return _cause(self._popen.returncode)

    def _check_memory(self) -> None:
        with suppress(OSError):  # It has just ended.
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            if self.alive and pages * os.sysconf("SC_PAGE_SIZE") > self._limit:
                self.over_limit = True
                self._popen.kill()

    def _read(self, output: Output) -> None:
        assert self._popen.stdout
        with self._popen.stdout as stream:
            while line := stream.readline(_LONGEST_LINE):
                output(self.pid, line.decode(errors="replace").rstrip())

    def _wait(self, on_exit: Callable[[], None]) -> None:
        self._popen.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.alive = False
        self.channel.interrupt()
        on_exit()


def _cause(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out)" if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


def _variables(threads: int, other_python: Path | None) -> dict[str, str]:
    left_out = (*_SECRETS, *(_OUR_PYTHON if other_python else ()))
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    if other_python:
        environment["PATH"] = os.pathsep.join([str(other_python.parent), *os.get_exec_path()])
    if search_path := environment.get("PYTHONPATH"):  # The worker runs in another folder.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    python = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
    return environment | python | _NO_CALLS_HOME | dict.fromkeys(_THREAD_VARIABLES, str(threads))
