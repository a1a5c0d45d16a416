"""Match a Triton config's tensors to the arguments and results of a TorchScript model, as Triton does."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.runtimes.torch.modules import ModuleRunner
from backends.runtimes.torch.runner import TorchRunner
from backends.tensors.conversion import Tensors
from backends.tensors.runner import TensorRunner
from backends.triton_folders.config import Config
from backends.triton_folders.layout import CONFIG
from backends.triton_folders.runner import Binding
from backends.triton_folders.signature import ConfigTensor, Signature

_INDEXED = re.compile(r"(?:(?!__).)*__([0-9]{1,9})")
_TENSORS = ("Tensor", "Optional[Tensor]")
_TEXTS = "List[str]"
_DICT = "Dict[str, Tensor]"


def bind(runner: TensorRunner, config: Config, context: Context) -> Binding:
    if not (isinstance(runner, ModuleRunner) and hasattr(runner.model.forward, "schema")):
        raise _misfit("the model is not TorchScript; save it with torch.jit.save")
    signature = Signature(config)
    tensors = [*signature.inputs.values(), *signature.outputs.values()]
    if not signature.outputs or not all(tensor.datatype and tensor.shape for tensor in tensors):
        raise _misfit(
            "TorchScript declares no tensors, so list each input and output, with data_type and dims"
        )
    scripted = ScriptRunner(runner.model, signature, context)
    is_equivalent = all(
        scripted.parameter_of(name) in (name, None) and _has_same_dtype(runner, tensor)
        for name, tensor in signature.inputs.items()
    )
    aliases = {name: own for name in signature.inputs if (own := scripted.parameter_of(name) or name) != name}
    return Binding(
        "pytorch", config, scripted, scripted.own_names(), is_equivalent and scripted.gives_tensors, aliases
    )


class ScriptRunner(TorchRunner):
    """Calls `forward` with exactly the config's datatypes, and names its results. One worker owns it."""

    def __init__(self, model: Any, signature: Signature, context: Context) -> None:
        options = {"inputs": {}, "batchable": context.options["batchable"]}
        if not signature.max_batch_size:
            options["batchable"] = False
        super().__init__(
            model,
            dataclasses.replace(context, task=None, labels=[], options=options),
            [*map(_model_spec, signature.inputs.values())],
            [*map(_model_spec, signature.outputs.values())],
        )
        self._signature = signature
        self._dtypes = {spec.name: getattr(torch, str(spec.dtype), None) for spec in self.inputs}
        schema = model.forward.schema
        self._declared = schema.arguments[1:]
        self._takes_dict = [str(argument.type) for argument in self._declared] == [_DICT]
        self._parameters = {} if self._takes_dict else _match_inputs(signature.inputs, self._declared)
        self._returned = schema.returns[0].type
        self._gives_dict = str(self._returned) == _DICT
        self._parts = _parts_of(self._returned)
        self._positions = {} if self._gives_dict else _match_outputs([*signature.outputs], self._parts)
        self.gives_tensors = _TEXTS not in self._parts

    def parameter_of(self, name: str) -> str | None:
        """The parameter of `forward` that an input is passed as. None if it is an entry of a dict."""
        return self._parameters.get(name)

    def own_names(self) -> dict[str, str]:
        """What `results.named` calls each of the config's outputs. It has no one name for a list of texts."""
        if self._gives_dict:
            return {name: name for name in self._signature.outputs}
        names = ["output"]
        if self._returned.kind() == "TupleType":
            names = _field_names(self._returned) or [f"output_{index}" for index in range(len(self._parts))]
        return {name: names[index] for name, index in self._positions.items() if self._parts[index] != _TEXTS}

    def _call(self, feed: Tensors) -> dict[str, Any]:
        values = {
            name: array.ravel().tolist()
            if array.dtype.kind == "O"
            else self._tensor(array, self._dtypes[name])
            for name, array in feed.items()
        }
        if self._takes_dict:
            result = self.model(values)
        else:
            given = {self._parameters[name]: value for name, value in values.items()}
            required = [argument.name for argument in self._declared if not argument.has_default_value()]
            result = self.model(**dict.fromkeys(required) | given)
        if self._gives_dict:
            return {name: result[name] for name in self._signature.outputs if name in result}
        parts = result if isinstance(result, tuple) else (result,)
        return {name: self._as_tensor(name, parts[index]) for name, index in self._positions.items()}

    def _as_tensor(self, name: str, part: Any) -> Any:
        """Give a list of texts its declared shape, where the count leaves no doubt."""
        if not isinstance(part, list):
            return part
        texts = np.array(part, object)
        shape = self._signature.outputs[name].model_shape or ()
        fixed = math.prod(size for size in shape if size != -1)
        fits = texts.size % fixed == 0 if shape.count(-1) == 1 else texts.size == fixed
        return texts.reshape(shape) if fits and shape.count(-1) <= 1 else texts


