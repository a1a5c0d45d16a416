"""An exported program as a runner. It declares its tensors, and has flattened any nested arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from backends.errors import InputError
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.runtimes.torch import archives, graphs
from backends.runtimes.torch import results as torch_results
from backends.runtimes.torch.runner import TorchRunner, dtype_name
from backends.tensors import containers
from backends.tensors.conversion import Tensors

_SCALARS = [
    (bool | torch.SymBool, "bool"),
    (int | torch.SymInt, "int64"),
    (float | torch.SymFloat, "float64"),
    (str, "string"),
]


class _Leaf:
    """One argument after flattening. One that was no tensor at export is usually a constant."""

    def __init__(self, argument: Any, sample: Any) -> None:
        self.name = argument.name
        self.sample = sample
        self.is_constant = hasattr(argument, "value")
        self.value = getattr(argument, "value", None)


class ExportedRunner(TorchRunner):
    """Runs a program from `torch.export`. One worker owns it."""

    def __init__(self, file: Path, context: Context) -> None:
        program = archives.read(file, context)
        if not context.options["allow_training_mode"]:
            graphs.refuse_training_mode(graphs.exported_calls(program))
        if context.device != "cpu":
            program = move_to_device_pass(program, context.device)
        samples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._in_spec = program.call_spec.in_spec
        self._leaves = [
            _Leaf(spec.arg, samples.get(spec.arg.name))
            for spec in program.graph_signature.input_specs
            if spec.kind == InputKind.USER_INPUT
        ]
        by_position, by_name = pytree.tree_unflatten(self._leaves, self._in_spec)
        names = program.module_call_graph[0].signature.forward_arg_names or ()
        self._arguments: dict[str, Any] = dict(zip(names, by_position, strict=False)) | by_name
        results = _results(program)
        inputs = [_spec(leaf.name, leaf.sample) for leaf in self._leaves if not leaf.is_constant]
        outputs = [_output_spec(name, result) for name, result in results.items()]
        super().__init__(program.module(), context, inputs, outputs)
        self._dtypes = {spec.name: getattr(torch, spec.dtype) for spec in self.inputs if spec.dtype}
        if self._scores and graphs.is_exported_probability(program, results[self._scores]):
            self.probabilities = [self._scores]

    def _to_feed(self, item: Any) -> Tensors:
        """Convert a request to a feed. Arguments may come nested as in `forward`, or by flattened name."""
        flat_names = {spec.name for spec in self.inputs}
        non_constant = [name for name, part in self._arguments.items() if not _is_constant(part)]
        if len(non_constant) == 1 and not isinstance(self._arguments[non_constant[0]], _Leaf):
            is_bare_dict = isinstance(item, Mapping) and not item.keys() & {*flat_names, *self._arguments}
            if is_bare_dict or (isinstance(item, list | tuple) and len(flat_names) > 1):
                item = {non_constant[0]: item}
        if not isinstance(item, Mapping):
            return super()._to_feed(item)
        flat: dict[Any, Any] = {}
        for name, value in item.items():
            if name in self._arguments and name not in flat_names:
                _flatten(value, self._arguments[name], name, flat)
            else:
                flat[name] = value
        return super()._to_feed(flat)

    def _call(self, feed: Tensors) -> Any:
        args, kwargs = pytree.tree_unflatten(
            [self._value(leaf, feed) for leaf in self._leaves], self._in_spec
        )
        return self.model(*args, **kwargs)

    def _value(self, leaf: _Leaf, feed: Tensors) -> Any:
        if leaf.is_constant:
            return leaf.value
        if not isinstance(leaf.sample, torch.Tensor):
            return feed[leaf.name].item()
        return self._tensor(feed[leaf.name], self._dtypes[leaf.name])


def _is_constant(argument: Any) -> bool:
    return all(leaf.is_constant for leaf in pytree.tree_leaves(argument))


def _flatten(value: Any, argument: Any, name: str, flat: dict[Any, Any]) -> None:
    """Put each part of a nested value in `flat`, under its flattened name."""
    argument = torch_results.as_plain(argument)
    if isinstance(argument, _Leaf) and not argument.is_constant:
        flat[argument.name] = value
    elif isinstance(argument, _Leaf):
        written = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        written = written.decode(errors="replace") if isinstance(written, bytes) else written
        if isinstance(written, np.ndarray) or written != argument.value:
            raise InputError(f'input "{name}" was fixed at {argument.value!r} by the export; leave it out')
    elif isinstance(argument, Mapping) and isinstance(value := torch_results.as_plain(value), Mapping):
        fields = {str(key): part for key, part in argument.items()}
        for key, part in value.items():
            if str(key) not in fields:
                raise InputError(f'input "{name}": {unknown("field", str(key), fields)}')
            _flatten(part, fields[str(key)], f"{name}.{key}", flat)
    elif isinstance(argument, dict) and not isinstance(value, list | tuple):
        raise InputError(f'input "{name}" takes an object, with {", ".join(map(str, argument))}')
    else:
        wanted = [*(argument.values() if isinstance(argument, Mapping) else argument)]
        parts = containers.parts_of(value, name)
        if len(parts) != len(wanted):
            raise InputError(f'input "{name}" takes a list of {len(wanted)} values, not {len(parts)}')
        for index, part in enumerate(parts):
            _flatten(part, wanted[index], f"{name}[{index}]", flat)


def _results(program: Any) -> dict[str, Any]:
    """Each output's node, or its value if it is a constant."""
    [end] = program.graph.find_nodes(op="output")
    pairs = zip(end.args[0], program.graph_signature.output_specs, strict=True)
    user_outputs = [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
    return torch_results.named(pytree.tree_unflatten(user_outputs, program.call_spec.out_spec))


def _output_spec(name: str, result: Any) -> TensorSpec:
    sample = result.meta.get("val") if isinstance(result, torch.fx.Node) else result
    spec = _spec(name, sample)
    if torch_results.is_complex(sample):
        return TensorSpec(name, dtype_name(sample.dtype.to_real()), (*(spec.shape or ()), 2))
    return TensorSpec(name, "float32", spec.shape) if "float8" in str(spec.dtype) else spec


def _spec(name: str, sample: Any) -> TensorSpec:
    if not isinstance(sample, torch.Tensor):
        return TensorSpec(
            name, next((dtype for kind, dtype in _SCALARS if isinstance(sample, kind)), "int64"), ()
        )
    shape: list[int | str] = []
    for axis, size in enumerate(sample.shape):
        if isinstance(size, int):
            shape.append(size)
        else:
            shape.append("batch" if axis == 0 else "any")
    return TensorSpec(name, dtype_name(sample.dtype), tuple(shape))
