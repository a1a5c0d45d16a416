"""What an ONNX graph says of its inputs and outputs that ONNX Runtime does not pass on.

The `onnx` extra does without the `onnx` package, so this reads the few protobuf fields that it needs. ONNX
Runtime has accepted the file by then.
"""

import math
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backends.runtimes import probabilities
from backends.runtimes.probabilities import PROBABILITY, UNKNOWN, Bounds, Node

Classes = list[int] | list[str]

_NUMBERS = {1: "<f4", 6: "<i4", 7: "<i8", 10: "<f2", 11: "<f8"}  # By TensorProto.DataType.
_FLOAT, _INT64, _STRING, _FLOAT16, _DOUBLE = 1, 7, 8, 10, 11
# The names that the analysis has for operators whose names mean something else in other libraries.
_RENAMED = {"Sum": "add", "Mean": "either", "Max": "maximum", "Min": "minimum"}
_RENAMED |= {"ArrayFeatureExtractor": "lookup", "Split": "slice"}
_SQUASHING_TRANSFORMS = ("SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
_SQUASHING_CODES = (1, 2, 3)  # The same, for the TreeEnsemble operator.
_LINEAR = ("Gemm", "MatMul", "Conv", "QGemm", "QLinearMatMul", "QLinearConv", "MatMulInteger", "MatMulNBits")


class _Message:
    """A protobuf message, read on demand. Field numbers are those of onnx.proto."""

    def __init__(self, content: memoryview) -> None:
        self._content = content

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        position = 0
        while position < len(self._content):
            tag, position = _varint(self._content, position)
            number, wire_type = divmod(tag, 8)
            if wire_type in (1, 5):  # Fixed 64 and 32 bits.
                value = 8 if wire_type == 1 else 4
            else:
                value, position = _varint(self._content, position)
            if wire_type == 0:
                yield number, value
            else:
                yield number, self._content[position : position + value]
                position += value

    def values(self, number: int) -> Iterator[Any]:
        return (value for found, value in self if found == number)

    def texts(self, number: int) -> list[str]:
        return [bytes(value).decode(errors="replace") for value in self.values(number)]

    def text(self, number: int) -> str:
        return bytes(next(self.values(number), b"")).decode(errors="replace")

    def messages(self, number: int) -> list["_Message"]:
        return [*map(_Message, self.values(number))]

    def floats(self, number: int, dtype: str = "<f4") -> Any:
        return np.frombuffer(b"".join(self.values(number)), dtype)

    def integers(self, number: int) -> list[int]:
        """Read a repeated integer field, packed or not."""
        found = []
        for value in self.values(number):
            if isinstance(value, int):
                found.append(value)
                continue
            position = 0
            while position < len(value):
                integer, position = _varint(value, position)
                found.append(integer)
        return [struct.unpack("<q", struct.pack("<Q", integer))[0] for integer in found]


def _varint(content: memoryview, position: int) -> tuple[int, int]:
    """Read a varint, and return it with the position after it."""
    value = shift = 0
    while (byte := content[position]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
        position += 1
    return value | byte << shift, position + 1


def _tensor_values(tensor: _Message) -> Any:
    """Return a tensor's values, flat. Empty if it is large, in another file, or of an unusual type."""
    data_type = next(tensor.values(2), 0)
    if math.prod(tensor.integers(1)) > probabilities.MAX_CONSTANT_SIZE:
        return np.array([])
    if data_type == _STRING:
        return np.array(tensor.texts(6), object)
    if data_type not in _NUMBERS:
        return np.array([])
    if any(tensor.values(9)):  # raw_data
        return tensor.floats(9, _NUMBERS[data_type])
    if data_type in (_FLOAT, _DOUBLE):
        return tensor.floats(4 if data_type == _FLOAT else 10, _NUMBERS[data_type])
    integers = np.array(tensor.integers(7 if data_type == _INT64 else 5), np.int64)
    return integers.astype("<u2").view("<f2") if data_type == _FLOAT16 else integers


class _Operation:
    """One node of the graph. Its attributes are parsed on demand."""

    def __init__(self, node: _Message) -> None:
        self._node = node
        self.operator = node.text(4)
        self.inputs = node.texts(1)
        self.outputs = node.texts(2)
        self.function = (node.text(7), self.operator, node.text(8))

    @cached_property
    def _attributes(self) -> dict[str, _Message]:
        return {attribute.text(1): attribute for attribute in self._node.messages(5)}

    def attribute(self, name: str) -> _Message:
        return self._attributes.get(name) or _Message(memoryview(b""))

    def numbers(self, name: str) -> Any:
        """Return an attribute's values as an array, whether it is one number, a list or a tensor."""
        attribute = self.attribute(name if name in self._attributes else f"{name}_as_tensor")
        kind = next(attribute.values(20), 0)  # AttributeProto.AttributeType
        if kind == 4:  # TENSOR
            return _tensor_values(attribute.messages(5)[0])
        if kind in (1, 6):  # FLOAT, FLOATS
            return attribute.floats(2 if kind == 1 else 7)
        return np.array(attribute.integers(3 if kind == 2 else 8))

    def classes(self) -> Classes:
        integers = self.attribute("classlabels_int64s").integers(8)
        integers = integers or self.attribute("classlabels_ints").integers(8)
        return integers or self.attribute("classlabels_strings").texts(9)

    def gives_probabilities(self) -> bool:
        """Whether this is a classifier or regressor of ai.onnx.ml whose scores are probabilities."""
        transform = self.attribute("post_transform")
        if transform.text(4) in _SQUASHING_TRANSFORMS or next(transform.values(3), 0) in _SQUASHING_CODES:
            return True
        if transform.text(4) == "PROBIT":
            return False
        if self.operator == "TreeEnsembleClassifier":  # A forest's leaves hold shares, and boosting's logits.
            weights = self.numbers("class_weights")
            are_shares = weights.size and weights.min() >= 0 and weights.max() <= 1
            return bool(are_shares and not self.numbers("base_values").any())
        return self.operator == "SVMClassifier" and bool(self.numbers("prob_a").size)


class _Value(NamedTuple):
    scope: "_Scope"
    name: str


class _Scope:
    """The names in a graph, in a branch of an If, or in one call of a function."""

    def __init__(
        self, nodes: list[_Message], constants: list[_Message], outer: "_Scope | None" = None
    ) -> None:
        self.producers = {
            name: operation for operation in map(_Operation, nodes) for name in operation.outputs
        }
        self.constants = {tensor.text(8): tensor for tensor in constants}
        self.outer = outer
        self.arguments: dict[str, _Value] = {}


class Graph:
    """A model's main graph and functions, memory-mapped. `OnnxRunner` reads it while loading."""

    def __init__(self, file: Path) -> None:
        self._model = _Message(np.memmap(file, mode="r").data)
        self._graph = self._model.messages(7)[0]
        self._nodes: dict[_Value, Node] = {}

    @cached_property
    def _main(self) -> _Scope:
        return _Scope(self._graph.messages(1), self._graph.messages(5))

    @cached_property
    def _functions(self) -> dict[tuple[str, str, str], _Message]:
        return {
            (function.text(10), function.text(1), function.text(13)): function
            for function in self._model.messages(25)
        }

    def scalars(self) -> set[str]:
        """The inputs and outputs of rank 0, which ONNX Runtime reports as it does those of unknown rank."""
        return {
            declared.text(1)
            for declared in (*self._graph.messages(11), *self._graph.messages(12))
            for kind in declared.messages(2)
            for tensor in kind.messages(1)
            for shape in tensor.messages(2)
            if not shape.messages(1)
        }

    def is_probability(self, output: str, *, strict: bool) -> bool:
        return probabilities.is_probability(_Value(self._main, output), self._node, strict=strict)

    def ends_in_a_linear_layer(self, output: str) -> bool:
        """Whether the output comes from a linear layer, perhaps followed by a bias and a scale."""
        pending = [_Value(self._main, output)]
        for _ in range(8):
            node = self._node(self._origin(pending.pop(0))) if pending else UNKNOWN
            if node.operator in _LINEAR:
                return not probabilities.is_probability(node.inputs[0], self._node)
            if node.operator in ("Add", "Mul", "Div"):
                pending += node.inputs
        return False

    def has_pairwise_scores(self, output: str) -> bool:
        """Whether it holds an SVM's scores, which are one for each pair of classes."""
        value = self._origin(_Value(self._main, output))
        if self._node(value).operator == "ZipMap":
            value = self._origin(self._node(value).inputs[0])
        operation = value.scope.producers.get(value.name)
        if not operation or operation.operator != "SVMClassifier":
            return False
        return bool(operation.numbers("vectors_per_class").any() and not operation.numbers("prob_a").size)

    def classes(self, output: str) -> Classes:
        """The keys of a ZipMap, or those that a predicted label is chosen from, in the columns' order."""
        value = self._origin(_Value(self._main, output))
        node = self._node(value)
        operation = value.scope.producers.get(value.name)
        if node.operator in ("lookup", "Gather"):
            is_argmax = self._node(self._origin(node.inputs[1])).operator == "ArgMax"
            names: Classes = self._constant(self._origin(node.inputs[0])).tolist() if is_argmax else []
            return names
        return operation.classes() if operation else []

    def _origin(self, value: _Value) -> _Value:
        return probabilities.origin(value, self._node)

    def _constant(self, value: _Value) -> Any:
        if tensor := value.scope.constants.get(value.name):
            return _tensor_values(tensor)
        operation = value.scope.producers.get(value.name)
        if operation and operation.operator == "Constant":
            for name in ("value", "value_float", "value_floats", "value_int", "value_ints"):
                if (numbers := operation.numbers(name)).size:
                    return numbers
        return np.array([])

    def _node(self, value: _Value) -> Node:
        if value not in self._nodes:
            self._nodes[value] = self._read_node(value)
        return self._nodes[value]

    def _read_node(self, value: _Value) -> Node:
        scope, name = value
        operation = scope.producers.get(name)
        if name in scope.constants or (operation and operation.operator == "Constant"):
            return probabilities.constant(self._constant(value))
        if name in scope.arguments:
            return Node("Identity", [scope.arguments[name]])
        if not operation:
            return Node("Identity", [_Value(scope.outer, name)]) if scope.outer else UNKNOWN
        operator = operation.operator
        position = operation.outputs.index(name)
        inputs = [_Value(scope, input_name) for input_name in operation.inputs]
        if function := self._functions.get(operation.function):
            body = _Scope(function.messages(7), [])
            body.arguments = dict(zip(function.texts(4), inputs, strict=False))
            return Node("Identity", [_Value(body, function.texts(5)[position])])
        if operator == "If":
            branches = [operation.attribute(side).messages(6)[0] for side in ("then_branch", "else_branch")]
            results = [
                _Value(
                    _Scope(branch.messages(1), branch.messages(5), scope),
                    branch.messages(12)[position].text(1),
                )
                for branch in branches
            ]
            return Node("either", results)
        if operator == "Where":
            return Node("either", inputs[1:])
        if operator == "OneHot":
            return Node("lookup", inputs[2:])
        if operator == "Clip":
            limits = [self._constant(self._origin(limit)) for limit in inputs[1:]]
            limits = limits or [operation.numbers("min"), operation.numbers("max")]
            if [limit.size for limit in limits] == [1, 1]:
                return Node(operator, inputs, Bounds(limits[0].item(), limits[1].item()))
        if operator == "Normalizer" and operation.attribute("norm").text(4) == "L1":
            return Node("normalize", inputs)
        if operator == "LpNormalization" and operation.numbers("p").tolist() == [1]:
            return Node("normalize", inputs)
        if name == operation.outputs[-1] and operation.gives_probabilities():  # A label comes first.
            return PROBABILITY
        return Node(_RENAMED.get(operator, operator), inputs)
