"""Speed up a model's linear layers on the CPU.

On some processors, torch's matrix library multiplies a single row on one thread, and repacks the weights in
every call. A batched matmul with a shard of the weights for each thread, on the left, avoids both.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

_ROW_BOUNDS = (3, 64)
"""Up to the first, between the two, and beyond: each range of row counts has its own trial."""
_TRIAL_ROWS = (1, 16, 128)
_TRIAL_WEIGHTS = 16 << 20  # More than a processor's cache holds, as in a real step.

Forward = Callable[[torch.Tensor], torch.Tensor]


class ShardedMatmul:
    """Takes the place of one layer's `forward`. It shares the layer's weights."""

    def __init__(self, layer: Any, threads: int) -> None:
        weight = layer.weight.detach()
        if isinstance(layer, transformers.Conv1D):
            weight = weight.T
        self._outputs, self.inputs = weight.shape
        self._count = next((n for n in range(threads, 4 * threads) if self._outputs % n == 0), 1)
        self._shards = weight.unflatten(0, (self._count, -1))
        self._bias = layer.bias
        self.plain: Forward = layer.forward
        self.is_faster = [True] * len(_TRIAL_ROWS)
        """For each range of row counts, whether to use the shards."""

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        rows = values.numel() // self.inputs
        if not self.is_faster[bisect_left(_ROW_BOUNDS, rows)]:
            return self.plain(values)
        # The rows as columns, once for each shard. In one operation, as a step makes hundreds of products.
        columns = values.contiguous().as_strided((self._count, self.inputs, rows), (0, 1, self.inputs))
        result = torch.bmm(self._shards, columns)
        if rows != 1:
            result = result.view(self._outputs, rows).T.contiguous()
        result = result.view(*values.shape[:-1], self._outputs)
        return result if self._bias is None else result.add_(self._bias)


def speed_up(model: Any, threads: int) -> None:
    """Use `ShardedMatmul` in float32 layers on the CPU, for the row counts at which it measures faster."""
    matmuls = {
        layer: ShardedMatmul(layer, threads)
        for layer in model.modules()
        if type(layer) in (torch.nn.Linear, transformers.Conv1D)
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
    }
    tried = []
    weights = 0
    for layer, matmul in matmuls.items():
        if weights < _TRIAL_WEIGHTS:
            tried.append(matmul)
            weights += layer.weight.numel()
    is_faster = [_is_faster(tried, rows) for rows in _TRIAL_ROWS]
    for layer, matmul in matmuls.items():
        if any(is_faster):
            matmul.is_faster = is_faster
            layer.forward = matmul


def _is_faster(matmuls: Sequence[ShardedMatmul], rows: int) -> bool:
    inputs = [torch.ones(rows, matmul.inputs) for matmul in matmuls]
    plain = [matmul.plain for matmul in matmuls]
    rounds = [(_seconds(matmuls, inputs), _seconds(plain, inputs)) for _ in range(3)]
    sharded_seconds, plain_seconds = map(min, zip(*rounds, strict=True))
    return bool(sharded_seconds < 0.95 * plain_seconds)


def _seconds(forwards: Sequence[Forward], inputs: Sequence[torch.Tensor]) -> float:
    started = time.perf_counter()
    with torch.inference_mode():
        for forward, values in zip(forwards, inputs, strict=True):
            forward(values)
    return time.perf_counter() - started
