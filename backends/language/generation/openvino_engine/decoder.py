"""Run a compiled graph over packed chunks."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from backends.engines.openvino_graphs import compile_for_cpu, openvino
from backends.language.generation.decoder import Chunk, PackedRow, PagedDecoder, PrefixCacheLimit

_CACHE_INPUTS = ("key_cache.", "value_cache.")
_INT8_GROUP_SIZE = 32


class OpenVinoDecoder(PagedDecoder):
    """Holds the compiled graph, and the keys and values, which its paged attention uses in place."""

    def __init__(self, graph: Any, threads: int, prefix_limit: PrefixCacheLimit, *, int8: bool) -> None:
        """With `int8`, processors that have instructions for it also round each product's other side."""
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _INT8_GROUP_SIZE if int8 else 0,
        }
        compiled = compile_for_cpu(graph, threads, properties)
        self._request = compiled.create_infer_request()
        self._blocks = {
            port.any_name: torch.empty(0, *(size.get_length() for size in [*port.partial_shape][1:]))
            for port in compiled.inputs
            if port.any_name.startswith(_CACHE_INPUTS)
        }
        """By input, as [blocks, heads, block_size, size]."""
        super().__init__(self._blocks["key_cache.0"].shape[2], prefix_limit)

    def _forward(self, chunks: Sequence[Chunk], row: PackedRow, blocks: int) -> torch.Tensor:
        used = [block for chunk in chunks for block in chunk.cache.blocks]
        self._grow_cache(blocks)
        inputs = {
            "input_ids": np.array(row.tokens, np.int64),
            "position_ids": np.array(row.positions, np.int64),
            "kept": np.array(row.kept or [0], np.int64),  # The head cannot run on nothing.
            "subsequence_begins": np.array(row.starts, np.int32),
            "past_lens": np.array([chunk.cache.length for chunk in chunks], np.int32),
            "max_context_len": np.array(max(chunk.end for chunk in chunks), np.int32),
            "block_indices": np.array(used, np.int32),
            "block_indices_begins": np.array(
                [0, *accumulate(len(chunk.cache.blocks) for chunk in chunks)], np.int32
            ),
        }
        # The result is a copy, as the request's own memory is written again by the next pass.
        [logits] = self._request.infer(inputs).values()
        return torch.from_numpy(logits[: len(row.kept), 0])

    def _grow_cache(self, needed: int) -> None:
        for name, blocks in self._blocks.items():
            if blocks.shape[0] < needed:
                self._set_blocks(name, self._ensure_capacity(blocks, needed))

    def _tensors(self) -> list[torch.Tensor]:
        return [*self._blocks.values()]

    def _free_tensors(self) -> None:
        for name, blocks in self._blocks.items():
            self._set_blocks(name, blocks.new_empty((1, *blocks.shape[1:])))

    def _set_blocks(self, name: str, blocks: torch.Tensor) -> None:
        self._request.set_tensor(name, openvino.Tensor(blocks.numpy(), shared_memory=True))
        self._blocks[name] = blocks
