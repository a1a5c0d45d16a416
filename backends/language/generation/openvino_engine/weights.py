"""A model's matrices, in the forms that OpenVINO multiplies by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch


@dataclass(frozen=True)
class Quantised:
    """A matrix as (values - zero_points) * scales. The last two have one number for each group in a row."""

    values: torch.Tensor
    """[rows, groups, group size], as int8. With 4 bits, they are from 0 to 15."""
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None
    bits: Literal[4, 8] = 8


Matrix = torch.Tensor | Quantised


class Weight(Protocol):
    """The matrix of a linear layer or an embedding. It is read on demand, so that no copy stays in memory."""

    @property
    def is_exact(self) -> bool:
        """Whether `compact` gives the very numbers that `dense` does."""

    def dense(self) -> torch.Tensor:
        """In float32, as the model's own library reads it."""

    def compact(self) -> Matrix:
        """In the smallest form that suits the way it is stored."""


@dataclass(frozen=True)
class TorchWeight:
    """A `Weight` of a loaded transformers model."""

    tensor: torch.Tensor
    is_exact = True

    def dense(self) -> torch.Tensor:
        return self.tensor.float()

    def compact(self) -> Matrix:
        return self.tensor


def in_int8(matrix: Matrix, group_size: int = 64) -> Quantised:
    """Round a matrix to 8 bits, with a scale for each group in a row, unless it is quantised already."""
    if isinstance(matrix, Quantised):
        return matrix
    width = matrix.shape[1]
    groups = matrix.float().unflatten(1, (-1, width if width % group_size else group_size))
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-12) / 127
    return Quantised((groups / scales).round_().to(torch.int8), scales)


def stacked(matrices: Sequence[Matrix]) -> Matrix | None:
    """One matrix with the rows of all, or None if they are not stored alike."""
    tensors = [matrix for matrix in matrices if isinstance(matrix, torch.Tensor)]
    if tensors:
        return torch.cat(tensors) if len(tensors) == len(matrices) else None
    parts = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    if len({(part.bits, part.values.shape[1:]) for part in parts}) > 1:
        return None
    zero_points = [part.zero_points for part in parts if part.zero_points is not None]
    return Quantised(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales for part in parts]),
        torch.cat(zero_points) if zero_points else None,
        parts[0].bits,
    )
