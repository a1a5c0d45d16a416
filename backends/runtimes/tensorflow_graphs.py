"""What a TensorFlow graph gives away."""

import re
from collections.abc import Iterable
from typing import Any

from backends.runtimes import probabilities

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_NO_RESULTS = ("Const", "Placeholder", "PlaceholderWithDefault")
_WRITES = re.compile(r"Assign(Add|Sub)?(VariableOp)?|(Resource)?Scatter(Nd)?(Update|Add|Sub)")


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

    def maker(place: tuple[str, dict[str, Any]]) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
        name, nodes = place
        if not (node := nodes.get(name.partition(":")[0])):
            return "", []
        if node.op not in _CALLS:
            return node.op, [(each, nodes) for each in node.input if not each.startswith("^")]
        function = functions[node.attr["f"].func.name]  # TensorFlow 2 nests its graphs.
        result = function.signature.output_arg[int(name.rpartition(":")[2]) if ":" in name else 0]
        return "Identity", [(function.ret[result.name], {each.name: each for each in function.node_def})]

    return probabilities.is_probability((tensor, {node.name: node for node in definition.node}), maker)


def _needed(outputs: Iterable[Any]) -> set[Any]:
    seen, left = set(), [each.op for each in outputs]
    while left:
        if (op := left.pop()) not in seen:
            seen.add(op)
            left += [*(each.op for each in op.inputs), *op.control_inputs]
    return seen
