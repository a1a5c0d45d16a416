"""Run a causal model over several sequences at once, each with its own key-value cache.

The sequences' new tokens are laid end to end in one row, so the matrix work is shared and nothing is padded.
Only attention goes sequence by sequence. A model for which that changes the logits, such as one with
recurrent layers, gets one forward pass per sequence.
"""

import copy
import inspect
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from backends.huggingface import models

_PACKED = "modelbay"
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # By model, and by version of transformers.


@dataclass(eq=False)
class KVCache:
    """One sequence's key-value cache. Whoever runs the sequence owns it, and `Decoder.run` fills it."""

    capacity: int
    tokens: list[int] = field(default_factory=list)
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """Preallocated keys and values by layer, used in packed passes."""
    model_cache: Any = None
    """transformers' own cache object, used when sequences run one at a time."""

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence, for one forward pass."""

    tokens: Sequence[int]
    cache: KVCache
    logits_to_keep: int = 1
    """How many of the last tokens to return logits for."""
    update_cache: bool = True
    """False leaves the cache unchanged, so that several chunks can continue one prefix."""


class Decoder:
    """Runs a causal model's forward passes, packing the sequences where trial runs show that to be safe.

    A `Generator` or a `CausalScorer` owns it. It is not thread-safe: the attention hook reads the chunks of
    the current pass from the instance.
    """

    def __init__(self, model: Any) -> None:
        models.avoid_cudnn_attention()
        self._model = model
        self._chunks: Sequence[Chunk] = ()
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in _CACHE_NAMES if name in self._forward_parameters), _CACHE_NAMES[-1]
        )
        self.packed = False
        self._saw_window = False
        # The longest chunk that can extend the model's own cache. A longer one recomputes the sequence.
        self._max_cached_step = 0.0
        self._expected = {new_tokens: self._trial(new_tokens) for new_tokens in (1, 3)}
        if reason := self._try_packing():
            self._max_cached_step = math.inf
            if self._trial_failure(3):
                self._max_cached_step = 1
                if self._trial_failure(1):
                    self._max_cached_step = 0
            cache_note = "" if self._max_cached_step else ", and without a cache"
            print(f"Sequences are run one at a time{cache_note}: {reason}.", file=sys.stderr)

    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        """Run the chunks and return each one's logits, as float32 [logits_to_keep, vocabulary]."""
        with torch.inference_mode():
            logits = self._run_packed(chunks) if self.packed else [*map(self._run_single, chunks)]
        for chunk in chunks:
            if chunk.update_cache:
                chunk.cache.tokens += chunk.tokens
        return logits

    def _run_single(self, chunk: Chunk) -> torch.Tensor:
        cache = chunk.cache
        kwargs: dict[str, Any] = {"use_cache": self._max_cached_step > 0}
        uses_cache = cache.model_cache is not None and len(chunk.tokens) <= self._max_cached_step
        if uses_cache:
            kwargs[self._cache_name] = (
                cache.model_cache if chunk.update_cache else copy.deepcopy(cache.model_cache)
            )
        if "logits_to_keep" in self._forward_parameters:
            kwargs["logits_to_keep"] = max(chunk.logits_to_keep, 1)
        output = self._model(
            self._as_batch(chunk.tokens if uses_cache else [*cache.tokens, *chunk.tokens]), **kwargs
        )
        if chunk.update_cache:
            cache.model_cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - chunk.logits_to_keep :].float()

    def _run_packed(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        kept_positions = [
            index
            for chunk, end in zip(chunks, ends, strict=True)
            for index in range(end - chunk.logits_to_keep, end)
        ]
        self._chunks = chunks
        try:
            output = self._model(
                self._as_batch([token for chunk in chunks for token in chunk.tokens]),
                position_ids=self._as_batch(
                    [chunk.cache.length + offset for chunk in chunks for offset in range(len(chunk.tokens))]
                ),
                logits_to_keep=kept_positions,  # Not a tensor: under device_map, the head is on another card.
                use_cache=False,
            )
        finally:
            self._chunks = ()
        return list(output.logits[0].float().split([chunk.logits_to_keep for chunk in chunks]))

    def _as_batch(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor([values], dtype=torch.long, device=self._model.device)

    def _attend(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        model_mask: Any = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        """Compute attention chunk by chunk, each against its own cache.

        transformers calls this in each layer, with [1, heads, tokens, size] tensors.
        """
        if model_mask is not None or kwargs.get("attention_mask") is not None:
            raise NotImplementedError("it makes its own attention mask")
        self._saw_window |= bool(kwargs.get("sliding_window"))
        if kwargs.get("softcap") or kwargs.get("s_aux") is not None:
            raise NotImplementedError("its attention uses soft-capping or attention sinks")
        sizes = [len(chunk.tokens) for chunk in self._chunks]
        results = []
        pieces = (tensor.split(sizes, dim=2) for tensor in (query, key, value))
        for chunk, queries, keys, values in zip(self._chunks, *pieces, strict=True):
            keys, values = _with_cached(chunk, id(layer), keys, values)
            mask = _causal_mask(queries.shape[2], keys.shape[2], kwargs.get("sliding_window"), query.device)
            results.append(
                scaled_dot_product_attention(
                    queries, keys, values, mask, scale=kwargs.get("scaling"), enable_gqa=True
                )
            )
        return torch.cat(results, dim=2).transpose(1, 2).contiguous(), None

    def _try_packing(self) -> str | None:
        """Switch to packed sequences if trial runs match the unpacked logits. Otherwise return why not."""
        config = self._model.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope or getattr(config, "attention_chunk_size", None):
            return "its attention depends on the sequence length"  # A short trial would not show that.
        original = config._attn_implementation
        self.packed = True
        transformers.AttentionInterface.register(_PACKED, self._attend)
        with suppress(ValueError):  # The trial then shows that it did not work.
            self._model.set_attn_implementation(_PACKED)
        failure = self._trial_failure(3) or self._trial_failure(1) or self._leak_failure()
        if not failure and _has_window(config) and not self._saw_window:
            failure = "would ignore its sliding window"
        if not failure:
            return None
        self.packed = False
        self._model.set_attn_implementation(original)
        return f"packing {failure}"

    def _leak_failure(self) -> str | None:
        """Check that nothing of one packed sequence reaches its neighbours.

        Comparing logits cannot tell: in half precision a recurrent layer's state hides in the rounding, and a
        mixture of experts rounds differently beside other tokens. An injected NaN always shows.
        """
        chunks = [Chunk([5, 3, 7], KVCache(3), logits_to_keep=3) for _ in range(3)]

        def inject_nan(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[:, 3:6] = torch.nan
            return embedded

        try:
            with self._model.get_input_embeddings().register_forward_hook(inject_nan):
                has_nan = [bool(logits.isnan().any()) for logits in self.run(chunks)]
        except Exception as error:
            return f"cannot be checked ({error!r})"
        return None if has_nan == [False, True, False] else "would pass state from one sequence to the next"

    def _trial(self, new_tokens: int) -> torch.Tensor:
        """Start two sequences, and continue each by `new_tokens` tokens."""
        first, second = KVCache(8), KVCache(8)
        logits = self.run([Chunk([5, 3, 7, 4], first), Chunk([6, 4], second)])
        return torch.cat(
            logits + self.run([Chunk([3, 6, 5][:new_tokens], first), Chunk([7, 5, 3][:new_tokens], second)])
        )

    def _trial_failure(self, new_tokens: int) -> str | None:
        """Repeat a trial in the current mode. Return how it went wrong, or None if the logits match."""
        expected = self._expected[new_tokens]
        tolerance = max(1e-3, 8 * torch.finfo(self._model.dtype).eps) * float(expected.abs().max())
        try:
            same = torch.allclose(self._trial(new_tokens), expected, rtol=0, atol=tolerance)
        except Exception as error:
            return f"fails ({error!r})"
        return None if same else "changes its logits"


def _has_window(config: Any) -> bool:
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in layers


def _with_cached(
    chunk: Chunk, layer: int, keys: torch.Tensor, values: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Return a layer's cached keys and values followed by the chunk's, which are stored if it asks."""
    cache = chunk.cache
    if layer not in cache.layers:
        cache.layers[layer] = (
            keys.new_empty((*keys.shape[:2], cache.capacity, keys.shape[3])),
            values.new_empty((*values.shape[:2], cache.capacity, values.shape[3])),
        )
    pairs = zip(cache.layers[layer], (keys, values), strict=True)
    if not chunk.update_cache:
        return [torch.cat([past[:, :, : cache.length], new], dim=2) for past, new in pairs]
    end = cache.length + len(chunk.tokens)
    for past, new in pairs:
        past[:, :, cache.length : end] = new
    return [past[:, :, :end] for past in cache.layers[layer]]


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor | None:
    """Let each query see the keys up to its own, within the window. None if nothing needs masking."""
    if queries == 1 and keys <= (window or keys):
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask
