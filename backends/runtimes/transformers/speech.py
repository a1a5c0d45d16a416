"""Speech recognition, one window of one recording at a time."""

import itertools
from typing import Any, ClassVar

import numpy as np

from backends.errors import InputError
from backends.huggingface import models
from backends.language.parameters import checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner
from backends.runtimes.transformers import whisper
from backends.runtimes.transformers.recording import Recording
from backends.runtimes.transformers.speech_at_pauses import TranscriptionAtPauses
from backends.runtimes.transformers.tasks import PipelineRunner
from backends.runtimes.transformers.transcription import SpeechParameters, Transcription

_WHISPER_PARAMETERS = ("language", "task", "prompt", "temperature")


class SpeechRecogniser(PipelineRunner, StreamingRunner):
    """Each step advances one recording by one window, so that a long one does not hold up the others."""

    task = "automatic-speech-recognition"
    architectures: ClassVar = {
        "ForCTC": "AutoModelForCTC",
        **dict.fromkeys(
            (
                "WhisperForConditionalGeneration",
                "MoonshineForConditionalGeneration",
                "Speech2TextForConditionalGeneration",
                "SpeechEncoderDecoderModel",
            ),
            "AutoModelForSpeechSeq2Seq",
        ),
    }
    parts = ("tokenizer", "feature_extractor")
    has_labels = False
    parameters = SpeechParameters.__struct_fields__
    takes_turns = True

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        models.avoid_cudnn_attention()
        self._sampling_rate = pipeline.feature_extractor.sampling_rate
        self._is_whisper = pipeline.model.config.model_type == "whisper"
        if self._is_whisper:
            whisper.share_encoder_cache(self.model)
        self._has_handler = (context.path / "handler.py").is_file()
        self._turns = itertools.count(1)
        self._long_goes_next = False
        self.facts = {"translates": self._is_whisper and whisper.can_translate(pipeline)}

    def sample(self) -> Any:
        return np.zeros(self._sampling_rate, np.float32)

    def prepare(self, item: Any, context: Context) -> Transcription:
        parameters = self._checked_parameters(context.parameters)
        recording = Recording(item, self._sampling_rate, context.max_audio_seconds)
        if self._is_whisper:
            return whisper.WhisperTranscription(self._pipeline, recording, parameters)
        return TranscriptionAtPauses(self._pipeline, recording, parameters)

    def _checked_parameters(self, given: dict[str, Any]) -> SpeechParameters:
        if not self._is_whisper:
            for name in _WHISPER_PARAMETERS:
                if given.get(name) and not self._has_handler:  # A handler may have its own use for it.
                    raise InputError(f'"{name}" is only for Whisper models; leave it out', param=name)
            given = {name: value for name, value in given.items() if name not in _WHISPER_PARAMETERS}
        if isinstance(granularity := given.get("timestamp_granularities"), str):  # As a query gives it.
            given = given | {"timestamp_granularities": [granularity]}
        return checked_parameters(given, SpeechParameters)

    def step(self, items: list[Transcription], contexts: list[Context]) -> list[Step | Exception]:
        steps: list[Step | Exception] = [Step()] * len(items)
        chosen = self._next_in_turn(items)
        position = items.index(chosen)
        # A long recording that waits for its turn is sure to get it, so the wait is not held against it.
        progressing = [
            context for item, context in zip(items, contexts, strict=True) if item.is_long or item is chosen
        ]
        try:
            with models.reporting_progress(self.model, progressing):
                steps[position] = self._advance(items[position], contexts[position])
        except Exception as error:
            steps[position] = error
        return steps

    def _next_in_turn(self, items: list[Transcription]) -> Transcription:
        """Turns alternate between the oldest short recording, and the long ones in rotation."""
        short = [item for item in items if not item.is_long]
        long = [item for item in items if item.is_long]
        if short and not (long and self._long_goes_next):
            self._long_goes_next = bool(long)
            return short[0]
        self._long_goes_next = False
        return min(long, key=lambda item: item.last_turn)

    def _advance(self, transcription: Transcription, context: Context) -> Step:
        transcription.last_turn = next(self._turns)
        text = transcription.advance()
        piece = {"text": text} if text else None
        if not transcription.is_done:
            return Step(piece)
        context.usage["audio_seconds"] = transcription.whole_seconds
        return Step(piece, done=True, output=transcription.output())
