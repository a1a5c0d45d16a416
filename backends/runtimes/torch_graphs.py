"""What the graph of an exported or traced model gives away."""

from collections.abc import Iterator
from typing import Any

import torch

from backends.errors import BundleError

_Call = tuple[str, dict[str, Any]]
"""An operator, and its arguments by name."""

_SQUASHING = {"aten::softmax", "aten::_softmax", "aten::sigmoid"}


def refuse_training_mode(model: Any) -> None:
    """Exporting and tracing freeze the mode, so `eval()` can no longer turn dropout off."""
    calls = _script_calls(model) if isinstance(model, torch.jit.ScriptModule) else _exported_calls(model)
    for operator, arguments in calls:
        training = arguments.get("train") is True or arguments.get("training") is True
        matters = arguments.get("p") or arguments.get("dropout") or arguments.get("running_mean") is not None
        if training and matters:
            raise BundleError(
                f"the model was saved in training mode ({operator}), so its answers would vary; call "
                "model.eval() before exporting or tracing, or set `options.allow_training_mode: true`"
            )


def is_probability(node: Any) -> bool:
    """Whether a node of an exported program is a softmax or a sigmoid."""
    return hasattr(node.target, "_schema") and node.target._schema.name in _SQUASHING


def _exported_calls(program: Any) -> Iterator[_Call]:
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            names = (each.name for each in schema.arguments)
            yield schema.name, dict(zip(names, node.args, strict=False)) | node.kwargs


def _script_calls(model: Any) -> Iterator[_Call]:
    graph = model.inlined_graph
    for node in graph.nodes():
        if "bool train" in node.schema():
            names = (each.name for each in torch._C.parse_schema(node.schema()).arguments)
            values = (
                each.toIValue() if each.node().kind() == "prim::Constant" else each for each in node.inputs()
            )
            yield node.kind(), dict(zip(names, values, strict=False))


def script_gives_probabilities(model: Any) -> bool:
    graph = model.inlined_graph
    return all(each.node().kind() in _SQUASHING for each in graph.outputs())
