"""Transcribe with a model that cannot find its own place, such as a CTC one, by cutting at pauses."""

from typing import Any

import numpy as np
import transformers

from backends.errors import InputError
from backends.runtimes.transformers.recording import Recording
from backends.runtimes.transformers.transcription import Span, SpeechParameters, Transcription

_WINDOW_SECONDS = 30
_EARLIEST_CUT_SECONDS = 20
_LATEST_CUT_SECONDS = 29
_PAUSE_SECONDS = 0.2
_MIN_AUDIO_SECONDS = 0.05
_SEGMENT_GAP_SECONDS = 0.4
_MAX_SEGMENT_SECONDS = 7


def times_words(pipeline: Any) -> bool:
    return isinstance(pipeline.tokenizer, transformers.Wav2Vec2CTCTokenizer) and pipeline.type != "seq2seq"


class TranscriptionAtPauses(Transcription):
    """Gives the pipeline one window at a time, each ending at the quietest moment of its last seconds."""

    def __init__(self, pipeline: Any, recording: Recording, parameters: SpeechParameters) -> None:
        super().__init__(recording, parameters, _WINDOW_SECONDS * recording.rate)
        self._pipeline = pipeline
        if "word" in parameters.timestamp_granularities and not times_words(pipeline):
            raise InputError(
                'this model cannot time words; ask for "segment" only', param="timestamp_granularities"
            )

    def _transcribe(self, samples: Any) -> tuple[str, int]:
        recording, parameters = self._recording, self._parameters
        if len(samples) < recording.rate * _MIN_AUDIO_SECONDS:
            raise InputError(f"the sound is shorter than {_MIN_AUDIO_SECONDS} s, too short to transcribe")
        if recording.has_more_than(self._window):
            samples = samples[: _quietest_moment(samples, recording.rate)]

        offset = recording.seconds
        wants_times = parameters.return_timestamps or parameters.timestamp_granularities
        if wants_times and times_words(self._pipeline):
            result = self._pipeline(samples, return_timestamps="word")
            words = [_word(chunk, offset) for chunk in result["chunks"]]
            self._words += words
            self._segments += _segments(words)
        else:
            result = self._pipeline(samples)
            end = offset + len(samples) / recording.rate
            self._segments.append(Span(result["text"], round(offset, 2), round(end, 2)))

        text: str = result["text"]
        if text and any(self._texts):
            text = f" {text.lstrip()}"
        return text, len(samples)


def _quietest_moment(samples: Any, rate: int) -> int:
    """The index of the sample at the middle of the quietest stretch in which a cut may fall."""
    first, width = _EARLIEST_CUT_SECONDS * rate, round(_PAUSE_SECONDS * rate)
    energy = np.cumsum(np.square(samples[first : _LATEST_CUT_SECONDS * rate], dtype=np.float64))
    return first + int(np.argmin(energy[width:] - energy[:-width])) + width // 2


def _word(chunk: dict[str, Any], offset: float) -> Span:
    start, end = chunk["timestamp"]
    return Span(chunk["text"], round(offset + float(start), 2), round(offset + float(end), 2))


def _segments(words: list[Span]) -> list[Span]:
    """Group words into stretches that suit a subtitle."""
    segments: list[Span] = []
    for word in words:
        if segments and _continues(segments[-1], word):
            segments[-1].text += f" {word.text}"
            segments[-1].end = word.end
        else:
            segments.append(Span(word.text, word.start, word.end))
    return segments


def _continues(segment: Span, word: Span) -> bool:
    assert segment.end is not None
    is_near = word.start - segment.end < _SEGMENT_GAP_SECONDS
    return is_near and word.start - segment.start < _MAX_SEGMENT_SECONDS
