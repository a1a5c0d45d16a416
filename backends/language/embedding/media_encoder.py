"""Embed pictures, sounds, videos and mixed inputs with a `SentenceTransformer`, one input to a pass.

These are the two halves of its `encode`, run apart. An input's tokens are then known before it joins a batch,
and its decoded media are freed at once.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from sentence_transformers.util import batch_to_device

from backends.errors import InputError
from backends.language.embedding import frame_sampling, sound_window
from backends.language.embedding.frame_sampling import FrameSampler
from backends.language.embedding.inputs import Parts
from backends.media import decoding, pictures
from backends.media.video import Track, Video, VideoFile
from backends.messages import MediaLimits
from backends.plugins.context import Context

_MIN_SOUND_SECONDS = 0.05
_TASKS = ("query", "document")
_SAMPLE_SIDE = 224


@dataclass(frozen=True)
class Features:
    """One input, as the model's processor has prepared it."""

    tensors: dict[str, Any]
    arguments: dict[str, Any]
    """What `encode` would also pass to the model."""

    @property
    def tokens(self) -> int:
        """Zero for a model that has no tokens for this input."""
        ids = self.tensors.get("input_ids")
        return 0 if ids is None else int(ids.numel())


class MediaEncoder:
    """Decodes, cuts and embeds the inputs that are more than a text. Its `SentenceEmbedder` owns it."""

    def __init__(self, model: Any, max_tokens: int | None) -> None:
        self._model = model
        self._max_tokens = max_tokens

    def prepare(self, parts: Parts, prompt_name: str | None, truncate: bool, context: Context) -> Features:
        """Decode and preprocess an input, and record its usage. Raises `InputError`."""
        decoded = dict(parts)
        is_cut = False
        if "image" in parts:
            decoded["image"] = pictures.reduced(context.image(parts["image"]))
        if "audio" in parts:
            decoded["audio"], is_cut = self._sound(parts["audio"], truncate, context)
        if "video" in parts:
            decoded["video"], lacks_frames = self._video(parts["video"], truncate, context)
            is_cut |= lacks_frames
        features = self._checked_features(decoded, prompt_name)
        while self._max_tokens and features.tokens > self._max_tokens:
            shorter = self._shortened(decoded, features.tokens, self._max_tokens) if truncate else None
            if shorter is None:
                raise InputError(
                    f"the input has {features.tokens} tokens and this model takes {self._max_tokens}; "
                    + ("send fewer or shorter media" if truncate else "shorten it, or allow truncate")
                )
            decoded = shorter
            features = self._checked_features(decoded, prompt_name)
            is_cut = True
        context.usage |= {"input_tokens": features.tokens, "truncated_inputs": int(is_cut)}
        return features

    def features(self, decoded: Parts, prompt_name: str | None = None) -> Features:
        inputs = dict(decoded)
        processing: dict[str, Any] = {"text": {"truncation": False}}  # It would cut into the media's tokens.
        if "audio" in decoded:
            inputs["audio"] = {"array": decoded["audio"], "sampling_rate": self._extractor.sampling_rate}
        if "video" in decoded:
            inputs["video"] = frame_sampling.with_metadata(decoded["video"])
            processing["video"] = {"do_sample_frames": False}
            if self.asks_for_sound_track:
                processing["video"]["load_audio_from_video"] = False
        arguments = {"task": prompt_name} if prompt_name in _TASKS else {}
        tensors = self._model.preprocess(
            [inputs["image"] if inputs.keys() == {"image"} else inputs],  # Older modules take only this form.
            prompt=self._model.prompts.get(prompt_name or self._model.default_prompt_name),
            processing_kwargs=processing,
            **arguments,
        )
        return Features(dict(tensors), arguments)

    def embed(self, features: Features) -> NDArray[Any]:
        tensors = batch_to_device(dict(features.tensors), self._model.device)
        with torch.inference_mode():
            [vector] = self._model(tensors, **features.arguments)["sentence_embedding"]
        result: NDArray[Any] = vector[: self._model.truncate_dim].float().cpu().numpy()
        return result

    def sample(self, modality: str) -> Any:
        """A small decoded value of this modality."""
        if modality == "text":
            return "Hello."
        if modality == "image":
            return PIL.Image.new("RGB", (_SAMPLE_SIDE, _SAMPLE_SIDE))
        if modality == "audio":
            return np.sin(np.arange(self._extractor.sampling_rate, dtype=np.float32) / 10)
        count = 4 if self._sampler.takes_every_frame else 128
        track = Track(count, count / 2, 2.0, _SAMPLE_SIDE, _SAMPLE_SIDE)
        indices = self._sampler.indices(track)
        return Video(np.zeros((len(indices), _SAMPLE_SIDE, _SAMPLE_SIDE, 3), np.uint8), indices, track)

    @property
    def asks_for_sound_track(self) -> bool:
        return bool(self._processing("video").get("load_audio_from_video"))

    @functools.cached_property
    def _extractor(self) -> Any:
        processor = self._module("audio").processor
        return getattr(processor, "feature_extractor", None) or getattr(
            processor, "audio_processor", processor
        )

    @functools.cached_property
    def _sampler(self) -> FrameSampler:
        return FrameSampler(self._module("video"), self._processing("video"))

    def _module(self, modality: str) -> Any:
        """The input module for a modality: the model's first, or one of a router's."""
        for module in self._model[0].modules():
            if hasattr(module, "processor") and modality in getattr(module, "modalities", ()):
                return module
        return self._model[0]

    def _processing(self, modality: str) -> dict[str, Any]:
        """The arguments that the model's folder gives its processor."""
        return dict(getattr(self._module(modality), "processing_kwargs", {}).get(modality, {}))

    def _sound(self, value: Any, truncate: bool, context: Context) -> tuple[NDArray[Any], bool]:
        """The samples that the model hears, and whether there were more."""
        rate = self._extractor.sampling_rate
        limit = sound_window.max_samples(self._extractor, self._processing("audio"))
        samples = decoding.decode_audio(value, rate, context.max_audio_seconds, max_samples=limit + 1)
        if len(samples) < rate * _MIN_SOUND_SECONDS:
            raise InputError(f"the sound is shorter than {_MIN_SOUND_SECONDS} s, too short to embed")
        is_too_long = len(samples) > limit
        if is_too_long and not truncate:
            raise InputError(
                f"the sound is longer than the {limit / rate:,.6g} s that this model takes; "
                "send it in parts, or allow truncate"
            )
        return samples[:limit], is_too_long

    def _video(self, value: Any, truncate: bool, context: Context) -> tuple[Video, bool]:
        """The frames that the model sees, and whether it would have taken more."""
        if isinstance(value, Video):
            return value, False
        limits = MediaLimits(context.max_image_pixels, max_video_seconds=context.max_video_seconds)
        file = VideoFile(decoding.file_content(value, decoding.FILE_NAMES["video"]), limits)
        indices = self._sampler.indices(file.track)
        limit = context.max_video_frames
        if len(indices) <= limit:
            return file.read(indices, context.threads), False
        if not truncate:
            raise InputError(
                f"the model would take {len(indices):,} frames of this video, more than the server's "
                f"max_video_frames ({limit:,}); send it in parts, or allow truncate"
            )
        return file.read(frame_sampling.evenly(indices, limit), context.threads), True

    def _checked_features(self, decoded: Parts, prompt_name: str | None) -> Features:
        try:
            return self.features(decoded, prompt_name)
        except ValueError as error:  # Such as a text with a token that stands for a picture.
            raise InputError(f"the model's processor refuses this input: {error}") from None

    def _shortened(self, decoded: Parts, tokens: int, limit: int) -> Parts | None:
        """The input with less text, or else fewer frames. Beside a video, a text may keep half the limit."""
        text = decoded.get("text", "")
        frames = len(decoded["video"].indices) if "video" in decoded else 0
        ids = self._model.tokenizer.encode(text, add_special_tokens=False, verbose=False) if text else []
        text_tokens = len(ids) - (tokens - limit)
        if frames > 1:
            text_tokens = max(text_tokens, limit // 2)
        if 0 < text_tokens < len(ids):
            length = min(len(self._model.tokenizer.decode(ids[:text_tokens])), len(text) - 1)
            return {**decoded, "text": text[:length]}
        if frames > 1:
            count = frames * (limit - len(ids)) // max(tokens - len(ids), 1)
            return {**decoded, "video": frame_sampling.thinned(decoded["video"], max(count, 1))}
        return None
