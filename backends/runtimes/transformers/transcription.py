"""What a speech request asks for, and the transcript that is built for it window by window."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from backends.runtimes.transformers.recording import Recording

Granularity = Literal["segment", "word"]

MIN_TAIL_SECONDS = 0.1
"""Less than this at the end holds no word, and Whisper would make one up."""


class SpeechParameters(Struct, frozen=True):
    language: str = ""
    task: str = ""
    prompt: str = ""
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0.0
    return_timestamps: bool = False
    timestamp_granularities: tuple[Granularity, ...] = ()


@dataclass
class Span:
    """A segment or a word. Times are in seconds from the start of the recording."""

    text: str
    start: float
    end: float | None
    """None if the model has not said where it ends."""
    details: dict[str, Any] = field(default_factory=dict)


class Transcription(ABC):
    """One request's state, which its runner advances in turns on the worker's main thread."""

    def __init__(self, recording: Recording, parameters: SpeechParameters, window: int) -> None:
        self.last_turn = 0
        """The number of the runner's step that last advanced it; 0 before the first."""
        self.is_long = not recording.check() or recording.has_more_than(window)
        """Whether it needs several turns."""
        self.is_done = False
        self._recording = recording
        self._parameters = parameters
        self._window = window
        """In samples."""
        self._has_several_windows = False
        self._language: str | None = None
        self._texts: list[str] = []
        self._segments: list[Span] = []
        self._words: list[Span] = []

    @property
    def nbytes(self) -> int:
        return self._recording.nbytes

    @property
    def whole_seconds(self) -> int:
        return math.ceil(self._recording.seconds)

    def advance(self) -> str:
        """Check a part of a large file, or transcribe the next window. Returns the text that this adds."""
        if not self._recording.check():
            return ""
        if self._recording.has_more_than(self._window):
            self._has_several_windows = True
        text, covered = self._transcribe(self._recording.peek(self._window))
        self._texts.append(text)
        self._recording.advance(covered)
        tail = self._recording.peek(shortest := round(MIN_TAIL_SECONDS * self._recording.rate))
        if len(tail) < shortest:
            self._recording.advance(len(tail))
        self.is_done = not self._recording.has_more_than(0)
        return text

    @abstractmethod
    def _transcribe(self, samples: Any) -> tuple[str, int]:
        """Add a window's segments and words. Returns its text, and how many of the samples that covers."""

    def output(self) -> dict[str, Any]:
        output: dict[str, Any] = {"text": "".join(self._texts)}
        if self._parameters.return_timestamps:
            output["chunks"] = [
                {"timestamp": (span.start, span.end), "text": span.text} for span in self._segments
            ]
        granularities = self._parameters.timestamp_granularities
        if granularities:
            output["language"] = self._language
            output["duration"] = round(self._recording.seconds, 3)
        if "segment" in granularities:
            output["segments"] = self._timed(self._segments, "text")
        if "word" in granularities:
            output["words"] = self._timed(self._words, "word")
        return output

    def _timed(self, spans: list[Span], key: str) -> list[dict[str, Any]]:
        """The spans that have text, each with an end, and none beyond the end of the recording."""
        timed = []
        following = duration = round(self._recording.seconds, 3)
        for span in reversed(spans):
            end = following if span.end is None else min(span.end, duration)
            following = min(span.start, end)
            if span.text.strip():
                timed.append({"start": following, "end": end, key: span.text, **span.details})
        return timed[::-1]
