"""Turn tokens into text as they come: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

_PREFIX_TOKENS = 16
_REPLACEMENT_CHAR = "\ufffd"


class TextStream:
    """An incremental detokenizer for one sequence. Its output parser owns it."""

    def __init__(
        self, decode: Callable[[list[int]], str], before: Sequence[int] = (), stops: Sequence[str] = ()
    ) -> None:
        """`before` is the preceding tokens, which can change a token's text, such as its leading space."""
        self._decode = decode
        self._stops: list[str] = []
        self.add_stops(stops)
        self._prefix = list(before[-_PREFIX_TOKENS:])
        self._pending: list[int] = []
        # A partial character at the start can corrupt the bytes that follow it.
        while decode(self._prefix).startswith(_REPLACEMENT_CHAR):
            del self._prefix[0]
        self._held_back = ""
        self.stopped = False

    def add_stops(self, stops: Sequence[str]) -> None:
        self._stops += filter(None, stops)

    def restart(self) -> str:
        """Return the text that is held back, and forget it, as the next tokens will not follow on from it."""
        text = self._held_back
        self._held_back = ""
        self._pending = []
        return text

    def add(self, token: int) -> str:
        """Add a token, and return the text that can now be streamed."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_REPLACEMENT_CHAR):  # The rest of the character may be in the next token.
            if self._has_stop(text.rstrip(_REPLACEMENT_CHAR)):
                return self.end()
            return self._release("", last=False)
        if text:
            self._prefix = self._pending
            self._pending = []
        return self._release(text, last=False)

    def end(self) -> str:
        """Return the text that is still held back."""
        return "" if self.stopped else self._release(self._pending_text(), last=True)

    def _pending_text(self) -> str:
        prefix, whole = self._decode(self._prefix), self._decode(self._prefix + self._pending)
        return whole[len(prefix) :] if whole.startswith(prefix) else self._decode(self._pending)

    def _has_stop(self, text: str) -> bool:
        return any(stop in self._held_back + text for stop in self._stops)

    def _release(self, text: str, *, last: bool) -> str:
        """Return the text up to a stop string, holding back an ending that may be the start of one."""
        text = self._held_back + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(starts)]
        partial_stops = (
            start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        cut = len(text) if last else next(partial_stops, len(text))
        self._held_back = text[cut:]
        return text[:cut]
