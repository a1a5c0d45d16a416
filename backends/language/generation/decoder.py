"""What an engine provides: forward passes over chunks of several sequences, each with its own cache.

Scheduling, sampling and all else are the same for every engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch

from backends.errors import is_out_of_memory
from backends.language.generation.kv_cache import BlockPool, KVCache


class PromptPictures(Protocol):
    """The pictures of one prompt, in the form that the model's decoder takes."""

    nbytes: int

    def decoder_ids(self, ids: list[int]) -> list[int]:
        """Return the ids for the decoder. A packed one gets a picture's hash for each of its tokens."""

    def tensors(self, start: int, end: int) -> Mapping[str, torch.Tensor]:
        """Return what the decoder needs beside the tokens at these positions."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence, for one forward pass."""

    tokens: Sequence[int]
    cache: KVCache
    logits_to_keep: int = 1
    """How many of the last tokens to return logits for."""
    pictures: PromptPictures | None = None

    @property
    def end(self) -> int:
        """The sequence's length with these tokens."""
        return self.cache.length + len(self.tokens)

    def picture_tensors(self) -> Mapping[str, torch.Tensor]:
        return self.pictures.tensors(self.cache.length, self.end) if self.pictures else {}


class Decoder(ABC):
    """Runs a causal model's forward passes. A `Generator` or a `CausalScorer` owns it, on one thread."""

    packed: bool
    """Whether the chunks share one pass. If that fails, none of their caches has changed."""
    splits_prompts = True
    """Whether a prompt may be run in several chunks. One with pictures also needs `packed`."""

    @abstractmethod
    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        """Add each chunk to its cache, and return its float32 [logits_to_keep, vocabulary] on the device."""

    @abstractmethod
    def reuse_prefix(self, cache: KVCache, tokens: Sequence[int]) -> None:
        """Extend the cache towards `tokens`, as far as other sequences have computed the same."""

    @abstractmethod
    def fork(self, cache: KVCache) -> KVCache:
        """Start another sequence from this one. The last few tokens may be left out."""

    @abstractmethod
    def release(self, cache: KVCache, *, reusable: bool = True) -> None:
        """End a sequence. Later ones may reuse its keys and values, unless those are in doubt."""

    @abstractmethod
    def trim(self) -> None:
        """Give the cache's memory back, once no sequence is running."""


@dataclass(frozen=True)
class PackedRow:
    """The chunks' tokens end to end, so that the matrix work is shared and nothing is padded."""

    tokens: list[int]
    positions: list[int]
    """Each token's position in its own sequence."""
    starts: list[int]
    """Where each chunk starts in the row, and where the last one ends."""
    kept: list[int]
    """The places in the row whose logits are wanted."""

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "PackedRow":
        starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        return cls(
            tokens=[token for chunk in chunks for token in chunk.tokens],
            positions=[position for chunk in chunks for position in range(chunk.cache.length, chunk.end)],
            starts=starts,
            kept=[
                place
                for chunk, end in zip(chunks, starts[1:], strict=True)
                for place in range(end - chunk.logits_to_keep, end)
            ],
        )


@dataclass(frozen=True)
class PrefixCacheLimit:
    """How far a cache may grow to keep prefixes that no sequence is using. By default, not at all."""

    tokens: int = 0
    size: int = 0
    """In bytes."""


class PagedDecoder(Decoder):
    """A decoder that packs its chunks, and whose sequences share one pool of blocks.

    Room for a sequence's `max_length` is made in its first pass, so a stream does not run out of it later.
    """

    packed = True

    def __init__(self, block_size: int, prefix_limit: PrefixCacheLimit) -> None:
        self._prefix_limit = prefix_limit
        self._pool = BlockPool(block_size)
        self._max_blocks_by_sequence: dict[KVCache, int] = {}
        """The blocks that each running sequence may come to need."""
        self._must_trim = False

    @abstractmethod
    def _forward(self, chunks: Sequence[Chunk], row: PackedRow, blocks: int) -> torch.Tensor:
        """With room for so many blocks, write the chunks' keys and values. Return the `row.kept` logits."""

    @abstractmethod
    def _tensors(self) -> list[torch.Tensor]:
        """All that hold keys or values. Their first axis is the block number."""

    @abstractmethod
    def _free_tensors(self) -> None: ...

    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        try:
            return self._run_once(chunks)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Until the cache can be freed, kept prefixes give way, and it grows only for running sequences.
        self._pool.max_blocks = min(self._pool.max_blocks, *map(len, self._tensors()), self._pool.size)
        self._must_trim = True
        return self._run_once(chunks)

    def _run_once(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        pool = self._pool
        max_blocks_by_sequence = self._max_blocks_by_sequence | {
            chunk.cache: pool.blocks_for(chunk.cache.max_length) for chunk in chunks
        }
        for chunk in chunks:
            pool.reserve(chunk.cache, len(chunk.tokens))
        blocks = max(sum(max_blocks_by_sequence.values()), *(max(chunk.cache.blocks) + 1 for chunk in chunks))
        try:
            with torch.inference_mode():
                logits = self._forward(chunks, PackedRow.of(chunks), blocks)
        except Exception:
            for chunk in chunks:
                pool.unreserve(chunk.cache)
            raise
        self._max_blocks_by_sequence = max_blocks_by_sequence
        for chunk in chunks:
            pool.commit(chunk.cache, chunk.tokens)
        if not pool.max_blocks and self._prefix_limit.tokens and not self._must_trim:
            # Only a first pass shows how large a block is.
            block_bytes = sum(tensor[0].nbytes for tensor in self._tensors())
            pool.max_blocks = min(
                self._prefix_limit.tokens // pool.block_size, self._prefix_limit.size // max(block_bytes, 1)
            )
        return list(logits.split([chunk.logits_to_keep for chunk in chunks]))

    def reuse_prefix(self, cache: KVCache, tokens: Sequence[int]) -> None:
        self._pool.reuse(cache, tokens)

    def fork(self, cache: KVCache) -> KVCache:
        return self._pool.fork(cache)

    def release(self, cache: KVCache, *, reusable: bool = True) -> None:
        self._pool.release(cache, reusable=reusable)
        self._max_blocks_by_sequence.pop(cache, None)
        if self._must_trim:
            self.trim()

    def trim(self) -> None:
        self._must_trim = not self._pool.is_idle
        if self._pool.is_idle:
            self._pool = BlockPool(self._pool.block_size)
            self._free_tensors()

    def _ensure_capacity(self, blocks: torch.Tensor, needed: int) -> torch.Tensor:
        """Return a tensor whose first axis is the block number, or a copy with at least `needed` blocks."""
        if blocks.shape[0] >= needed:
            return blocks
        limit = self._pool.max_blocks
        count = min(2 * needed, limit) if needed <= limit else needed + needed // 8
        grown = blocks.new_empty((count, *blocks.shape[1:]))
        grown[: len(blocks)] = blocks
        return grown
