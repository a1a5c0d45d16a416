"""Turn a model's generation_config.json into sampling defaults, stop conditions and logits processors."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import transformers

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""A transformers logits processor: maps the tokens so far and the next token's logits to new logits."""


class _Request(NamedTuple):
    """What a processor may need to know beside its key's value."""

    prompt_length: int
    max_tokens: int
    end_tokens: list[int]
    device: str


_ProcessorFactory = Callable[[Any, _Request], Processor]

_PROCESSORS: dict[str, _ProcessorFactory] = {
    "sequence_bias": lambda value, _: transformers.SequenceBiasLogitsProcessor(value),
    "no_repeat_ngram_size": lambda value, _: transformers.NoRepeatNGramLogitsProcessor(value),
    "bad_words_ids": lambda value, request: transformers.NoBadWordsLogitsProcessor(value, request.end_tokens),
    "min_length": lambda value, request: transformers.MinLengthLogitsProcessor(
        value, request.end_tokens, request.device
    ),
    "min_new_tokens": lambda value, request: transformers.MinLengthLogitsProcessor(
        request.prompt_length + value, request.end_tokens, request.device
    ),
    "forced_eos_token_id": lambda value, request: transformers.ForcedEOSTokenLogitsProcessor(
        request.prompt_length + request.max_tokens, value, request.device
    ),
    "suppress_tokens": lambda value, request: transformers.SuppressTokensLogitsProcessor(
        value, request.device
    ),
    "begin_suppress_tokens": lambda value, request: transformers.SuppressTokensAtBeginLogitsProcessor(
        value, request.prompt_length, request.device
    ),
}
"""Applied to every token's logits, in this order, as `generate` does."""
_WARPERS: dict[str, _ProcessorFactory] = {
    "typical_p": lambda value, _: transformers.TypicalLogitsWarper(value),
    "epsilon_cutoff": lambda value, _: transformers.EpsilonLogitsWarper(value),
    "eta_cutoff": lambda value, _: transformers.EtaLogitsWarper(value),
}
"""Applied after top_k, top_p and min_p, and only when sampling."""

_SAMPLING = ("temperature", "top_p", "top_k")
_NO_EFFECT_AT_ONE = {
    *("num_beams", "num_beam_groups", "num_return_sequences"),
    *("typical_p", "guidance_scale", "encoder_repetition_penalty"),
}
_NO_EFFECT_ON_TEXT = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"),
    *("early_stopping", "length_penalty"),  # For beam search, which gets its own warning.
    *("renormalize_logits", "return_dict_in_generate", "low_memory", "prefill_chunk_size"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "attn_implementation"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "use_mtp"),
}


class GenerationConfig:
    """A model's generation_config.json, read once by its `Generator`.

    Each key that affects the text is either applied or listed in `ignored`.
    """

    def __init__(
        self, source: Any, tokenizer: Any, *, vocab_size: int, max_length: int, max_tokens: int
    ) -> None:
        """`source` is transformers' reading of the file. The backend's two limits replace its own."""
        given = {key: value for key, value in source.to_dict().items() if _has_effect(key, value)}
        sampling = {key: given.pop(key, None) for key in (*_SAMPLING, "min_p", *_WARPERS)}
        if given.pop("do_sample", False):
            given |= {key: value for key, value in sampling.items() if value is not None}
        self.defaults = {key: given.pop(key) for key in ("repetition_penalty", *_SAMPLING) if key in given}
        """For the settings that a request leaves out."""
        if isinstance(min_p := given.get("min_p"), int | float) and 0 <= min_p <= 1:
            self.defaults["min_p"] = given.pop("min_p")
        self.stops: list[str] = _as_list(given.pop("stop_strings", None))
        self.end_tokens = {*_as_list(given.pop("eos_token_id", None)), *_as_list(tokenizer.eos_token_id)}
        if "min_new_tokens" in given:  # It takes precedence.
            given.pop("min_length", None)
        if given.get("max_length", 0) >= max_length:
            del given["max_length"]
        if given.get("max_new_tokens") == max_tokens:
            del given["max_new_tokens"]
        self._applied = {
            key: value for key, value in given.items() if self._is_supported(key, value, vocab_size)
        }
        self.ignored = sorted(given.keys() - self._applied.keys())

    def processors(self, prompt_length: int, max_tokens: int, device: torch.device) -> list[Processor]:
        return self._build(_PROCESSORS, _Request(prompt_length, max_tokens, [*self.end_tokens], str(device)))

    def warpers(self) -> list[Processor]:
        return self._build(_WARPERS, self._any_request())

    def _any_request(self) -> _Request:
        return _Request(1, 1, [*self.end_tokens], "cpu")

    def _build(self, factories: dict[str, _ProcessorFactory], request: _Request) -> list[Processor]:
        return [make(self._applied[key], request) for key, make in factories.items() if key in self._applied]

    def _is_supported(self, key: str, value: Any, vocab_size: int) -> bool:
        """Whether the key has a processor that accepts the value. A token id out of range fails, for one."""
        if not (make := _PROCESSORS.get(key) or _WARPERS.get(key)):
            return False
        try:
            make(value, self._any_request())(torch.tensor([[0]]), torch.zeros(1, vocab_size))
        except (ValueError, TypeError, IndexError, RuntimeError):
            return False
        return True


def _has_effect(key: str, value: Any) -> bool:
    """Whether this value of the key changes the generated text."""
    if key in _NO_EFFECT_ON_TEXT or key.startswith(("_", "output_")):
        return False
    if key in _NO_EFFECT_AT_ONE:
        return value not in (None, 1)
    if key in _SAMPLING or key.endswith("_token_id"):  # 0 is a real value for these.
        return value is not None
    return bool(value)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [*value] if isinstance(value, Collection) and not isinstance(value, str) else [value]
