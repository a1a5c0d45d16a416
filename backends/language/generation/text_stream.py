"""Turn tokens into text as they come: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT = 16
_BROKEN = "\ufffd"


class TextStream:
    def __init__(
        self, decode: Callable[[list[int]], str], before: Sequence[int], stops: Sequence[str]
    ) -> None:
        """A token's text can depend on those before it, such as whether it starts with a space."""
        self._decode = decode
        self._stops = [stop for stop in stops if stop]
        self._known, self._fresh = list(before[-_CONTEXT:]), list[int]()
        while decode(self._known).startswith(_BROKEN):  # Half a character can spoil the bytes that follow it.
            del self._known[0]
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Gives the text that is now certain."""
        self._fresh.append(token)
        text = self._fresh_text()
        if text.endswith(_BROKEN):  # The rest of the character may be in the next token.
            return self._release("", last=False) if not self._has_stop(text.rstrip(_BROKEN)) else self.end()
        if text:
            self._known, self._fresh = self._fresh, []
        return self._release(text, last=False)

    def end(self) -> str:
        return "" if self.stopped else self._release(self._fresh_text(), last=True)

    def _fresh_text(self) -> str:
        known, whole = self._decode(self._known), self._decode(self._known + self._fresh)
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._fresh)

    def _has_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def _release(self, text: str, *, last: bool) -> str:
        text = self._held + text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(starts)]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if last else next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]
