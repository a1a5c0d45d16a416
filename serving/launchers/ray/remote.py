"""The server's end of one worker on a node."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from serving.errors import ModelbayError
from serving.launchers.base import Output, WorkerSpec
from serving.launchers.ray.host import CHUNK
from serving.worker.protocol import hang_up

_MAX_PLACEMENT_SECONDS = 60.0
_MAX_CALL_SECONDS = 5.0  # For calls that must not hang on a node that is gone.


class _Ended(Exception):
    """Raised in a relay thread once `end` has been called, to stop it waiting."""


class RemoteProcess:
    """A `Process` on a cluster node, owned by a replica.

    Two threads of its own relay the channel's bytes through the node's actor, one in each direction.
    """

    def __init__(
        self,
        place: Callable[[], Any],
        kill: Callable[[Any], None],
        spec: WorkerSpec,
        needs: Mapping[str, float],
        python: Path | None,
        output: Output,
    ) -> None:
        self.socket, self._relay = socket.socketpair()
        self.alive = True
        self.pid = 0
        self.folder = ""
        self.node: str | None = None
        self.over_limit = False
        self.stranded = False
        self._host: Any = None
        self._cause = "was ended"
        self._ending = threading.Event()

        def supervise() -> None:
            try:
                self._host = place()
                self._start(spec, needs, python)
                threading.Thread(target=self._relay_to_worker, daemon=True).start()
                self._relay_from_worker(output)
            except _Ended:
                pass
            except Exception as error:
                self.stranded = bool(self.pid)
                where = f" on {self.node}" if self.node else ""
                self._cause = (
                    f"{'was lost' if self.pid else 'could not start'}{where}: {summarize_error(error)}"
                )
            self.alive = False
            hang_up(self.socket)
            with suppress(Exception):  # Without a connection, Ray ends it along with the job.
                kill(self._host)

        self._thread = threading.Thread(target=supervise, daemon=True)
        self._thread.start()

    def memory(self) -> None:
        """Not known: it would take a call to the node."""

    def limit_memory(self, limit: int) -> None:
        with suppress(Exception):
            self.over_limit |= self._await(self._host.limit_memory.remote(limit), _MAX_CALL_SECONDS)

    def log_stack(self) -> None:
        if not self.pid:
            return
        try:
            self._await(self._host.log_stack.remote(), _MAX_CALL_SECONDS)
        except Exception:  # The node is unresponsive, so the model is not to blame.
            self.stranded = True

    def end(self, grace: float) -> str:
        if self.pid and self.alive and not self.stranded:
            with suppress(Exception):
                self._host.end.remote(grace)
                self._thread.join(grace + _MAX_CALL_SECONDS)
        self._ending.set()
        hang_up(self.socket)
        self._thread.join(_MAX_CALL_SECONDS)
        self.socket.close()
        self._relay.close()
        return self._cause

    def _start(self, spec: WorkerSpec, needs: Mapping[str, float], python: Path | None) -> None:
        host = self._host
        timeout = min(_MAX_PLACEMENT_SECONDS, spec.settings.load_timeout / 2)
        try:
            self.node = self._await(host.open.remote(bool(needs.get("GPU"))), timeout)
        except TimeoutError:
            raise ModelbayError(
                "load_failed",
                f"no node had {format_resources(needs)} free for {timeout:g} s. "
                "Free some, add a node, or switch with the replace strategy",
            ) from None
        for file in spec.bundle.files:
            if self._await(host.lacks.remote(file.path, file.size, file.sha256)):
                with (spec.bundle.tree / file.path).open("rb") as stream:
                    for _ in range(0, file.size or 1, CHUNK):
                        self._await(host.receive.remote(stream.read(CHUNK)))
        self.pid, self.folder = self._await(host.start.remote(python, spec.threads))

    def _relay_to_worker(self) -> None:
        """Forward the server's bytes to the worker. `_relay_from_worker` reports any failure.

        Each write is awaited, because a threaded actor does not keep calls in order.
        """
        with suppress(Exception):
            while data := self._relay.recv(CHUNK):
                self._await(self._host.write.remote(data))
            self._host.hang_up.remote()

    def _relay_from_worker(self, output: Output) -> None:
        while True:
            for kind, content in self._await(self._host.poll.remote()):
                if kind == "data":
                    with suppress(OSError):  # The replica has stopped listening.
                        self._relay.sendall(content)
                elif kind == "line":
                    output(self.pid, content)
                else:
                    self._cause, self.over_limit = content
                    return

    def _await(self, call: Any, seconds: float = float("inf")) -> Any:
        """Wait for an actor call's result, for up to `seconds` or until `end` is called.

        This avoids `ray.get`, which would hold one of the client server's hundred threads.
        """
        if self._ending.is_set():
            raise _Ended
        future, done, deadline = call.future(), threading.Event(), time.monotonic() + seconds
        future.add_done_callback(lambda _: done.set())
        while not done.wait(0.2):
            if self._ending.is_set():
                raise _Ended
            if time.monotonic() > deadline:
                raise TimeoutError
        return future.result()


def summarize_error(error: BaseException) -> str:
    """Return the last line of an error's cause. Ray's full messages hold tracebacks and ids."""
    cause = getattr(error, "cause", None) or error
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()] or [type(cause).__name__]
    if "No module named 'serving'" in lines[-1]:
        return "its node needs modelbay, in the Python that runs Ray"
    return lines[-1][:300]


def format_resources(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in amounts.items()) or "a place"
