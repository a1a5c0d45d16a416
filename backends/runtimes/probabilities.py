"""Whether an output is a probability already, judged by the operators that make it and not by its values.

Each runtime describes its graph as `Node`s. From these follow the bounds of an output: a softmax lies in
[0, 1], and so does the average of two, but not a softmax that is added to a logit.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T", bound=Hashable)

MAX_CONSTANT_SIZE = 1 << 16
"""Larger constants are weights, and not worth reading."""
PERCENT = 100
"""For `highest`, to count percentages and the sum of an ensemble too."""


class Bounds(NamedTuple):
    """The interval that all of a tensor's values lie in."""

    low: float
    high: float
    is_constant: bool = False


class Node(NamedTuple):
    """The operation that produces a value. Case and underscores in the operator's name do not matter."""

    operator: str
    inputs: Sequence[Any] = ()
    bounds: Bounds | None = None
    """The result's bounds, if they are known without looking at the inputs."""


_UNBOUNDED = Bounds(-math.inf, math.inf)
_UNIT = Bounds(0, 1)
UNKNOWN = Node("")
PROBABILITY = Node("", bounds=_UNIT)

_SOFTMAXES = {"softmax", "safesoftmax", "specialsoftmax", "qlinearsoftmax", "biassoftmax"}
_SQUASHING = {*_SOFTMAXES, "sigmoid", "logistic", "specialexpit", "qlinearsigmoid", "hardsigmoid"}
# These give the values of their first input, in another shape or type.
_REARRANGING = {
    *("identity", "alias", "clone", "contiguous", "detach", "dropout", "stopgradient", "ensureshape"),
    *("reshape", "view", "viewas", "unsafeview", "flatten", "squeeze", "unsqueeze", "expanddims"),
    *("expand", "expandas", "broadcastto", "tile", "repeat", "transpose", "permute", "t"),
    *("cast", "castlike", "to", "tocopy", "typeas", "liftfresh", "liftfreshcopy"),
    *("quantize", "dequantize", "quantizelinear", "dequantizelinear", "quantizepertensor"),
}
# These stay within the bounds of their first input.
_SELECTING = {
    *("slice", "stridedslice", "narrow", "select", "splitv", "chunk", "unbind", "unpack", "flip"),
    *("gather", "gatherv2", "gathernd", "gatherelements", "index", "indexselect"),
    *("mean", "reducemean", "max", "amax", "reducemax", "clip", "clamp", "clipbyvalue", "nantonum", "zipmap"),
    *("avgpool", "avgpool2d", "averagepool", "averagepool2d", "globalaveragepool", "adaptiveavgpool2d"),
    *("min", "amin", "reducemin", "maxpool", "maxpool2d", "globalmaxpool"),
}
_JOINING = {"concat", "concatv2", "concatenation", "cat", "pack", "stack", "maximum", "minimum", "either"}
_ADDING = {"add", "addv2", "addn"}
_DIVIDING = {"div", "realdiv", "divnonan", "truedivide"}
_SUMMING = {"sum", "reducesum"}
_LOG_SUMMING = {"logsumexp", "reducelogsumexp"}
_LOGARITHMS = {"logsoftmax", "logsigmoid", "logsigmoidforward"}
_MAX_DEPTH = 150
_ROUNDING = 1e-3


def constant(values: Any) -> Node:
    array = np.asarray(values)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf" or array.size == 0:
        return UNKNOWN
    return Node("", bounds=Bounds(float(array.min()), float(array.max()), is_constant=True))


def is_probability(value: T, producer: Callable[[T], Node], highest: float = 1, strict: bool = False) -> bool:
    """Whether `value` lies between 0 and `highest` for every input.

    `producer` maps a value to the node that produces it. x / sum(x) counts as a probability; with `strict`,
    only if x is also known never to be negative.
    """
    low, high, is_constant = _Analysis(producer, strict).bounds(value, 0)
    return not is_constant and low >= -_ROUNDING and high <= highest + _ROUNDING


def origin(value: T, producer: Callable[[T], Node]) -> T:
    """The value that this one is a reshaped or converted copy of."""
    return _Analysis(producer).origin(value)


