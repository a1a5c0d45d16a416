"""Load each form of PyTorch model, and run it on named arrays."""

import inspect
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from backends.bundle_code import make_importable
from backends.context import Context
from backends.errors import BundleError
from backends.options import with_input_options
from backends.runner import TensorSpec
from backends.runtimes import torch_graphs
from backends.runtimes.torch_weights import load_weights, read_checkpoint
from backends.tensor_runner import TensorRunner
from backends.tensors import Tensors, to_numpy

Forward = Callable[[dict[str, torch.Tensor]], Any]

_OTHER_DEVICE = re.compile(rb'(device": ?)\{"type": ?"(?!cpu|meta)\w+", ?"index": ?\w+\}')


class TorchRunner(TensorRunner):
    def __init__(
        self,
        model: Any,
        forward: Forward,
        context: Context,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec] = (),
        floats: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(context, with_input_options(inputs, context.options["inputs"]), outputs)
        self.model = model
        self._forward, self._device, self._floats = forward, context.device, floats
        self._dtypes = {spec.name: getattr(torch, spec.dtype) for spec in self.inputs if spec.dtype}

    def run(self, feed: Tensors) -> dict[str, Any]:
        with torch.inference_mode():
            result = self._forward({name: self._tensor(name, array) for name, array in feed.items()})
        return {name: np.asarray(to_numpy(value)) for name, value in _named(result).items()}

    def _tensor(self, name: str, array: Any) -> torch.Tensor:
        # A copy: a model may change its input in place, and the feed may be run again.
        tensor = torch.from_numpy(np.array(array, order="C"))
        dtype = self._dtypes.get(name, self._floats if tensor.is_floating_point() else tensor.dtype)
        return tensor.to(self._device, dtype)


def load(file: Path, context: Context) -> TorchRunner:
    torch.set_num_threads(context.threads)
    contents = _zip_contents(file)
    if contents & {"archive_format", "serialized_exported_program.json"}:
        return _exported(file, context)
    if "constants.pkl" in contents:
        return _scripted(file, context)
    make_importable(context.path)  # A pickle names its classes by module.
    structure = context.module("model")
    checkpoint = read_checkpoint(file, structure, allow_pickle=context.options["allow_pickle"])
    if isinstance(checkpoint, torch.nn.Module):
        return _eager(
            checkpoint.module if isinstance(checkpoint, torch.nn.DataParallel) else checkpoint, context
        )
    build = getattr(structure, "build_structure", None)
    if build is None:
        raise BundleError(
            "the file holds only weights, so model.py must define build_structure(), which returns the module"
        )
    model = build()
    if not isinstance(model, torch.nn.Module):
        raise BundleError(f"build_structure() must return a torch.nn.Module, not {type(model).__name__}")
    load_weights(
        model, checkpoint, key=context.options["weights_key"], partial=context.options["partial_weights"]
    )
    return _eager(model, context)


def _zip_contents(file: Path) -> set[str]:
    if file.suffix == ".safetensors" or not zipfile.is_zipfile(file):
        return set()
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2] or name for name in archive.namelist()}


