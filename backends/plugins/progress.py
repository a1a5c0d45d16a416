"""How a model's code tells the server that a long request is still moving."""

import threading
import time
from collections.abc import Callable

_INTERVAL = 0.1
_MAX_REMEMBERED = 10_000


class Progress:
    """Passes on each call's reports, a few in a second. A worker has one, for its main thread."""

    def __init__(self) -> None:
        self.send: Callable[[int], None] | None = None
        """Takes a call's id. None until the worker serves."""
        self._sent_at: dict[int, float] = {}

    def report(self, call_id: int) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("call report_progress on the thread that was given the context")
        now = time.monotonic()
        if self.send and now - self._sent_at.get(call_id, 0) >= _INTERVAL:
            if len(self._sent_at) >= _MAX_REMEMBERED:
                self._sent_at.clear()
            self._sent_at[call_id] = now
            self.send(call_id)

    def __reduce__(self) -> tuple[type["Progress"], tuple[()]]:
        """A handler may pickle its context for another process, where reports go nowhere."""
        return Progress, ()
