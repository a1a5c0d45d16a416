"""Triton's classification extension: an output's highest scores as `score:index:label`."""

import heapq
import math
from collections.abc import Mapping, Sequence

from backends.messages import ProtocolHints, Tensor
from backends.tensors import datatypes
from serving.api.v2.tensors import Part, invalid

_MAX_SCORES = 1 << 22
_MAX_CLASSES = 1 << 18


def top_classes(
    parts: Sequence[Part], counts: Mapping[str, int], hints: ProtocolHints, labels: Sequence[str]
) -> list[Part]:
    """Replace the outputs named in `counts`. `labels` are the bundle's own, for want of a Triton config's."""
    return [
        _classified(tensor, content, counts[tensor.name], hints, labels)
        if tensor.name in counts
        else (tensor, content)
        for tensor, content in parts
    ]


def _classified(
    tensor: Tensor, content: bytes, count: int, hints: ProtocolHints, labels: Sequence[str]
) -> Part:
    if tensor.datatype in ("BYTES", "BOOL"):
        raise invalid(f'output "{tensor.name}" is {tensor.datatype}, and classification needs scores')
    row_shape = tensor.shape[:-1]
    if hints.config:  # Triton takes all that follows the batch axis as one row.
        row_shape = tensor.shape[:1] if hints.is_batched else ()
    rows, width = math.prod(row_shape), math.prod(tensor.shape[len(row_shape) :])
    count = min(count, width)
    if rows * width > _MAX_SCORES or rows * count > _MAX_CLASSES:
        raise invalid(f'output "{tensor.name}" is too large for classification; ask for the tensor itself')

    names = hints.labels.get(tensor.name) or (labels if len(labels) == width else ())
    scores = datatypes.read(tensor, content)
    texts = []
    for start in range(0, len(scores), width or 1):
        row = scores[start : start + width]
        for index in heapq.nlargest(count, range(width), key=row.__getitem__):
            score = f"{row[index]:f}" if isinstance(row[index], float) else str(row[index])
            label = f":{names[index]}" if index < len(names) and names[index] else ""
            texts.append(f"{score}:{index}{label}".encode())
    packed = datatypes.packed(texts)
    return Tensor(tensor.name, "BYTES", (*row_shape, count), len(packed)), packed