def _named(result: Any, prefix: str = "") -> dict[str, Any]:
    """`output` for one tensor, `output_0`... for a tuple, and a dict's or a record's own names."""
    if is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        parts = {f"{prefix}.{key}" if prefix else str(key): value for key, value in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{prefix or 'output'}_{index}": value for index, value in enumerate(result)}
    else:
        return {} if result is None else {prefix or "output": result}
    return {name: value for key, part in parts.items() for name, value in _named(part, key).items()}


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _exported(file: Path, context: Context) -> TorchRunner:
    with _for_cpu(file, context.scratch).open("rb") as stream:
        program = torch.export.load(stream)
    if not context.options["allow_training_mode"]:
        torch_graphs.refuse_training_mode(program)
    if context.device != "cpu":
        program = move_to_device_pass(program, context.device)
    samples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    arguments = [
        spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
    ]
    # An argument that was no tensor at export is a constant of the program.
    constants = {each.name: each.value for each in arguments if hasattr(each, "value")}
    inputs = [
        _exported_spec(each.name, samples[each.name]) for each in arguments if each.name not in constants
    ]
    results = [samples.get(str(name)) for name in program.graph_signature.user_outputs]
    named = _named(pytree.tree_unflatten(results, program.call_spec.out_spec))
    module = program.module()
    numbers = {spec.name for spec in inputs if not isinstance(samples[spec.name], torch.Tensor)}

    def forward(feed: dict[str, torch.Tensor]) -> Any:
        values = constants | feed | {name: feed[name].item() for name in numbers}
        args, kwargs = pytree.tree_unflatten(
            [values[each.name] for each in arguments], program.call_spec.in_spec
        )
        return module(*args, **kwargs)

    runner = TorchRunner(module, forward, context, inputs, [_exported_spec(*pair) for pair in named.items()])
    squashed = {id(samples[node.name]) for node in program.graph.nodes if torch_graphs.is_probability(node)}
    runner.probabilities = [name for name, sample in named.items() if id(sample) in squashed]
    return runner


def _exported_spec(name: str, sample: Any) -> TensorSpec:
    if not isinstance(sample, torch.Tensor):
        return TensorSpec(name, "int64", ())
    shape = tuple(
        size if isinstance(size, int) else "any" if axis else "batch"
        for axis, size in enumerate(sample.shape)
    )
    return TensorSpec(name, _dtype_name(sample.dtype), shape)


def _for_cpu(file: Path, scratch: Path) -> Path:
    """`torch.export.load` has no `map_location`, so a program saved on a GPU is rewritten first."""
    with zipfile.ZipFile(file) as source:
        names = source.namelist()
        if not any(_OTHER_DEVICE.search(source.read(name)) for name in names if name.endswith(".json")):
            return file
        with zipfile.ZipFile(scratch / "cpu.pt2", "w") as copy:
            for name in names:
                content = b"" if "/sample_inputs/" in name else source.read(name)
                if name.endswith(".json"):
                    content = _OTHER_DEVICE.sub(rb'\1{"type": "cpu", "index": null}', content)
                copy.writestr(name, content)
    return scratch / "cpu.pt2"


def _scripted(file: Path, context: Context) -> TorchRunner:
    model = torch.jit.load(file, map_location=context.device)
    if not context.options["allow_training_mode"]:
        torch_graphs.refuse_training_mode(model)
    runner = _eager(model, context)
    runner.probabilities = ["output"] if torch_graphs.script_gives_probabilities(model) else []
    return runner


def _eager(model: Any, context: Context) -> TorchRunner:
    """A module or TorchScript, which declare the names of their inputs and no more."""
    model = model.to(context.device).eval()
    floats = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    arguments = _arguments(model)
    preprocessed = hasattr(context.module("handler"), "preprocess")
    dtype = None if preprocessed else _guess_dtype(model, floats, len(arguments))
    inputs = [TensorSpec(name, dtype, None, required) for name, required in arguments.items()]
    by_position = [
        name for name, required in arguments.items() if required and not _keyword_only(model, name)
    ]

    def forward(feed: dict[str, torch.Tensor]) -> Any:
        return model(*(feed[name] for name in by_position), **{k: feed[k] for k in feed.keys() - by_position})

    runner = TorchRunner(model, forward, context, inputs, floats=floats)
    if isinstance(model, torch.nn.Sequential) and isinstance(model[-1], torch.nn.Softmax | torch.nn.Sigmoid):
        runner.probabilities = ["output"]
    return runner


def _arguments(model: Any) -> dict[str, bool]:
    """The names that `forward` takes, and whether each is required."""
    if hasattr(model.forward, "schema"):  # TorchScript.
        return {each.name: not each.has_default_value() for each in model.forward.schema.arguments[1:]}
    parameters = inspect.signature(model.forward).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: each.default is each.empty for each in named} or {"input": True}


def _keyword_only(model: Any, name: str) -> bool:
    return (
        not isinstance(model, torch.jit.ScriptModule)
        and name in inspect.getfullargspec(model.forward).kwonlyargs
    )


def _guess_dtype(model: Any, floats: torch.dtype, input_count: int) -> str | None:
    """Floats, unless the model looks values up by index. None leaves it to the values that arrive."""
    layers = [each for each in model.modules() if next(each.parameters(recurse=False), None) is not None]
    looks_up = [
        getattr(each, "original_name", type(each).__name__).startswith("Embedding") for each in layers
    ]
    if not any(looks_up):
        return _dtype_name(floats)
    return "int64" if looks_up[0] and input_count == 1 else None
