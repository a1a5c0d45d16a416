"""Inspect a torch model's operators, from its graph or by recording one call.

They show whether the model was saved in training mode, and whether an output is a probability.
"""

import operator as python
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from backends.errors import BundleError
from backends.runtimes import probabilities
from backends.runtimes.probabilities import UNKNOWN, Bounds, Node
from backends.tensors.conversion import to_numpy

_Call = tuple[str, dict[str, Any]]
"""An operator, and its arguments by name."""

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "true_divide", "pow")
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_READABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
_MAX_CONSTANT_SIZE = 64  # Each is copied from the device.
_MARK = "_modelbay_step"


def refuse_training_mode(calls: Iterable[_Call]) -> None:
    """Raise if dropout or batch norm was saved in training mode.

    Exporting and tracing freeze the mode, so `eval()` can no longer change it.
    """
    for operator, arguments in calls:
        if _is_in_training_mode(arguments):
            raise BundleError(
                f"the model was saved in training mode ({operator}), so its answers would vary; call "
                "model.eval() before exporting or tracing, or set `options.allow_training_mode: true`"
            )


def _is_in_training_mode(arguments: Mapping[str, Any]) -> bool:
    if isinstance(rate := arguments.get("dropout_p"), float):  # Attention has no mode, only this rate.
        return rate > 0
    training = arguments.get("train") is True or arguments.get("training") is True
    matters = arguments.get("p") or arguments.get("dropout") or arguments.get("running_mean") is not None
    return training and bool(matters)


def exported_calls(program: Any) -> Iterator[_Call]:
    """Yield every call, with those in the subgraphs that `no_grad`, `autocast` and `cond` make."""
    modules = (part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if schema := getattr(node.target, "_schema", None):
            names = (argument.name for argument in schema.arguments)
            yield schema.name, dict(zip(names, node.args, strict=False)) | node.kwargs


def script_calls(model: Any) -> Iterator[_Call]:
    graph = model.inlined_graph
    for node in graph.nodes():
        if "bool train" in node.schema() or "float dropout_p" in node.schema():
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            values = (
                value.toIValue() if value.node().kind() == "prim::Constant" else value
                for value in node.inputs()
            )
            yield node.kind(), dict(zip(names, values, strict=False))


def is_exported_probability(program: Any, result: Any) -> bool:
    stored = program.state_dict | program.constants
    weights = {spec.arg.name: stored.get(spec.target) for spec in program.graph_signature.input_specs}

    def producer(value: Any) -> Node:
        if not isinstance(value, torch.fx.Node):
            return _constant(value)
        if value.op == "placeholder":
            return _constant(weights.get(value.name)) if value.graph is program.graph else UNKNOWN
        if value.target is python.getitem:
            return _part(*value.args)
        if schema := getattr(value.target, "_schema", None):
            return _node(schema.name, value.args, value.kwargs)
        return UNKNOWN

    return probabilities.is_probability(result, producer)


def _part(call: Any, index: Any) -> Node:
    """One of several results: of a split, or of the graphs that `no_grad`, `autocast` and `cond` make."""
    owner = call.graph.owning_module
    graphs = [getattr(owner, node.target) for node in call.all_input_nodes if node.op == "get_attr"]
    if not graphs:
        return Node("identity", [call]) if index == 0 or "split" in str(call.target) else UNKNOWN
    return Node("either", [graph.graph.find_nodes(op="output")[0].args[0][index] for graph in graphs])


class _Step:
    """How a tensor was made. It holds none of the call's tensors, so that they are freed as usual."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Recorder(TorchDispatchMode):
    """Marks each tensor that a call makes with its operator. This sees into Python and TorchScript alike."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        _mark(inputs, UNKNOWN)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        steps = pytree.tree_map_only(torch.Tensor, _step_of, args)
        result = func(*args, **(kwargs or {}))
        _mark(pytree.tree_leaves(result), _node(func._schema.name, steps, kwargs or {}))
        return result


def is_recorded_probability(value: Any) -> bool:
    def producer(step: Any) -> Node:
        return step.node if isinstance(step, _Step) else _constant(step)

    return hasattr(value, _MARK) and probabilities.is_probability(getattr(value, _MARK), producer)


def _mark(values: Iterable[Any], node: Node) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            setattr(value, _MARK, _Step(node))


def _step_of(tensor: torch.Tensor) -> _Step:
    """Return how a tensor was made. One without a mark is a weight or a constant of the model."""
    return getattr(tensor, _MARK, None) or _Step(_constant(tensor))


def _constant(value: Any) -> Node:
    if isinstance(value, int | float):
        return probabilities.constant(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return UNKNOWN
    if value.is_nested or value.numel() > _MAX_CONSTANT_SIZE or value.dtype not in _READABLE:
        return UNKNOWN
    return probabilities.constant(to_numpy(value))


def _node(qualified: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
    """Translate a torch operator's call into a node for `probabilities`."""
    name = qualified.partition("::")[2].strip("_")
    values = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, _Step | torch.fx.Node)]
    if name in _FILLED:
        return probabilities.constant(_FILLED[name])
    if name in _ARITHMETIC:
        if kwargs.get("alpha", 1) != 1 or any(alpha != 1 for alpha in args[2:]):
            return UNKNOWN
        return Node("sub", args[1::-1]) if name == "rsub" else Node(name, args[:2])
    if name == "where":
        return Node("either", args[1:])
    if name == "masked_fill":
        return Node("either", [args[0], args[2]])
    if name in ("max", "min") and len(values) > 1:
        return Node("either", values)
    if (
        name in ("clamp", "clip")
        and len(args) == 3
        and all(isinstance(limit, int | float) for limit in args[1:])
    ):
        return Node(name, values, Bounds(args[1], args[2]))
    if name in ("linalg_vector_norm", "norm") and [*args[1:2]] == [1]:
        return Node("reducel1", values)
    return Node("slice" if name.startswith("split") else name, values)
