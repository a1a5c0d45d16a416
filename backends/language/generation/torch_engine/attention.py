"""Attention for a packed row of several sequences, whose keys and values lie in blocks.

Chunks are padded into groups, and each group is one call to torch's attention in each layer. All that does not
depend on the layer is worked out once for a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from backends.language.generation.decoder import Chunk, PackedRow

_QUERIES_PER_READ = 16  # Attending with this many queries takes about as long as reading the keys.


@dataclass(frozen=True)
class _Limits:
    """For one group, in keys read."""

    padding: float
    """What another call would cost instead."""
    size: float


_CPU = _Limits(padding=256, size=1024)  # What is gathered should still be in the processor's cache when used.
_GPU = _Limits(padding=32_768, size=float("inf"))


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
    return groups


class _Group:
    """Chunks that are padded to one size. A `Pass` owns it.

    Padding repeats a sequence's own last query and key. Anything else might be NaN, which no mask hides.
    """

    def __init__(
        self, chunks: Sequence[Chunk], starts: Sequence[int], block_size: int, device: torch.device
    ) -> None:
        self.max_queries = max(len(chunk.tokens) for chunk in chunks)
        self._max_keys = max(chunk.end for chunk in chunks)
        self._rows = len(chunks)
        offsets = np.minimum(np.arange(self.max_queries), [[len(chunk.tokens) - 1] for chunk in chunks])
        positions = offsets + np.array([[chunk.cache.length] for chunk in chunks])
        slots = [
            _slots(chunk, np.minimum(np.arange(self._max_keys), chunk.end - 1), block_size)
            for chunk in chunks
        ]
        self._places = torch.as_tensor((offsets + np.array(starts)[:, None]).ravel(), device=device)
        self._positions = torch.as_tensor(positions, device=device)
        self._slots = torch.as_tensor(np.concatenate(slots), device=device)
        self._sees_all_keys = bool(positions.min() == self._max_keys - 1)
        self._masks: dict[tuple[int | None, int, torch.dtype], torch.Tensor] = {}

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Take all queries and all slots as [count, heads, size], and return [rows * max_queries, heads, size]."""
        _, heads, size = query.shape
        key_heads = keys.shape[1]
        shared = heads // key_heads
        keys, values = (
            cached.index_select(0, self._slots)
            .view(self._rows, self._max_keys, key_heads, -1)
            .transpose(1, 2)
            for cached in (keys, values)
        )
        # Heads that share their keys go in as more queries of one head. The keys are then read once, and a
        # GPU's fused kernels, which take no mask with grouped heads, can be used.
        query = query.index_select(0, self._places).view(
            self._rows, self.max_queries, key_heads, shared, size
        )
        query = query.transpose(1, 2).reshape(self._rows, key_heads, -1, size)
        result = scaled_dot_product_attention(
            query, keys, values, self._mask(window, shared, query.dtype), scale=scale
        )
        result = result.unflatten(2, (self.max_queries, shared)).transpose(1, 2)
        return result.reshape(self._rows * self.max_queries, heads, -1)

    def _mask(self, window: int | None, shared: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Let each query see the keys up to its own, within the window. None if nothing needs masking."""
        if self._sees_all_keys and self._max_keys <= (window or self._max_keys):
            return None
        if (window, shared, dtype) not in self._masks:
            own = self._positions[:, None, :, None, None].expand(-1, -1, -1, shared, -1).flatten(2, 3)
            keys = torch.arange(self._max_keys, device=own.device)
            hidden = keys > own
            if window:
                hidden |= keys <= own - window
            self._masks[window, shared, dtype] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(
                hidden, -torch.inf
            )
        return self._masks[window, shared, dtype]


class Pass:
    """One forward pass's attention, for the layers on one device. The decoder drops it after the pass."""

    def __init__(
        self, chunks: Sequence[Chunk], row: PackedRow, block_size: int, device: torch.device
    ) -> None:
        new_slots = [_slots(chunk, np.arange(chunk.cache.length, chunk.end), block_size) for chunk in chunks]
        self._new_slots = torch.as_tensor(np.concatenate(new_slots), device=device)
        self._groups = []
        order = np.empty(len(row.tokens), np.int64)
        offset = 0
        for members in group_chunks(chunks, device):
            starts = [row.starts[index] for index in members]
            group = _Group([chunks[index] for index in members], starts, block_size, device)
            self._groups.append(group)
            for index, start in zip(members, starts, strict=True):
                count = len(chunks[index].tokens)
                order[start : start + count] = np.arange(offset, offset + count)
                offset += group.max_queries
        self._order = torch.as_tensor(order, device=device)
        """For each place in the row, where its result is among the groups' results."""

    def attend(
        self,
        new: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        blocks: Sequence[torch.Tensor],
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store one layer's new keys and values in its blocks, and attend.

        `new` is the query, key and value as [1, heads, tokens, size]. The result is [1, tokens, heads, size].
        """
        query, key, value = (tensor[0].transpose(0, 1) for tensor in new)
        keys, values = (tensor.flatten(0, 1) for tensor in blocks)
        keys.index_copy_(0, self._new_slots, key)
        values.index_copy_(0, self._new_slots, value)
        results = [group.attend(query, keys, values, scale, window) for group in self._groups]
        return torch.cat(results).index_select(0, self._order)[None]


def _slots(chunk: Chunk, positions: np.ndarray, block_size: int) -> np.ndarray:
    """Where in the blocks, laid end to end, these positions of the chunk's sequence are."""
    return np.array(chunk.cache.blocks)[positions // block_size] * block_size + positions % block_size
