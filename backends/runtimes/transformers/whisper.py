"""Transcribe with Whisper, whose own timestamps say where each next window begins."""

import zlib
from typing import Any

import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from backends.errors import InputError
from backends.runtimes.transformers import whisper_alignment
from backends.runtimes.transformers.recording import Recording
from backends.runtimes.transformers.transcription import (
    MIN_TAIL_SECONDS,
    Span,
    SpeechParameters,
    Transcription,
)

# The defaults of transformers' pipeline, for what generation_config.json leaves open.
_NUM_BEAMS = 5
_MAX_NEW_TOKENS = 256

_MAX_START_TOKENS = 4  # The start, the language, the task, and "no timestamps".
_MAX_PROMPT_CHARACTERS = 10_000
_MIN_TEMPERATURE = 1e-4  # Dividing by less can overflow.


def can_translate(pipeline: Any) -> bool:
    config = pipeline.model.generation_config
    return not _is_english_only(config) and "translate" in getattr(config, "task_to_id", ())


def share_encoder_cache(model: Any) -> None:
    """Stop beam search from copying the cross-attention cache at every token. One window's beams share it."""

    def reorder(cache: Any, beam_indices: torch.Tensor) -> Any:
        cache.self_attention_cache.reorder_cache(beam_indices)
        return cache

    model._reorder_cache = reorder


def _is_english_only(config: Any) -> bool:
    return not getattr(config, "is_multilingual", True)