def _match_inputs(inputs: Mapping[str, ConfigTensor], declared: Sequence[Any]) -> dict[str, str]:
    """Each input's parameter: by name if all have a parameter's, else by `NAME__index`, else in order."""
    arguments = {argument.name: argument for argument in declared}
    if inputs.keys() <= arguments.keys():
        matched = {name: name for name in inputs}
    else:
        positions = _positions([*inputs], len(declared), "input", "takes")
        matched = {name: declared[index].name for name, index in positions.items()}
    for argument in declared:
        is_optional = argument.has_default_value() or argument.type.kind() == "OptionalType"
        if not is_optional and argument.name not in matched.values():
            raise _misfit(f'no input is passed as the argument "{argument.name}" of forward; add one')
    for name, parameter in matched.items():
        kind = str(arguments[parameter].type)
        if kind not in ((_TEXTS,) if inputs[name].datatype == "BYTES" else _TENSORS):
            raise _misfit(
                f'the input "{name}" is passed as "{parameter}", which is {kind}; forward must take a '
                "Tensor, or List[str] for TYPE_STRING"
            )
    return matched


def _match_outputs(names: Sequence[str], parts: Sequence[str]) -> dict[str, int]:
    positions = _positions(names, len(parts), "output", "returns")
    for name, index in positions.items():
        if parts[index] not in (*_TENSORS, _TEXTS):
            raise _misfit(
                f'the output "{name}" would be {parts[index]}; forward must return a Tensor, a List[str], or '
                "a tuple of those"
            )
    return positions


def _positions(names: Sequence[str], count: int, kind: str, verb: str) -> dict[str, int]:
    """The index in each name if all are `NAME__index`, else each name's place in the config."""
    positions = {name: int(match[1]) for name in names if (match := _INDEXED.fullmatch(name))}
    if len(positions) < len(names):
        positions = {name: index for index, name in enumerate(names)}
    for name, index in positions.items():
        if index >= count:
            raise _misfit(
                f'the {kind} "{name}" has the index {index}, but forward {verb} only {count}; correct its '
                "name, or remove it"
            )
    if kind == "input" and len(set(positions.values())) < len(positions):
        raise _misfit("two inputs have the same index; give each its own")
    return positions


def _parts_of(returned: Any) -> list[str]:
    return [*map(str, returned.elements())] if returned.kind() == "TupleType" else [str(returned)]


def _field_names(kind: Any) -> list[str]:
    """A named tuple's fields. torch shows them only in the type's text: `NamedTuple(a : Tensor, ...)`."""
    return re.findall(r"(\w+) : ", kind.str()) if kind.str().startswith("NamedTuple") else []


def _has_same_dtype(runner: ModuleRunner, tensor: ConfigTensor) -> bool:
    """Whether the model's own runner, which guesses datatypes, would pass this input in the config's."""
    dtype = str(tensor.spec.dtype)
    if dtype in ("bytes", "bfloat16"):
        return False
    return bool(runner._convert(tensor.name, np.zeros(1, dtype), None).dtype == getattr(torch, dtype))


def _model_spec(tensor: ConfigTensor) -> TensorSpec:
    spec = dataclasses.replace(tensor, shape=tensor.model_shape).spec
    return dataclasses.replace(spec, dtype="string") if tensor.datatype == "BYTES" else spec


def _misfit(problem: str) -> BundleError:
    return BundleError(f"{CONFIG} does not fit the model: {problem}")
