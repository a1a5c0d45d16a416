"""How a model's code tells the server that a long request is still moving, and sends pieces amid a batch."""

import threading
import time
from collections.abc import Callable

from backends.messages import Outcome
from backends.plugins.encoded import Encoded

_INTERVAL = 0.1
_MAX_REMEMBERED = 10_000


class Progress:
    """Passes on each call's reports, a few in a second. A worker has one. Only its main thread reports."""

    def __init__(self) -> None:
        self.send: Callable[[int], None] | None = None
        """Takes a call's id. None until the worker serves."""
        self.send_piece: Callable[[Outcome], None] | None = None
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

    def stream(self, call_id: int, piece: Encoded) -> None:
        """Send a piece at once, from any thread. One that comes after its call has ended is dropped."""
        if self.send_piece:
            self.send_piece(piece.write_to(Outcome(call_id, partial=True)))

    def __reduce__(self) -> tuple[type["Progress"], tuple[()]]:
        """A handler may pickle its context for another process, where reports go nowhere."""
        return Progress, ()
