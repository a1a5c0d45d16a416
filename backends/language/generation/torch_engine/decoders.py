"""The two ways in which a transformers model runs several sequences: packed, or one at a time."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from backends.language.generation.decoder import Chunk, Decoder, PackedRow, PagedDecoder, PrefixCacheLimit
from backends.language.generation.kv_cache import KVCache
from backends.language.generation.torch_engine.attention import AttentionPass, KVLayout

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # By model, and by version of transformers.


class PackedDecoder(PagedDecoder):
    """Runs all chunks in one pass. The model must have `attend` as its attention function."""

    def __init__(self, model: Any, block_size: int, prefix_limit: PrefixCacheLimit) -> None:
        super().__init__(block_size, prefix_limit)
        self._model = model
        self._device = model.device
        self._layers: dict[int, tuple[KVLayout, list[torch.Tensor]]] = {}
        """Each attention module's keys and values."""
        self.saw_window = False

        # About the present pass.
        self._running: tuple[Sequence[Chunk], PackedRow] | None = None
        self._passes: dict[KVLayout, AttentionPass] = {}
        self._blocks_needed = 0

    def _forward(self, chunks: Sequence[Chunk], row: PackedRow, blocks: int) -> torch.Tensor:
        pictures = [rows for chunk in chunks for rows in chunk.picture_tensors().values()]
        self._running = (chunks, row)
        self._blocks_needed = blocks
        tokens, positions = torch.tensor([[row.tokens], [row.positions]], device=self._device)
        try:
            if pictures:
                return self._logits_with_pictures(tokens, positions, row, torch.cat(pictures))
            return self._logits(tokens, positions, row)
        finally:
            self._running = None
            self._passes.clear()

    def _logits(self, tokens: torch.Tensor, positions: torch.Tensor, row: PackedRow) -> torch.Tensor:
        # `logits_to_keep` is not a tensor: under device_map, the head is on another card.
        output = self._model(tokens, position_ids=positions, logits_to_keep=row.kept, use_cache=False)
        logits: torch.Tensor = output.logits[0].float()
        return logits

    def _logits_with_pictures(
        self, tokens: torch.Tensor, positions: torch.Tensor, row: PackedRow, pictures: torch.Tensor
    ) -> torch.Tensor:
        """`pictures` has an embedding for each negative token."""

        def put_in_pictures(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            places = (tokens < 0)[..., None].to(embedded.device)
            return embedded.masked_scatter(places, pictures.to(embedded))

        with self._model.get_input_embeddings().register_forward_hook(put_in_pictures):
            return self._logits(tokens.clamp(min=0), positions, row)

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for _, blocks in self._layers.values() for tensor in blocks]

    def _free_tensors(self) -> None:
        self._layers.clear()

    def attend(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        model_mask: Any = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        """transformers calls this in each layer, with [1, heads, tokens, size] tensors."""
        assert self._running
        if model_mask is not None or kwargs.get("attention_mask") is not None:
            raise NotImplementedError("it makes its own attention mask")
        if kwargs.get("softcap") or kwargs.get("s_aux") is not None:
            raise NotImplementedError("its attention uses soft-capping or attention sinks")
        window = kwargs.get("sliding_window")
        self.saw_window |= bool(window)
        if id(layer) not in self._layers:
            layout = KVLayout(
                key.shape[1], self._pool.block_size, (key.shape[3], value.shape[3]), key.dtype, key.device
            )
            self._layers[id(layer)] = (layout, layout.empty())
        layout, blocks = self._layers[id(layer)]
        blocks[:] = [self._ensure_capacity(tensor, self._blocks_needed) for tensor in blocks]
        if (attention := self._passes.get(layout)) is None:
            attention = self._passes[layout] = AttentionPass(*self._running, layout)
        return attention.attend(query, (key, value), blocks, kwargs.get("scaling"), window), None


class SequentialDecoder(Decoder):
    """Gives each chunk a pass of its own, with the model's own cache. Prefixes are not kept."""

    packed = False

    def __init__(self, model: Any, max_cached_step: float) -> None:
        """A chunk longer than `max_cached_step` cannot extend the cache, and recomputes its sequence."""
        self._model = model
        self._max_cached_step = max_cached_step
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), _CACHE_NAMES[-1])

    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        with torch.inference_mode():
            return [*map(self._run_alone, chunks)]

    def _run_alone(self, chunk: Chunk) -> torch.Tensor:
        cache = chunk.cache
        kwargs: dict[str, Any] = {"use_cache": self._max_cached_step > 0}
        tokens = [*cache.tokens, *chunk.tokens]
        if cache.model_cache is not None and len(chunk.tokens) <= self._max_cached_step:
            kwargs[self._cache_name] = cache.model_cache
            tokens = [*chunk.tokens]
        if "logits_to_keep" in self._parameters:
            kwargs["logits_to_keep"] = max(chunk.logits_to_keep, 1)
        output = self._model(torch.tensor([tokens], device=self._model.device), **kwargs)
        cache.model_cache = next((value for name, value in output.items() if name in _CACHE_NAMES), None)
        cache.tokens += chunk.tokens
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - chunk.logits_to_keep :].float()

    def reuse_prefix(self, cache: KVCache, tokens: Sequence[int]) -> None:
        pass

    def fork(self, cache: KVCache) -> KVCache:
        with torch.inference_mode():
            return copy.deepcopy(cache)

    def release(self, cache: KVCache, *, reusable: bool = True) -> None:
        cache.model_cache = None

    def trim(self) -> None:
        pass
