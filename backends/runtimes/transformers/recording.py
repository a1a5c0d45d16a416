"""A sound that is decoded as a model works through it, so that only about one window is in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import InputError
from backends.media import decoding, sound


class Recording:
    """One request's sound, and how far it has been transcribed. Only the worker's main thread uses it."""

    def __init__(self, item: Any, rate: int, max_seconds: float) -> None:
        self.rate = rate
        self.position = 0
        """How many samples have been passed."""
        self._blocks: Iterator[NDArray[Any]]
        self._ahead: NDArray[Any]
        if isinstance(item, np.ndarray):  # From a handler's `preprocess`.
            self._blocks = iter(())
            self._ahead = _mono(item)
        else:
            self._blocks = sound.decode_blocks(decoding.file_content(item, "a sound"), rate, max_seconds)
            self._ahead = np.empty(0, np.float32)

    @property
    def nbytes(self) -> int:
        return self._ahead.nbytes

    @property
    def seconds(self) -> float:
        """The position, in seconds."""
        return self.position / self.rate

    def check(self) -> bool:
        """Check the next part of the file. Returns whether all is checked, so that `peek` is quick."""
        if len(self._ahead) or (block := next(self._blocks, None)) is None:
            return True
        self._ahead = block
        return len(block) > 0

    def peek(self, count: int) -> NDArray[Any]:
        """The next `count` samples, or fewer at the end."""
        blocks = [self._ahead]
        available = len(self._ahead)
        while available < count and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            available += len(block)
        if len(blocks) > 1:
            self._ahead = np.concatenate(blocks)
        return self._ahead[:count]

    def has_more_than(self, count: int) -> bool:
        return len(self.peek(count + 1)) > count

    def advance(self, count: int) -> None:
        """Pass samples that `peek` has given."""
        self._ahead = self._ahead[count:]
        self.position += count


def _mono(samples: NDArray[Any]) -> NDArray[Any]:
    if samples.ndim == 2 and len(samples) <= 2:
        samples = samples.mean(axis=0)
    if samples.ndim != 1:
        raise InputError(
            f"the sound has shape {list(samples.shape)}; give [samples], or [channels, samples] for stereo"
        )
    return samples
