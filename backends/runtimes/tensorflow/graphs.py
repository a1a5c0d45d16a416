"""What a TensorFlow graph gives away."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from backends.runtimes import probabilities

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_NO_RESULTS = ("Const", "Placeholder", "PlaceholderWithDefault")
_WRITES = re.compile(r"Assign(Add|Sub)?(VariableOp)?|(Resource)?Scatter(Nd)?(Update|Add|Sub)")


class _Call:
    """One call of a function, with the caller's places for its arguments."""

    def __init__(self, arguments: "list[_Place]") -> None:
        self.arguments = arguments


class _Place(NamedTuple):
    """A tensor in the graph itself, or in a call of one of its functions."""

    tensor: str
    function: str = ""
    call: _Call = _Call([])


def loose_ends(graph: Any, *, for_scores: bool = False) -> list[str]:
    """The results of the operations that feed no other. For scores, an argmax gives way to its input."""
    unused = (op for op in graph.get_operations() if not any(each.consumers() for each in op.outputs))
    ends = [op for op in unused if op.type not in _NO_RESULTS]
    # TensorFlow 2 names a frozen function's results so, and leaves parts of its loops lying about.
    ends = [op for op in ends if re.fullmatch(r"Identity(_\d+)?", op.name)] or ends
    tensors = (
        each for op in ends for each in ([op.inputs[0]] if for_scores and op.type == "ArgMax" else op.outputs)
    )
    return [*dict.fromkeys(each.name for each in tensors)]


def placeholders(outputs: Iterable[Any]) -> list[str]:
    """Those that these tensors depend on."""
    return sorted(op.outputs[0].name for op in _needed(outputs) if op.type.startswith("Placeholder"))


def unfed_placeholders(outputs: Iterable[Any], inputs: Iterable[Any]) -> list[str]:
    """Those without a default that every run needs beside the inputs. A branch may never be taken."""
    fed = {each.op for each in inputs}
    needed = _needed(outputs, lambda op: op in fed or op.type in ("Merge", "PlaceholderWithDefault"))
    return sorted(op.name for op in needed - fed if op.type == "Placeholder")


def keeps_state(definition: Any, outputs: Iterable[Any]) -> bool:
    """Whether computing these tensors changes a variable."""
    functions = {each.signature.name: each for each in definition.library.function}
    nodes = [op.node_def for op in _needed(outputs)]
    while nodes:
        if _WRITES.fullmatch((node := nodes.pop()).op):
            return True
        for called in [each.func.name for each in node.attr.values() if each.func.name in functions]:
            nodes += functions.pop(called).node_def if called in functions else ()
    return False


def has_variables(definition: Any) -> bool:
    return any(node.op in ("VarHandleOp", "VariableV2", "Variable") for node in definition.node)


def is_probability(definition: Any, tensor: str) -> bool:
    functions = {each.signature.name: each for each in definition.library.function}
    nodes_of = functools.cache(
        lambda name: {node.name: node for node in (functions[name].node_def if name else definition.node)}
    )

    @functools.cache
    def maker(place: _Place) -> probabilities.Node:
        name = place.tensor.partition(":")[0]
        if not (node := nodes_of(place.function).get(name)):
            return argument(place)
        if node.op == "Const":
            return _constant(node.attr["value"].tensor)
        inputs = [place._replace(tensor=each) for each in node.input if not each.startswith("^")]
        if node.op not in _CALLS:
            return probabilities.Node(
                node.op, inputs[:-1] if node.op == "ConcatV2" else inputs
            )  # Less the axis.
        function = functions[node.attr["f"].func.name]  # TensorFlow 2 nests its graphs.
        position = int(place.tensor.rpartition(":")[2]) if ":" in place.tensor else 0
        result = function.ret[function.signature.output_arg[position].name]
        return probabilities.Node("Identity", [_Place(result, function.signature.name, _Call(inputs))])

    def argument(place: _Place) -> probabilities.Node:
        declared = functions[place.function].signature.input_arg if place.function else ()
        given = [
            value
            for each, value in zip(declared, place.call.arguments, strict=False)
            if each.name == place.tensor
        ]
        return probabilities.Node("Identity", given)

    return probabilities.is_probability(_Place(tensor), maker, highest=probabilities.PERCENT)


def _constant(tensor: Any) -> probabilities.Node:
    if math.prod(axis.size for axis in tensor.tensor_shape.dim) > probabilities.MAX_CONSTANT_SIZE:
        return probabilities.UNKNOWN
    return probabilities.constant(tf.make_ndarray(tensor))


def _needed(outputs: Iterable[Any], is_start: Callable[[Any], bool] = lambda op: False) -> set[Any]:
    seen, left = set(), [each.op for each in outputs]
    while left:
        if (op := left.pop()) not in seen:
            seen.add(op)
            if not is_start(op):
                left += [*(each.op for each in op.inputs), *op.control_inputs]
    return seen
