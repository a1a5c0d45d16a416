"""A GGUF file's matrices, read on demand, with the usual quantised types left as integers."""

from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from backends.language.generation.openvino_engine.weights import Matrix, Quantised, in_int8

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_GROUP_SIZE = 32

_Bytes = NDArray[np.uint8]
_Groups = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]
"""The values in groups of 32, and each group's scale and zero point."""


@dataclass(frozen=True)
class GgufWeight:
    """A `Weight` that lies in a GGUF file. Types that OpenVINO has no kernel for are rounded to 8 bits."""

    tensor: Any
    paired_heads: int | None = None
    """How many attention heads the rows make up, if llama.cpp has reordered those of each head."""

    @property
    def shape(self) -> list[int]:
        return [int(size) for size in reversed(self.tensor.shape)]

    @property
    def is_exact(self) -> bool:
        return self._type in _FLOAT_TYPES or self._type in _UNPACKERS

    def dense(self) -> torch.Tensor:
        return torch.tensor(gguf.dequantize(self._rows(), self.tensor.tensor_type), dtype=torch.float32)

    def compact(self) -> Matrix:
        if self._type in _FLOAT_TYPES:
            return self.dense().to(_FLOAT_TYPES[self._type])
        if self._type not in _UNPACKERS:
            return in_int8(self.dense(), _GROUP_SIZE)
        _, block_bytes = gguf.GGML_QUANT_SIZES[self.tensor.tensor_type]
        values, scales, zero_points = _UNPACKERS[self._type](self._rows().reshape(-1, block_bytes))
        rows = self.shape[0]
        return Quantised(
            torch.tensor(values.astype(np.int8)).view(rows, -1, _GROUP_SIZE),
            torch.tensor(scales).view(rows, -1, 1),
            None if zero_points is None else torch.tensor(zero_points).view(rows, -1, 1),
            bits=8 if self._type == "Q8_0" else 4,
        )

    @property
    def _type(self) -> str:
        return str(self.tensor.tensor_type.name)

    def _rows(self) -> NDArray[Any]:
        """As stored, but in transformers' order.

        transformers rotates a head's first half against its second, and llama.cpp neighbouring rows.
        """
        data = np.asarray(self.tensor.data)
        if self.paired_heads is None:
            return data
        return data.reshape(self.paired_heads, -1, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)


def _q8_0(blocks: _Bytes) -> _Groups:
    return blocks[:, 2:].view(np.int8), _float16_at(blocks, 0), None


def _q4_0(blocks: _Bytes) -> _Groups:
    scales = _float16_at(blocks, 0)
    return _low_then_high(blocks[:, 2:]), scales, np.full_like(scales, 8)


def _q4_1(blocks: _Bytes) -> _Groups:
    return _from_minimums(_low_then_high(blocks[:, 4:]), _float16_at(blocks, 0), _float16_at(blocks, 2))


def _q4_k(blocks: _Bytes) -> _Groups:
    """A block has 8 groups, whose scales and minimums are multiples of its own two numbers."""
    scales, minimums = gguf.quants.Q4_K.get_scale_min(np.ascontiguousarray(blocks[:, 4:16]))
    values = _low_then_high(blocks[:, 16:].reshape(-1, _GROUP_SIZE))
    return _from_minimums(values, _float16_at(blocks, 0) * scales, -_float16_at(blocks, 2) * minimums)


_UNPACKERS = {"Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_1": _q4_1, "Q4_K": _q4_k}


def _from_minimums(values: _Bytes, scales: NDArray[Any], minimums: NDArray[Any]) -> _Groups:
    """Rewrite values * scale + minimum with a zero point."""
    is_constant = scales.reshape(-1, 1) == 0
    scales = np.where(is_constant, np.float32(1), scales.reshape(-1, 1))
    return values.reshape(-1, _GROUP_SIZE) * ~is_constant, scales, -minimums.reshape(-1, 1) / scales


def _low_then_high(packed: _Bytes) -> _Bytes:
    return np.concatenate([packed & 15, packed >> 4], axis=1)


def _float16_at(blocks: _Bytes, offset: int) -> NDArray[np.float32]:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)
