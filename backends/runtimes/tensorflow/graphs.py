"""Inspect a TensorFlow graph: its inputs and outputs, its state, and which outputs are probabilities."""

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
    """One call of a function, with the caller's tensors as its arguments."""

    def __init__(self, arguments: "list[_TensorRef]") -> None:
        self.arguments = arguments


class _TensorRef(NamedTuple):
    """A tensor in the graph itself, or in a call of one of its functions."""

    tensor: str
    function: str = ""
    call: _Call = _Call([])


def terminal_tensors(graph: Any, *, for_scores: bool = False) -> list[str]:
    """Return the outputs of the ops that feed no other. With `for_scores`, an argmax's input replaces it."""
    unused = (op for op in graph.get_operations() if not any(tensor.consumers() for tensor in op.outputs))
    ends = [op for op in unused if op.type not in _NO_RESULTS]
    # TensorFlow 2 names a frozen function's results so, and leaves parts of its loops lying about.
    ends = [op for op in ends if re.fullmatch(r"Identity(_\d+)?", op.name)] or ends
    tensors = []
    for op in ends:
        if for_scores and op.type == "ArgMax":
            tensors.append(op.inputs[0])
        else:
            tensors.extend(op.outputs)
    return [*dict.fromkeys(tensor.name for tensor in tensors)]


def placeholders(outputs: Iterable[Any]) -> list[str]:
    """Return the names of the placeholders that these tensors depend on."""
    return sorted(op.outputs[0].name for op in _upstream_ops(outputs) if op.type.startswith("Placeholder"))


def unfed_placeholders(outputs: Iterable[Any], inputs: Iterable[Any]) -> list[str]:
    """Return the placeholders that every run needs, but that are not inputs and have no default.

    Those behind a conditional are left out, as their branch may never be taken.
    """
    fed = {tensor.op for tensor in inputs}
    needed = _upstream_ops(outputs, lambda op: op in fed or op.type in ("Merge", "PlaceholderWithDefault"))
    return sorted(op.name for op in needed - fed if op.type == "Placeholder")


def keeps_state(definition: Any, outputs: Iterable[Any]) -> bool:
    """Whether computing these tensors changes a variable."""
    functions = {function.signature.name: function for function in definition.library.function}
    nodes = [op.node_def for op in _upstream_ops(outputs)]
    while nodes:
        if _WRITES.fullmatch((node := nodes.pop()).op):
            return True
        for called in [
            attribute.func.name for attribute in node.attr.values() if attribute.func.name in functions
        ]:
            if called in functions:
                nodes += functions.pop(called).node_def
    return False


def has_variables(definition: Any) -> bool:
    return any(node.op in ("VarHandleOp", "VariableV2", "Variable") for node in definition.node)


def is_probability(definition: Any, tensor: str) -> bool:
    functions = {function.signature.name: function for function in definition.library.function}
    nodes_of = functools.cache(
        lambda name: {node.name: node for node in (functions[name].node_def if name else definition.node)}
    )

    @functools.cache
    def producer(ref: _TensorRef) -> probabilities.Node:
        name = ref.tensor.partition(":")[0]
        if not (node := nodes_of(ref.function).get(name)):
            return argument(ref)
        if node.op == "Const":
            return _constant(node.attr["value"].tensor)
        inputs = [ref._replace(tensor=source) for source in node.input if not source.startswith("^")]
        if node.op not in _CALLS:
            if node.op == "ConcatV2":
                inputs = inputs[:-1]  # The last is the axis.
            return probabilities.Node(node.op, inputs)
        function = functions[node.attr["f"].func.name]  # TensorFlow 2 nests its graphs.
        position = int(ref.tensor.rpartition(":")[2]) if ":" in ref.tensor else 0
        result = function.ret[function.signature.output_arg[position].name]
        return probabilities.Node("Identity", [_TensorRef(result, function.signature.name, _Call(inputs))])

    def argument(ref: _TensorRef) -> probabilities.Node:
        declared = functions[ref.function].signature.input_arg if ref.function else ()
        given = [
            value
            for parameter, value in zip(declared, ref.call.arguments, strict=False)
            if parameter.name == ref.tensor
        ]
        return probabilities.Node("Identity", given)

    return probabilities.is_probability(_TensorRef(tensor), producer, highest=probabilities.PERCENT)


def _constant(tensor: Any) -> probabilities.Node:
    if math.prod(axis.size for axis in tensor.tensor_shape.dim) > probabilities.MAX_CONSTANT_SIZE:
        return probabilities.UNKNOWN
    return probabilities.constant(tf.make_ndarray(tensor))


def _upstream_ops(outputs: Iterable[Any], is_start: Callable[[Any], bool] = lambda op: False) -> set[Any]:
    seen = set()
    pending = [tensor.op for tensor in outputs]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            if not is_start(op):
                pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return seen
