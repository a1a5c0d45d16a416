"""Audio classification, of one sound at a time."""

import math
from typing import Any, ClassVar

import numpy as np
from transformers.models.auto import modeling_auto

from backends.errors import InputError
from backends.huggingface import models
from backends.language.embedding import sound_window
from backends.plugins.context import Context
from backends.runtimes.transformers.recording import Recording
from backends.runtimes.transformers.tasks import Classifier, parameter

_MIN_SECONDS = 0.05  # Convolutions and spectrograms fail on less.


class AudioClassifier(Classifier):
    """Labels a sound, up to the length that the model hears. One worker owns it."""

    task = "audio-classification"
    architectures: ClassVar = dict.fromkeys(
        ("ForAudioClassification", *modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES.values()),
        "AutoModelForAudioClassification",
    )
    parts = ("feature_extractor",)
    parameters = ("top_k", "truncate")
    batchable = False  # Many of these models take no mask, and would hear the padding.

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        self._rate = pipeline.feature_extractor.sampling_rate
        self._max_samples = sound_window.max_samples(pipeline.feature_extractor, {})
        self.facts = {"modalities": ["audio"]}

    def sample(self) -> Any:
        seconds = np.arange(min(self._rate, self._max_samples), dtype=np.float32) / self._rate
        return np.sin(2 * np.pi * 440 * seconds)

    def prepare(self, item: Any, context: Context) -> Any:
        truncate = parameter(context, "truncate", bool, "true or false")
        recording = Recording(item, self._rate, context.max_audio_seconds)
        is_too_long = recording.has_more_than(self._max_samples)
        if truncate:
            context.usage["truncated_inputs"] = int(is_too_long)
        elif is_too_long:
            raise InputError(
                f"the sound is longer than the {self._max_samples / self._rate:g} seconds that this model "
                "takes; shorten it, or set parameters.truncate to true"
            )
        samples = recording.peek(self._max_samples)
        if len(samples) < _MIN_SECONDS * self._rate:
            raise InputError(f"the sound is too short to classify; send at least {_MIN_SECONDS} seconds")
        context.usage["audio_seconds"] = math.ceil(len(samples) / self._rate)
        return samples.astype(np.float32)

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        with models.reporting_progress(self.model, contexts):
            return [self._classify([samples], contexts[0])[0] for samples in items]
