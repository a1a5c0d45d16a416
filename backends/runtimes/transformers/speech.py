"""Speech recognition."""

from typing import Any, ClassVar

import numpy as np

from backends.errors import InputError
from backends.huggingface import models
from backends.media import decoding
from backends.plugins.context import Context
from backends.runtimes.transformers.tasks import PipelineRunner, parameter

_MIN_AUDIO_SECONDS = 0.05


class SpeechRecogniser(PipelineRunner):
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
    batchable = False

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        models.avoid_cudnn_attention()
        self._sampling_rate = pipeline.feature_extractor.sampling_rate
        self._is_whisper = pipeline.model.config.model_type == "whisper"
        self.parameters = ("language", "task", "return_timestamps") if self._is_whisper else ()

    def sample(self) -> Any:
        return np.zeros(self._sampling_rate, np.float32)

    def prepare(self, item: Any, context: Context) -> Any:
        sound = decoding.decode_audio(item, self._sampling_rate, context.max_audio_seconds)
        if len(sound) < self._sampling_rate * _MIN_AUDIO_SECONDS and not self._is_whisper:  # Whisper pads.
            raise InputError(f"the sound is shorter than {_MIN_AUDIO_SECONDS} s, too short to transcribe")
        return sound

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        if self._is_whisper:
            return [*map(self._whisper, items, contexts)]
        return [self._pipeline(sound) for sound in items]

    def _whisper(self, sound: Any, context: Context) -> Any:
        timestamps = parameter(context, "return_timestamps", bool, "true or false")
        chosen = {name: parameter(context, name, str, "a string") for name in ("language", "task")}
        chosen = {name: value for name, value in chosen.items() if value}
        # Beyond one window, Whisper finds its place by timestamps.
        is_long = len(sound) > self._pipeline.feature_extractor.n_samples
        try:
            result = self._pipeline(
                sound, return_timestamps=timestamps or is_long or None, generate_kwargs=chosen
            )
        except ValueError as error:
            if any(name in str(error).lower() for name in chosen):
                raise InputError(str(error)) from error
            raise
        return result if timestamps else {"text": result["text"]}
