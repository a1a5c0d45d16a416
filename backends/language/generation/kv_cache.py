"""Keep track of the key-value cache's blocks: which sequences use each, and which prefix it holds.

An engine holds the keys and values themselves, by block number.
"""

import hashlib
import heapq
import math
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class KVCache:
    """One sequence's part of the cache. Whoever runs the sequence owns it, and its `Decoder` fills it."""

    max_length: int = 0
    """How long the sequence may get, if room for that is to be made at its start."""
    tokens: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """For each full block, a hash of all the tokens up to its end."""
    model_cache: Any = None
    """transformers' own state, which takes the place of blocks if sequences run one at a time."""

    @property
    def length(self) -> int:
        return len(self.tokens)


class BlockPool:
    """Hands out blocks, and keeps the full ones for later sequences that start with the same tokens.

    A decoder owns it. It grows as far as the running sequences need, as whoever admits them limits that.
    To keep unused blocks, it grows only up to `max_blocks`, and then takes the least recently used.
    """

    def __init__(self, block_size: int, max_blocks: int = 0) -> None:
        self.block_size = block_size
        self.max_blocks = max_blocks
        self._users: list[int] = []
        """By block: how many sequences use it."""
        self._free: list[int] = []
        """A heap. The lowest go first, as the engine may have run out of memory for the highest."""
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """The blocks that hold a prefix and have no user, oldest first."""

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def is_idle(self) -> bool:
        return len(self._free) + len(self._evictable) == self.size

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def reuse(self, cache: KVCache, tokens: Sequence[int]) -> None:
        """Extend the cache towards `tokens`, which it is a prefix of, by the blocks that hold them."""
        while (end := (len(cache.digests) + 1) * self.block_size) <= len(tokens):
            digest = self._next_digest(cache, tokens)
            if digest not in self._by_digest:
                return
            self._truncate(cache, len(cache.digests))
            self._share(cache, self._by_digest[digest], digest, tokens[end - self.block_size : end])

    def fork(self, cache: KVCache) -> KVCache:
        """Start a sequence that shares this one's full blocks."""
        child = KVCache()
        for block, digest in zip(cache.blocks, cache.digests, strict=False):
            self._share(child, block, digest, cache.tokens[child.length : child.length + self.block_size])
        return child

    def reserve(self, cache: KVCache, new_tokens: int) -> None:
        while len(cache.blocks) < self.blocks_for(cache.length + new_tokens):
            block = self._allocate()
            self._users[block] = 1
            cache.blocks.append(block)

    def unreserve(self, cache: KVCache) -> None:
        """Take back the blocks that hold none of the cache's tokens."""
        self._truncate(cache, self.blocks_for(cache.length))

    def commit(self, cache: KVCache, tokens: Sequence[int]) -> None:
        """Record that these tokens' keys and values are now in the reserved blocks."""
        cache.tokens += tokens
        while (len(cache.digests) + 1) * self.block_size <= cache.length:
            block = cache.blocks[len(cache.digests)]
            digest = self._next_digest(cache, cache.tokens)
            cache.digests.append(digest)
            if digest not in self._by_digest:
                self._by_digest[digest] = block
                self._digests[block] = digest

    def release(self, cache: KVCache, *, reusable: bool = True) -> None:
        if not reusable:
            for block in cache.blocks:
                self._forget(block)
        self._truncate(cache, 0)

    def _share(self, cache: KVCache, block: int, digest: bytes, tokens: Sequence[int]) -> None:
        self._evictable.pop(block, None)
        self._users[block] += 1
        cache.blocks.append(block)
        cache.digests.append(digest)
        cache.tokens += tokens

    def _truncate(self, cache: KVCache, blocks: int) -> None:
        # The last first: a block is of no use once an earlier one has been evicted.
        for block in reversed(cache.blocks[blocks:]):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._digests:
                self._evictable[block] = None
            else:
                heapq.heappush(self._free, block)
        del cache.blocks[blocks:], cache.digests[blocks:], cache.tokens[blocks * self.block_size :]

    def _allocate(self) -> int:
        lowest_empty = self._free[0] if self._free else self.size
        if self._evictable and lowest_empty >= self.max_blocks:
            block, _ = self._evictable.popitem(last=False)
            self._forget(block)
            return block
        if self._free:
            return heapq.heappop(self._free)
        self._users.append(0)
        return self.size - 1

    def _forget(self, block: int) -> None:
        if block in self._digests:
            del self._by_digest[self._digests.pop(block)]

    def _next_digest(self, cache: KVCache, tokens: Sequence[int]) -> bytes:
        start = len(cache.digests) * self.block_size
        previous = cache.digests[-1] if cache.digests else b""
        return hashlib.sha256(
            previous + array("q", tokens[start : start + self.block_size]).tobytes()
        ).digest()
