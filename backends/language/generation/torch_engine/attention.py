"""Attention for a packed row of several sequences, whose keys and values lie in blocks.

Chunks are padded into groups, and each group is one call to torch's attention in each layer. All that is the
same for every layer is worked out once for a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from backends.language.generation.decoder import Chunk, PackedRow

KeysAndValues = Sequence[torch.Tensor]

_QUERIES_PER_READ = 16  # Attending with this many queries takes about as long as reading the keys.


@dataclass(frozen=True)
class _GroupLimits:
    """For one group, in keys read."""

    padding: float
    """What another call would cost instead."""
    size: float


# What is gathered should still be in the processor's cache when it is used.
_CPU = _GroupLimits(padding=256, size=1024)
_GPU = _GroupLimits(padding=32_768, size=float("inf"))


def group_chunks(chunks: Sequence[Chunk], device: torch.device) -> list[list[int]]:
    """Split the chunks' indexes into as few groups as pad cheaply, with like sizes together."""
    limits = _CPU if device.type == "cpu" else _GPU

    def cost(members: Sequence[int]) -> float:
        queries = max(len(chunks[index].tokens) for index in members)
        keys = max(chunks[index].end for index in members)
        return len(members) * keys * (1 + queries / _QUERIES_PER_READ)

    groups: list[list[int]] = []
    unpadded = 0.0
    for index in sorted(range(len(chunks)), key=lambda index: (len(chunks[index].tokens), chunks[index].end)):
        unpadded += cost([index])
        if groups and cost([*groups[-1], index]) <= min(unpadded + limits.padding, limits.size):
            groups[-1].append(index)
        else:
            groups.append([index])
            unpadded = cost([index])
    return [*map(sorted, groups)]


