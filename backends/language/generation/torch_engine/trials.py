"""Find by trial runs the fastest way of decoding that gives a model's own logits."""

import math
import sys
from contextlib import suppress
from typing import Any

import torch
import transformers

from backends.huggingface import models
from backends.language.generation.decoder import Chunk, Decoder, PrefixCacheLimit
from backends.language.generation.kv_cache import KVCache
from backends.language.generation.torch_engine.decoders import PackedDecoder, SequentialDecoder
from backends.language.generation.torch_engine.image_text import ImageTextDecoder

_ATTENTION = "modelbay"


def choose_decoder(model: Any, block_size: int, prefix_limit: PrefixCacheLimit) -> Decoder:
    """Pack the sequences, unless that changes the logits, as it does with recurrent layers."""
    trials = _Trials(model)
    packed = PackedDecoder(model, block_size, prefix_limit)
    reason = trials.switch_to(packed)
    if reason is None:
        packed.trim()
        return packed
    max_cached_step = math.inf
    if trials.failure(SequentialDecoder(model, max_cached_step), 3):
        max_cached_step = 0 if trials.failure(SequentialDecoder(model, 1), 1) else 1
    cache_note = "" if max_cached_step else ", and without a cache"
    print(f"Sequences are run one at a time{cache_note}: {reason}.", file=sys.stderr)
    return SequentialDecoder(model, max_cached_step)


def image_text_decoder(model: Any) -> Decoder:
    print("Sequences are run one at a time: this model reads its pictures in its own way.", file=sys.stderr)
    splitting = ImageTextDecoder(model, splits_prompts=True)
    return splitting if gives_own_logits(splitting, model) else ImageTextDecoder(model, splits_prompts=False)


def gives_own_logits(decoder: Decoder, model: Any) -> bool:
    """Whether the decoder gives the same logits as plain passes without a cache."""
    return _Trials(model).failure(decoder, 3) is None


class _Trials:
    """Holds a model's logits from plain passes without a cache, to compare decoders with."""

    def __init__(self, model: Any) -> None:
        models.avoid_cudnn_attention()
        self._model = model
        plain = SequentialDecoder(model, max_cached_step=0)
        self._expected = {new_tokens: _logits(plain, new_tokens) for new_tokens in (1, 3)}

    def switch_to(self, decoder: PackedDecoder) -> str | None:
        """Give the model the decoder's attention if the trials pass. Otherwise return why not."""
        config = self._model.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope or getattr(config, "attention_chunk_size", None):
            return "its attention depends on the sequence length"  # A short trial would not show that.
        original = config._attn_implementation
        transformers.AttentionInterface.register(_ATTENTION, decoder.attend)
        with suppress(ValueError):  # The trial then shows that it did not work.
            self._set_attention(_ATTENTION)
        failure = self.failure(decoder, 3) or self.failure(decoder, 1) or self._leak_failure(decoder)
        if not failure and _has_window(config) and not decoder.saw_window:
            failure = "would ignore its sliding window"
        if not failure:
            return None
        self._set_attention(original)
        return f"packing {failure}"

    def _set_attention(self, name: str) -> None:
        """A vision tower keeps its own."""
        has_towers = "text_config" in self._model.config.sub_configs
        self._model.set_attn_implementation({"text_config": name} if has_towers else name)

    def failure(self, decoder: Decoder, new_tokens: int) -> str | None:
        """Repeat a trial with this decoder. Return how it went wrong, or None if the logits match."""
        expected = self._expected[new_tokens]
        tolerance = max(1e-3, 8 * torch.finfo(self._model.dtype).eps) * float(expected.abs().max())
        try:
            same = torch.allclose(_logits(decoder, new_tokens), expected, rtol=0, atol=tolerance)
        except Exception as error:
            return f"fails ({error!r})"
        return None if same else "changes its logits"

    def _leak_failure(self, decoder: Decoder) -> str | None:
        """Check that nothing of one packed sequence reaches its neighbours.

        Comparing logits cannot tell: in half precision a recurrent layer's state hides in the rounding, and a
        mixture of experts rounds differently beside other tokens. An injected NaN always shows.
        """
        chunks = [Chunk([5, 3, 7], KVCache(), logits_to_keep=3) for _ in range(3)]

        def inject_nan(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[:, 3:6] = torch.nan
            return embedded

        try:
            with self._model.get_input_embeddings().register_forward_hook(inject_nan):
                has_nan = [bool(logits.isnan().any()) for logits in decoder.run(chunks)]
        except Exception as error:
            return f"cannot be checked ({error!r})"
        for chunk in chunks:
            decoder.release(chunk.cache, reusable=False)
        return None if has_nan == [False, True, False] else "would pass state from one sequence to the next"


def _logits(decoder: Decoder, new_tokens: int) -> torch.Tensor:
    """Start two sequences, and continue each by `new_tokens` tokens."""
    first, second = KVCache(), KVCache()
    logits = decoder.run([Chunk([5, 3, 7, 4], first), Chunk([6, 4], second)])
    logits += decoder.run([Chunk([3, 6, 5][:new_tokens], first), Chunk([7, 5, 3][:new_tokens], second)])
    decoder.release(first)
    decoder.release(second)
    return torch.cat(logits)


def _has_window(config: Any) -> bool:
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in layers
