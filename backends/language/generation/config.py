"""What a model's generation_config.json asks of its text, beyond the settings that a request can give."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""As transformers has them: from the tokens so far and the next one's logits, to new logits."""
_Maker = Callable[[Any, int, int, list[int]], Processor]
"""Takes a key's value, the prompt's length, the most tokens to add, and the tokens that end a text."""

_RULES: dict[str, _Maker] = {
    "sequence_bias": lambda value, *_: transformers.SequenceBiasLogitsProcessor(value),
    "no_repeat_ngram_size": lambda value, *_: transformers.NoRepeatNGramLogitsProcessor(value),
    "bad_words_ids": lambda value, _, __, ends: transformers.NoBadWordsLogitsProcessor(value, ends),
    "min_length": lambda value, _, __, ends: transformers.MinLengthLogitsProcessor(value, ends),
    "min_new_tokens": lambda value, prompt, _, ends: transformers.MinLengthLogitsProcessor(
        prompt + value, ends
    ),
    "forced_eos_token_id": lambda value, prompt, limit, _: transformers.ForcedEOSTokenLogitsProcessor(
        prompt + limit, value
    ),
    "suppress_tokens": lambda value, *_: transformers.SuppressTokensLogitsProcessor(value),
    "begin_suppress_tokens": lambda value, prompt, *_: transformers.SuppressTokensAtBeginLogitsProcessor(
        value, prompt
    ),
}
"""Applied to every token's logits, in this order, as `generate` does."""
_CUTOFFS: dict[str, _Maker] = {
    "min_p": lambda value, *_: transformers.MinPLogitsWarper(value),
    "typical_p": lambda value, *_: transformers.TypicalLogitsWarper(value),
    "epsilon_cutoff": lambda value, *_: transformers.EpsilonLogitsWarper(value),
    "eta_cutoff": lambda value, *_: transformers.EtaLogitsWarper(value),
}
"""Applied after top_k and top_p, where a token is drawn at random."""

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
    """Each key that bears on the text is either followed or listed in `ignored`."""

    def __init__(
        self, model: Any, tokenizer: Any, *, vocab_size: int, max_length: int, max_tokens: int
    ) -> None:
        """`max_length` and `max_tokens` are the backend's own limits, which take the place of the file's."""
        given = {
            key: value for key, value in model.generation_config.to_dict().items() if _counts(key, value)
        }
        sampling = {key: given.pop(key, None) for key in (*_SAMPLING, *_CUTOFFS)}
        if given.pop("do_sample", False):
            given |= {key: value for key, value in sampling.items() if value is not None}
        self.defaults = {key: given.pop(key) for key in ("repetition_penalty", *_SAMPLING) if key in given}
        """For the settings that a request leaves out."""
        self.stops: list[str] = _as_list(given.pop("stop_strings", None))
        self.end_tokens = {*_as_list(given.pop("eos_token_id", None)), *_as_list(tokenizer.eos_token_id)}
        if "min_new_tokens" in given:  # It takes precedence.
            given.pop("min_length", None)
        if given.get("max_length", 0) >= max_length:
            del given["max_length"]
        if given.get("max_new_tokens") == max_tokens:
            del given["max_new_tokens"]
        self._followed = {key: value for key, value in given.items() if self._works(key, value, vocab_size)}
        self.ignored = sorted(given.keys() - self._followed.keys())

    def rules(self, prompt_length: int, max_tokens: int) -> list[Processor]:
        return self._processors(_RULES, prompt_length, max_tokens)

    def cutoffs(self) -> list[Processor]:
        return self._processors(_CUTOFFS, 0, 0)

    def _processors(self, makers: dict[str, _Maker], prompt_length: int, max_tokens: int) -> list[Processor]:
        return [
            make(self._followed[key], prompt_length, max_tokens, [*self.end_tokens])
            for key, make in makers.items()
            if key in self._followed
        ]

    def _works(self, key: str, value: Any, vocab_size: int) -> bool:
        """False also for a value that transformers itself would fail on, such as a token that is too high."""
        if not (make := _RULES.get(key) or _CUTOFFS.get(key)):
            return False
        try:
            make(value, 1, 1, [*self.end_tokens])(torch.tensor([[0]]), torch.zeros(1, vocab_size))
        except (ValueError, TypeError, IndexError, RuntimeError):
            return False
        return True


def _counts(key: str, value: Any) -> bool:
    """Whether a key and its value ask for anything."""
    if key in _NO_EFFECT_ON_TEXT or key.startswith(("_", "output_")):
        return False
    if key in _NO_EFFECT_AT_ONE:
        return value not in (None, 1)
    return value is not None if key in _SAMPLING or key.endswith("_token_id") else bool(value)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [*value] if isinstance(value, Collection) and not isinstance(value, str) else [value]