@dataclass(frozen=True)
class KVLayout:
    """How a layer keeps its keys and its values: each as [blocks, heads, block_size, size]."""

    heads: int
    block_size: int
    sizes: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> list[torch.Tensor]:
        return [self.tensor(0, self.heads, self.block_size, size) for size in self.sizes]

    def tensor(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def starts(self, chunk: Chunk, positions: np.ndarray) -> np.ndarray:
        """Where the first head's vectors for these positions of a sequence are, among all vectors."""
        blocks = np.array(chunk.cache.blocks)[positions // self.block_size]
        starts: np.ndarray = blocks * self.heads * self.block_size + positions % self.block_size
        return starts

    def for_all_heads(self, starts: np.ndarray) -> torch.Tensor:
        """Turn [rows, positions] `starts` into the flat index of [rows, heads, positions] vectors."""
        head_offsets = torch.arange(self.heads, device=self.device)[:, None] * self.block_size
        return (torch.as_tensor(starts, device=self.device)[:, None] + head_offsets).flatten()


class _Group:
    """Chunks that are padded to one size. An `AttentionPass` owns it.

    Padding repeats a sequence's own last query and key. Anything else might be NaN, which no mask hides.
    """

    def __init__(
        self, chunks: Sequence[Chunk], starts: Sequence[int], layout: KVLayout, buffers: KeysAndValues
    ) -> None:
        """`starts` are the chunks' places in the packed row. Keys and values are gathered into `buffers`."""
        self.max_queries = max(len(chunk.tokens) for chunk in chunks)
        self._max_keys = max(chunk.end for chunk in chunks)
        offsets = np.minimum(np.arange(self.max_queries), [[len(chunk.tokens) - 1] for chunk in chunks])
        self.places = torch.as_tensor((offsets + np.array(starts)[:, None]).ravel(), device=layout.device)
        """Where in the packed row its queries are."""
        positions = offsets + np.array([[chunk.cache.length] for chunk in chunks])
        self._positions = torch.as_tensor(positions, device=layout.device)
        self._sees_all_keys = bool(positions.min() == self._max_keys - 1)
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}
        keys = np.arange(self._max_keys)
        self._index = layout.for_all_heads(
            np.stack([layout.starts(chunk, np.minimum(keys, chunk.end - 1)) for chunk in chunks])
        )
        self._buffers = [buffer[: len(self._index)] for buffer in buffers]
        self._keys, self._values = (
            buffer.view(len(chunks), layout.heads, self._max_keys, -1) for buffer in self._buffers
        )

    def attend(
        self, query: torch.Tensor, cached: KeysAndValues, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """The group's queries, and the result, are [1, rows * max_queries, heads, size]."""
        for vectors, buffer in zip(cached, self._buffers, strict=True):
            torch.index_select(vectors, 0, self._index, out=buffer)
        # Heads that share their keys go in as more queries of one head. The keys are then read once, and a
        # GPU's fused kernels, which take no mask with grouped heads, can be used.
        rows, key_heads, _, _ = self._keys.shape
        heads = query.shape[2]
        shared = heads // key_heads
        if self.max_queries > 1:
            query = query.reshape(rows, self.max_queries, key_heads, -1).transpose(1, 2)
        query = query.reshape(rows, key_heads, self.max_queries * shared, -1)
        result = scaled_dot_product_attention(
            query, self._keys, self._values, self._mask(window, shared), scale=scale
        )
        if self.max_queries > 1:
            result = result.unflatten(2, (self.max_queries, shared)).transpose(1, 2)
        return result.reshape(1, rows * self.max_queries, heads, -1)

    def _mask(self, window: int | None, shared: int) -> torch.Tensor | None:
        """Let each query see the keys up to its own, within the window. None if nothing needs masking."""
        if self._sees_all_keys and self._max_keys <= (window or self._max_keys):
            return None
        if (window, shared) not in self._masks:
            own = self._positions[:, None, :, None, None].expand(-1, -1, -1, shared, -1).flatten(2, 3)
            keys = torch.arange(self._max_keys, device=own.device)
            is_hidden = keys > own
            if window:
                is_hidden |= keys <= own - window
            self._masks[window, shared] = self._keys.new_zeros(is_hidden.shape).masked_fill_(
                is_hidden, -torch.inf
            )
        return self._masks[window, shared]


class AttentionPass:
    """One forward pass's attention, for the layers of one layout. The decoder drops it after the pass."""

    def __init__(self, chunks: Sequence[Chunk], row: PackedRow, layout: KVLayout) -> None:
        new = [layout.starts(chunk, np.arange(chunk.cache.length, chunk.end)) for chunk in chunks]
        self._new_index = layout.for_all_heads(np.concatenate(new)[:, None])
        grouped = group_chunks(chunks, layout.device)
        # All groups and layers share these. On a CPU, new memory for each would cost more than the attention.
        max_keys = max(len(members) * max(chunks[index].end for index in members) for members in grouped)
        buffers = [layout.tensor(max_keys * layout.heads, size) for size in layout.sizes]

        self._groups = []
        order = np.empty(len(row.tokens), np.int64)
        offset = 0
        for members in grouped:
            starts = [row.starts[index] for index in members]
            group = _Group([chunks[index] for index in members], starts, layout, buffers)
            self._groups.append(group)
            for index, start in zip(members, starts, strict=True):
                count = len(chunks[index].tokens)
                order[start : start + count] = np.arange(offset, offset + count)
                offset += group.max_queries
        self._order = torch.as_tensor(order, device=layout.device)
        """For each place in the row, where its result is among the groups' results."""
        self._is_one_unpadded_group = len(self._groups) == 1 and offset == len(row.tokens)

    def attend(
        self,
        query: torch.Tensor,
        new: KeysAndValues,
        blocks: KeysAndValues,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store one layer's `new` keys and values in its `blocks`, and attend.

        The query and the new ones are [1, heads, tokens, size]. The result is [1, tokens, heads, size].
        """
        cached = [tensor.flatten(0, 2) for tensor in blocks]
        for vectors, added in zip(cached, new, strict=True):
            vectors.index_copy_(0, self._new_index, added.transpose(1, 2).flatten(0, 2))
        query = query.transpose(1, 2)
        if self._is_one_unpadded_group:
            return self._groups[0].attend(query, cached, scale, window)
        results = [
            group.attend(query.index_select(1, group.places), cached, scale, window) for group in self._groups
        ]
        return torch.cat(results, dim=1).index_select(1, self._order)