class _Analysis(Generic[T]):
    """One walk back from an output. It caches each value's bounds, as several paths may reach a value."""

    def __init__(self, producer: Callable[[T], Node], strict: bool = False) -> None:
        self._producer = producer
        self._strict = strict
        self._cache: dict[T, Bounds] = {}

    def origin(self, value: T) -> T:
        for _ in range(_MAX_DEPTH):
            node = self._node(value)
            if node.operator not in _REARRANGING or not node.inputs:
                break
            value = node.inputs[0]
        return value

    def bounds(self, value: T, depth: int) -> Bounds:
        if depth > _MAX_DEPTH:
            return _UNBOUNDED
        if value not in self._cache:
            self._cache[value] = self._derive(self._node(value), depth + 1)
        return self._cache[value]

    def _node(self, value: T) -> Node:
        node = self._producer(value)
        return node._replace(operator=node.operator.lower().replace("_", ""))

    def _derive(self, node: Node, depth: int) -> Bounds:
        operator, inputs, known = node
        if known:
            return known
        if operator in _SQUASHING:
            return _UNIT
        if not inputs:
            return _UNBOUNDED
        if operator in ("tanh", "erf"):
            return Bounds(-1, 1)
        if operator == "exp":
            return _UNIT if self._is_logarithm(inputs[0]) else Bounds(0, math.inf)
        if operator in _REARRANGING or operator in _SELECTING:
            return self.bounds(inputs[0], depth)
        if operator == "lookup":  # In a table, by a computed index.
            return self.bounds(inputs[0], depth)._replace(is_constant=False)
        if operator in _SUMMING and (stacked := self._stacked(inputs[0])):
            return self._derive(Node("add", stacked), depth)
        if operator in _SUMMING:  # The average of an ensemble, if its members have weights.
            is_weighted = self._node(self.origin(inputs[0])).operator in ("mul", *_DIVIDING)
            members = self.bounds(inputs[0], depth)
            return members if is_weighted and members.low >= 0 else _UNBOUNDED
        if operator == "normalize":  # To a sum of 1.
            return _UNIT if self.bounds(inputs[0], depth).low >= 0 else _UNBOUNDED
        if operator in _DIVIDING and self._is_total(inputs[-1], inputs[0], depth):
            return _UNIT
        if operator == "mul":  # x * (1 / sum(x))
            for part, factor in (inputs, inputs[::-1]):
                inverse = self._node(self.origin(factor))
                if inverse.operator == "reciprocal" and self._is_total(inverse.inputs[0], part, depth):
                    return _UNIT
        if operator in ("matmul", "mm") and self._node(self.origin(inputs[0])).operator in _SOFTMAXES:
            groups = self.bounds(inputs[1], depth)  # The result is a weighted mean of its rows.
            return groups._replace(is_constant=False) if groups.is_constant else _UNBOUNDED
        if operator not in _ARITHMETIC:
            return _UNBOUNDED
        parts = [self.bounds(value, depth) for value in inputs]
        low, high = _ARITHMETIC[operator](parts)
        return Bounds(low, high, all(part.is_constant for part in parts))

    def _stacked(self, value: T) -> Sequence[T]:
        """The values that this one joins along a new axis. Empty if it is made in another way."""
        operator, inputs, _ = self._node(self.origin(value))
        has_new_axis = all(self._node(part).operator in ("unsqueeze", "expanddims") for part in inputs)
        return inputs if operator in ("stack", "pack") or (operator in _JOINING and has_new_axis) else ()

    def _is_logarithm(self, value: T) -> bool:
        """Whether the value is the logarithm of a probability: a log-softmax, or x - logsumexp(x)."""
        node = self._node(self.origin(value))
        if node.operator != "sub":
            return node.operator in _LOGARITHMS
        total = self._node(self.origin(node.inputs[1]))
        # logsumexp is one operator, or is spelt out as log(sum(exp(x))).
        chain = [{"log"}, _SUMMING, {"exp"}] if total.operator == "log" else [_LOG_SUMMING]
        for operators in chain:
            if total.operator not in operators:
                return False
            source = self.origin(total.inputs[0])
            total = self._node(source)
        return source == self.origin(node.inputs[0])

    def _is_total(self, total: T, part: T, depth: int) -> bool:
        """Whether `total` is the sum of `part`, perhaps with a guard against zero."""
        part = self.origin(part)
        pending = [total]
        is_positive = self.bounds(part, depth).low >= 0
        if self._strict and not is_positive:
            return False
        parts = [part]
        if self._node(part).operator in _ADDING:  # The guard may be on both sides.
            parts += map(self.origin, self._node(part).inputs)
        for _ in range(20):
            if not pending:
                break
            node = self._node(self.origin(pending.pop(0)))
            if node.operator in _SUMMING:
                summed = self._node(self.origin(node.inputs[0]))
                is_absolute = is_positive and summed.operator == "abs"
                if self.origin(summed.inputs[0] if is_absolute else node.inputs[0]) in parts:
                    return True
            elif node.operator == "reducel1":
                return is_positive and self.origin(node.inputs[0]) in parts
            elif node.operator in _ADDING and is_positive and part in map(self.origin, node.inputs):
                return True  # e / (1 + e)
            elif node.operator in (*_ADDING, "maximum", "either", "clip", "clamp", "clampmin"):
                pending += node.inputs
        return False


def _product(first: Bounds, second: Bounds) -> tuple[float, float]:
    corners = [a * b if a and b else 0 for a in first[:2] for b in second[:2]]  # 0 * inf would be NaN.
    return min(corners), max(corners)


def _inverse(bounds: Bounds) -> Bounds:
    return Bounds(1 / bounds.high, 1 / bounds.low) if bounds.low > 0 else _UNBOUNDED


def _power(base: Bounds, exponent: Bounds) -> tuple[float, float]:
    if base.low < 0 or exponent.low <= 0:
        return _UNBOUNDED[:2]
    return 0, 1 if base.high <= 1 else math.inf


def _union(parts: list[Bounds]) -> tuple[float, float]:
    return min(part.low for part in parts), max(part.high for part in parts)


def _total(parts: list[Bounds]) -> tuple[float, float]:
    return sum(part.low for part in parts), sum(part.high for part in parts)


_ARITHMETIC: dict[str, Callable[[list[Bounds]], tuple[float, float]]] = {
    **dict.fromkeys(_JOINING, _union),
    **dict.fromkeys(_ADDING, _total),
    **dict.fromkeys(_DIVIDING, lambda parts: _product(parts[0], _inverse(parts[1]))),
    "mul": lambda parts: _product(parts[0], parts[1]),
    "sub": lambda parts: (parts[0].low - parts[1].high, parts[0].high - parts[1].low),
    "neg": lambda parts: (-parts[0].high, -parts[0].low),
    "relu": lambda parts: (max(parts[0].low, 0), max(parts[0].high, 0)),
    "pow": lambda parts: _power(parts[0], parts[1]),
    "sqrt": lambda parts: _power(parts[0], Bounds(0.5, 0.5)),
    "reciprocal": lambda parts: _inverse(parts[0])[:2],
}
