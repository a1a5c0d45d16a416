"""Write timed text as SubRip (srt) or WebVTT."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

# SubRip has no escapes. An invisible character after each of these keeps players from reading it as markup.
_SRT_MARKUP = re.compile(r"<(?=[^>]*>|[/A-Za-z])|--(?=>)|&(?=#?\w+;)|\{(?=\\|\w:)|\\(?=[Nnh])")


class Cue(Protocol):
    start: float
    end: float
    text: str


def srt(cues: Iterable[Cue]) -> str:
    blocks = []
    for number, (times, text) in enumerate(_lines(cues, ","), 1):
        plain = _SRT_MARKUP.sub("\\g<0>\N{WORD JOINER}", text)
        blocks.append(f"{number}\n{times}\n{plain}\n\n")
    return "".join(blocks)


def vtt(cues: Iterable[Cue]) -> str:
    blocks = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _lines(cues, "."))
    return "WEBVTT\n\n" + "".join(blocks)


def _lines(cues: Iterable[Cue], decimal_mark: str) -> Iterator[tuple[str, str]]:
    """The times and the text of each cue that has any. The text is one line, as a blank one ends a cue."""
    for cue in cues:
        if text := " ".join(cue.text.replace("\0", "").split()):
            yield f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}", text


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
