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
    """What the model remembers of one sequence."""

    capacity: int
    tokens: list[int] = field(default_factory=list)
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    native: Any = None

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Chunk:
    tokens: Sequence[int]
    memory: KVCache
    wanted: int = 1
    """For how many of the last tokens to give logits."""
    remember: bool = True
    """False leaves the memory as it was, so that several spans can continue one prefix."""


class Decoder:
    def __init__(self, model: Any) -> None:
        models.avoid_cudnn_attention()
        self._model = model
        self._spans: Sequence[Chunk] = ()
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), _CACHE_NAMES[-1])
        self.packed = self._saw_window = False
        # How many tokens at once the model's own cache can be continued by. Past that, all is read again.
        self._reach = 0.0
        self._expected = {more: self._trial(more) for more in (1, 3)}
        if reason := self._try_packing():
            self._reach = math.inf
            if self._trial_fault(3):
                self._reach = 1
                self._reach = 0 if self._trial_fault(1) else 1
            slowly = "" if self._reach else ", and without a cache"
            print(f"Sequences are run one at a time{slowly}: {reason}.", file=sys.stderr)

    def run(self, spans: Sequence[Chunk]) -> list[torch.Tensor]:
        """Each span's logits, as float32 [wanted, vocabulary] on the CPU."""
        with torch.inference_mode():
            logits = self._together(spans) if self.packed else [*map(self._alone, spans)]
        for span in spans:
            span.memory.tokens += span.tokens if span.remember else ()
        return logits

    def _alone(self, span: Chunk) -> torch.Tensor:
        memory, settings = span.memory, dict[str, Any](use_cache=self._reach > 0)
        continues = memory.native is not None and len(span.tokens) <= self._reach
        if continues:
            settings[self._cache_name] = memory.native if span.remember else copy.deepcopy(memory.native)
        if "logits_to_keep" in self._arguments:
            settings["logits_to_keep"] = max(span.wanted, 1)
        output = self._model(
            self._row(span.tokens if continues else [*memory.tokens, *span.tokens]), **settings
        )
        if span.remember:
            memory.native = next((output[name] for name in _CACHE_NAMES if name in output), None)
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - span.wanted :].float().cpu()

    def _together(self, spans: Sequence[Chunk]) -> list[torch.Tensor]:
        ends = accumulate(len(span.tokens) for span in spans)
        wanted = [
            index for span, end in zip(spans, ends, strict=True) for index in range(end - span.wanted, end)
        ]
        self._spans = spans
        try:
            output = self._model(
                self._row([token for span in spans for token in span.tokens]),
                position_ids=self._row(
                    [span.memory.length + n for span in spans for n in range(len(span.tokens))]
                ),
                logits_to_keep=wanted,  # Not a tensor: under device_map, the head is on another card.
                use_cache=False,
            )
        finally:
            self._spans = ()
        return list(output.logits[0].float().cpu().split([span.wanted for span in spans]))

    def _row(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor([values], dtype=torch.long, device=self._model.device)

    def _attend(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        own_mask: Any = None,
        **settings: Any,
    ) -> tuple[torch.Tensor, None]:
        """transformers calls this in each layer, with [1, heads, tokens, size] tensors."""
        if own_mask is not None or settings.get("attention_mask") is not None:
            raise NotImplementedError("it makes its own attention mask")
        self._saw_window |= bool(settings.get("sliding_window"))
        if settings.get("softcap") or settings.get("s_aux") is not None:
            raise NotImplementedError("its attention is not plain")
        sizes, results = [len(span.tokens) for span in self._spans], []
        pieces = (each.split(sizes, dim=2) for each in (query, key, value))
        for span, queries, keys, values in zip(self._spans, *pieces, strict=True):
            keys, values = _with_past(span, id(layer), keys, values)
            mask = _mask(queries.shape[2], keys.shape[2], settings.get("sliding_window"), query.device)
            results.append(
                scaled_dot_product_attention(
                    queries, keys, values, mask, scale=settings.get("scaling"), enable_gqa=True
                )
            )
        return torch.cat(results, dim=2).transpose(1, 2).contiguous(), None

    def _try_packing(self) -> str | None:
        """Switch to packed sequences if a trial gives the model's own logits. Else says why not."""
        config = self._model.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope or getattr(config, "attention_chunk_size", None):
            return "its attention depends on the length of the row"  # A short trial would not show that.
        own, self.packed = config._attn_implementation, True
        transformers.AttentionInterface.register(_PACKED, self._attend)
        with suppress(ValueError):  # The trial then shows that it did not work.
            self._model.set_attn_implementation(_PACKED)
        fault = self._trial_fault(3) or self._trial_fault(1) or self._leak_fault()
        if not fault and _has_window(config) and not self._saw_window:
            fault = "would ignore its sliding window"
        if fault:
            self.packed = False
            self._model.set_attn_implementation(own)
        return fault and f"packing {fault}"

    def _leak_fault(self) -> str | None:
        """Check that nothing of one packed sequence reaches its neighbours.

        Comparing logits cannot tell: in half precision a recurrent layer's state hides in the rounding, and a
        mixture of experts rounds differently beside other tokens. But NaN spoils all that it reaches.
        """
        spans = [Chunk([5, 3, 7], KVCache(3), wanted=3) for _ in range(3)]

        def spoil(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            embedded = embedded.clone()
            embedded[:, 3:6] = torch.nan
            return embedded

        try:
            with self._model.get_input_embeddings().register_forward_hook(spoil):
                has_nan = [bool(logits.isnan().any()) for logits in self.run(spans)]
        except Exception as error:
            return f"cannot be checked ({error!r})"
        return None if has_nan == [False, True, False] else "would pass state from one sequence to the next"

    def _trial(self, more: int) -> torch.Tensor:
        """Start two sequences, and continue each by `more` tokens."""
        first, second = KVCache(8), KVCache(8)
        logits = self.run([Chunk([5, 3, 7, 4], first), Chunk([6, 4], second)])
        return torch.cat(logits + self.run([Chunk([3, 6, 5][:more], first), Chunk([7, 5, 3][:more], second)]))

    def _trial_fault(self, more: int) -> str | None:
        expected = self._expected[more]
        tolerance = max(1e-3, 8 * torch.finfo(self._model.dtype).eps) * float(expected.abs().max())
        try:
            same = torch.allclose(self._trial(more), expected, rtol=0, atol=tolerance)
        except Exception as error:
            return f"fails ({error!r})"
        return None if same else "changes its logits"


def _has_window(config: Any) -> bool:
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in layers


def _with_past(span: Chunk, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Sequence[torch.Tensor]:
    memory = span.memory
    if layer not in memory.layers:
        shapes = ((*each.shape[:2], memory.capacity, each.shape[3]) for each in (keys, values))
        memory.layers[layer] = (keys.new_empty(next(shapes)), values.new_empty(next(shapes)))
    pairs = zip(memory.layers[layer], (keys, values), strict=True)
    if not span.remember:
        return [torch.cat([past[:, :, : memory.length], new], dim=2) for past, new in pairs]
    end = memory.length + len(span.tokens)
    for past, new in pairs:
        past[:, :, memory.length : end] = new
    return [past[:, :, :end] for past in memory.layers[layer]]


def _mask(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor | None:
    """Each query sees the keys up to its own, within the window."""
    if queries == 1 and keys <= (window or keys):
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask
