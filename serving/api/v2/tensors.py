"""What the Open Inference Protocol asks of a request's tensors, over HTTP and gRPC alike."""

import math
from collections.abc import Sequence
from typing import Any

from backends.messages import Tensor
from backends.plugins.options import unknown
from backends.tensors import datatypes
from serving.errors import ModelbayError

Part = tuple[Tensor, Any]
"""A tensor and its bytes."""

MAX_TENSORS = 1024
MAX_NAME_LENGTH = 256
MAX_AXES = 32
NO_SHARED_MEMORY = "this server does not support the parameter shared_memory_region; leave it out"
"""The tensor's data would be elsewhere, so ignoring the parameter would mislead."""

_MAX_EMPTY_ELEMENTS = 1 << 20


def check_input(name: str, datatype: str, shape: tuple[int, ...]) -> None:
    if datatype not in datatypes.DATATYPES:
        raise invalid(f'input "{name}": {unknown("datatype", datatype[:50], datatypes.DATATYPES)}')
    # The output of an empty input might not be empty.
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_ELEMENTS:
        raise invalid(f'input "{name}" is empty, and its other axes are too long for that')


def check_names(tensors: Sequence[Tensor]) -> None:
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise invalid("two inputs have one name")


def invalid(message: str) -> ModelbayError:
    return ModelbayError("invalid_input", message)
