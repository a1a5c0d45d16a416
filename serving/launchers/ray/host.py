"""The Ray actor that runs one worker on a node. The worker dies with it, as it does with a server."""

import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import platformdirs

from backends.environments.store import Store
from serving.launchers.process import Subprocess, find_python
from serving.launchers.ray.cache import Cache
from serving.worker.protocol import hang_up

CHUNK = 4 << 20

_MAX_QUEUED_EVENTS = 256
_NO_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")

Event = tuple[Literal["data", "line", "exit"], Any]


class Host:
    """Runs one worker for the `RemoteProcess` that owns this actor. Ray calls it on several threads.

    The server calls `open`, then `lacks` and `receive` for each file, then `start`.
    """

    def open(self, has_gpus: bool) -> str:
        """Prepare the node's cache, and return the node's address."""
        import ray

        self._cache = Cache(platformdirs.user_cache_path("modelbay"))
        Store.of_node().sweep()
        self._events: queue.Queue[Event] = queue.Queue(_MAX_QUEUED_EVENTS)
        # Ray hides no GPUs from an actor that reserved none, so `auto` would take someone else's.
        self._variables = {} if has_gpus else _NO_GPUS
        return str(ray.util.get_node_ip_address())

    def lacks(self, path: str, size: int, sha256: str) -> bool:
        return self._cache.lacks(path, size, sha256)

    def receive(self, chunk: bytes) -> None:
        self._cache.receive(chunk)

    def start(self, python: Path | None, threads: int) -> tuple[int, str]:
        scratch = self._cache.bundle.with_name("scratch")
        scratch.mkdir()
        self._worker = Subprocess(
            find_python(python),
            str(self._cache.bundle),
            str(scratch),
            threads,
            self._variables,
            lambda _, line: self._events.put(("line", line)),
        )
        threading.Thread(target=self._relay_until_exit, daemon=True).start()
        return self._worker.pid, self._worker.folder

    def write(self, data: bytes) -> None:
        with suppress(OSError):  # The worker has gone, which `poll` reports.
            self._worker.socket.sendall(data)

    def poll(self) -> list[Event]:
        """Block until there is an event, then return all that are queued. An exit is always the last."""
        events = [self._events.get()]
        return events + [self._events.get() for _ in range(self._events.qsize())]

    def hang_up(self) -> None:
        hang_up(self._worker.socket)

    def limit_memory(self, limit: int) -> bool:
        self._worker.limit_memory(limit)
        return self._worker.over_limit

    def log_stack(self) -> None:
        self._worker.log_stack()

    def end(self, grace: float) -> None:
        self._worker.kill(grace)

    def _relay_until_exit(self) -> None:
        with suppress(OSError):
            while data := self._worker.socket.recv(CHUNK):
                self._events.put(("data", data))
        cause = self._worker.end(grace=2)
        self._cache.close()
        self._events.put(("exit", (cause, self._worker.over_limit)))
