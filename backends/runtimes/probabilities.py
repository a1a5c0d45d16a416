"""Whether a TensorFlow or TFLite output has been through a softmax or a sigmoid already."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Maker = Callable[[T], tuple[str, Sequence[T]]]
"""The operator that makes a tensor, and its inputs."""

_SQUASHING = {"SOFTMAX", "SIGMOID", "LOGISTIC"}
_OF_FIRST = {
    "IDENTITY",
    "RESHAPE",
    "SQUEEZE",
    "CAST",
    "QUANTIZE",
    "DEQUANTIZE",
    "MEAN",
    "AVGPOOL",
    "AVERAGE_POOL_2D",
}
# Several heads side by side, or the average of an ensemble.
_OF_ALL = {"CONCATV2", "CONCATENATION", "PACK", "ADD", "ADDV2", "ADDN", "ADD_N", "MUL", "REALDIV", "DIV"}
_DEEPEST = 40


def is_probability(tensor: T, maker: Maker[T]) -> bool:
    def kind(tensor: T, depth: int) -> str:
        operator, inputs = maker(tensor)
        if (operator := operator.upper()) in _SQUASHING or operator == "CONST":
            return "constant" if operator == "CONST" else "probability"
        if depth > _DEEPEST or operator not in _OF_FIRST | _OF_ALL:
            return "other"
        found = "constant"
        for each in inputs[:1] if operator in _OF_FIRST else inputs:
            if (part := kind(each, depth + 1)) == "other":
                return part
            found = part if part == "probability" else found
        return found

    return kind(tensor, 0) == "probability"