class WhisperTranscription(Transcription):
    """transformers' sequential long-form algorithm, with one pass of its loop for each turn."""

    def __init__(self, pipeline: Any, recording: Recording, parameters: SpeechParameters) -> None:
        super().__init__(recording, parameters, pipeline.feature_extractor.n_samples)
        self._model = pipeline.model
        self._tokenizer = pipeline.tokenizer
        self._extractor = pipeline.feature_extractor
        self._config = config = pipeline.model.generation_config
        self._timestamp_seconds = self._extractor.chunk_length / self._model.config.max_source_positions
        self._first_timestamp = getattr(config, "no_timestamps_token_id", self._model.config.vocab_size) + 1
        if "word" in parameters.timestamp_granularities and not getattr(config, "alignment_heads", None):
            raise InputError(
                "this model cannot time words, as its generation_config.json has no alignment_heads; "
                'ask for "segment" only',
                param="timestamp_granularities",
            )
        if parameters.task not in ("", "transcribe", "translate"):
            raise InputError('"task" must be "transcribe" or "translate"', param="task")
        if parameters.task == "translate" and not can_translate(pipeline):
            raise InputError("this model cannot translate; use a multilingual Whisper model", param="task")
        if _is_english_only(config):
            self._language = "english"
        self._arguments = self._generate_arguments()

    def _generate_arguments(self) -> dict[str, Any]:
        config, parameters = self._config, self._parameters
        configured = config.to_diff_dict()
        arguments: dict[str, Any] = {"num_beams": configured.get("num_beams", _NUM_BEAMS)}
        if parameters.temperature >= _MIN_TEMPERATURE:
            arguments["temperature"] = parameters.temperature
        if parameters.language and (token := self._language_token(parameters.language)):
            arguments["language"] = token
        if parameters.task and not _is_english_only(config) and hasattr(config, "task_to_id"):
            arguments["task"] = parameters.task
        free_tokens = self._model.config.max_target_positions - _MAX_START_TOKENS
        if parameters.prompt.strip():
            arguments["prompt_ids"] = self._prompt_ids(parameters.prompt)
            free_tokens -= len(arguments["prompt_ids"])
        if "max_new_tokens" in configured or "max_length" not in configured:
            arguments["max_new_tokens"] = min(configured.get("max_new_tokens", _MAX_NEW_TOKENS), free_tokens)
        return arguments

    def _language_token(self, language: str) -> str | None:
        """The token for a code, an English name or a token. None if the model takes none."""
        name = language.lower().removeprefix("<|").removesuffix("|>")
        code = TO_LANGUAGE_CODE.get(name, name)
        if _is_english_only(self._config):
            if code != "en":
                raise InputError(
                    f'this model knows only English, not {language[:50]!r}; send "en", or use a '
                    "multilingual model",
                    param="language",
                )
            return None
        known = getattr(self._config, "lang_to_id", {})
        if f"<|{code}|>" not in known:
            codes = ", ".join(sorted(token[2:-2] for token in known))
            choice = f"leave it out, or choose from: {codes}" if known else "leave it out"
            raise InputError(f"this model has no language {language[:50]!r}; {choice}", param="language")
        return f"<|{code}|>"

    def _prompt_ids(self, prompt: str) -> torch.Tensor:
        """The token that marks a prompt, and as much of the prompt's end as Whisper was trained to read."""
        try:
            marker, *ids = self._tokenizer.get_prompt_ids(prompt[-_MAX_PROMPT_CHARACTERS:]).tolist()
        except ValueError:
            raise InputError(
                '"prompt" has one of Whisper\'s special tokens, written as <|...|>; take it out',
                param="prompt",
            ) from None
        limit = self._model.config.max_target_positions // 2 - 1
        return torch.tensor([marker, *ids[-limit:]], device=self._model.device)

    @torch.no_grad()
    def _transcribe(self, samples: Any) -> tuple[str, int]:
        with whisper_alignment.outputs_of([self._model.get_encoder()], 0) as encoded:
            segments = self._generate(samples)
        if not segments:
            return "", len(samples)

        result = segments[0]["result"]
        sequence = (result if isinstance(result, torch.Tensor) else result["sequences"]).tolist()
        context = sequence[: segments[0]["idxs"][0]]
        start = len(self._arguments.get("prompt_ids", ()))
        self._keep_language_and_task(context[start:])

        token_lists = [segment["tokens"].tolist() for segment in segments]
        spans = [self._span(tokens) for tokens in token_lists]
        covered = self._covered(token_lists[-1], len(samples))
        granularities = self._parameters.timestamp_granularities
        if "segment" in granularities:
            self._add_details(spans, token_lists, context, start, encoded[0])
        if "word" in granularities:
            self._add_words(token_lists, context[start:], encoded[0], covered)
        self._segments += spans
        return "".join(span.text for span in spans), covered

    def _generate(self, samples: Any) -> list[dict[str, Any]]:
        """The window's finished segments, as transformers gives them."""
        parameters = self._parameters
        wants_timestamps = parameters.return_timestamps or parameters.timestamp_granularities
        needs_timestamps = wants_timestamps or self._has_several_windows
        if needs_timestamps and not hasattr(self._config, "no_timestamps_token_id"):
            raise InputError(
                "this model gives no timestamps: its generation_config.json lacks no_timestamps_token_id; "
                f"send up to {self._extractor.chunk_length} s of sound, and ask only for its text"
            )
        features = self._extractor(
            samples, sampling_rate=self._recording.rate, return_tensors="pt", return_attention_mask=True
        ).to(self._model.device, self._model.dtype)
        try:
            generated = self._model.generate(
                **features,
                **self._arguments,
                return_timestamps=True if needs_timestamps else None,
                return_segments=True,
                return_dict_in_generate=False,
                force_unique_generate_call=True,
            )
        except IndexError:  # transformers looks for the first segment of a window that it skipped as silent.
            if getattr(self._config, "no_speech_threshold", None) is None:
                raise
            return []
        return list(generated["segments"][0])

    def _keep_language_and_task(self, start_tokens: list[int]) -> None:
        """Make the later windows use what the first one detected, or took from the model's defaults."""
        if _is_english_only(self._config):
            return
        for token, token_id in getattr(self._config, "lang_to_id", {}).items():
            if token_id in start_tokens:
                self._arguments["language"] = token
                self._language = LANGUAGES.get(token[2:-2], token[2:-2])
        for task, token_id in getattr(self._config, "task_to_id", {}).items():
            if token_id in start_tokens:
                self._arguments["task"] = task

    def _text_tokens(self, tokens: list[int]) -> list[int]:
        special = set(self._tokenizer.all_special_ids)
        return [token for token in tokens if token < self._first_timestamp and token not in special]

    def _span(self, tokens: list[int]) -> Span:
        times = [
            self._time(token - self._first_timestamp) for token in tokens if token >= self._first_timestamp
        ]
        text = self._tokenizer.decode(self._text_tokens(tokens))
        return Span(text, times[0] if times else self._time(0), times[1] if len(times) > 1 else None)

    def _time(self, steps: int) -> float:
        """The time in the recording that is this many of Whisper's steps into the window."""
        return float(round(self._recording.seconds + steps * self._timestamp_seconds, 2))

    def _covered(self, last_tokens: list[int], window: int) -> int:
        """Two timestamps in a row mean that speech goes on from there. Else the whole window is done."""
        if len(last_tokens) < 2 or min(last_tokens[-2:]) < self._first_timestamp:
            return window
        rate = self._recording.rate
        covered = round((last_tokens[-2] - self._first_timestamp) * self._timestamp_seconds * rate)
        has_tail = self._recording.has_more_than(covered + round(MIN_TAIL_SECONDS * rate))
        return min(covered, window) if covered and has_tail else window

    def _add_details(
        self, spans: list[Span], token_lists: list[list[int]], context: list[int], start: int, encoded: Any
    ) -> None:
        """Add the figures by which OpenAI's clients judge a segment. As there, they are the window's."""
        tokens = [token for segment_tokens in token_lists for token in segment_tokens]
        ids = torch.tensor([context + tokens], device=self._model.device)
        ids = ids[:, : self._model.config.max_target_positions]
        logits = self._model(encoder_outputs=(encoded,), decoder_input_ids=ids, use_cache=False).logits
        logprobs = logits[0].float().log_softmax(-1)
        chosen = logprobs[len(context) - 1 : -1].gather(1, ids[0, len(context) :, None].to(logprobs.device))
        no_speech_token = self._first_timestamp - 2
        text = "".join(span.text for span in spans).encode()
        details = {
            "seek": self._recording.position // self._extractor.hop_length,
            "temperature": self._arguments.get("temperature", 0.0),
            "avg_logprob": chosen.sum().item() / max(len(chosen), 1),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": logprobs[start, no_speech_token].exp().item(),
        }
        for span, segment_tokens in zip(spans, token_lists, strict=True):
            span.details = {"tokens": segment_tokens, **details}

    def _add_words(
        self, token_lists: list[list[int]], start_tokens: list[int], encoded: Any, covered: int
    ) -> None:
        tokens = self._text_tokens([token for segment_tokens in token_lists for token in segment_tokens])
        if not tokens:
            return
        frames = max(1, round(covered / self._recording.rate / self._timestamp_seconds))
        bounds = whisper_alignment.token_bounds(self._model, encoded, start_tokens, tokens, frames)
        for text, first, end in whisper_alignment.words(self._tokenizer, tokens, self._written_language()):
            self._words.append(Span(text, self._time(bounds[first]), self._time(bounds[end])))

    def _written_language(self) -> str | None:
        return "english" if self._arguments.get("task") == "translate" else self._language
