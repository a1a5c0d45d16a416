"""A module or TorchScript as a runner. These declare argument types at most, and no dtypes or shapes."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.utils import _pytree as pytree

from backends.errors import BundleError, InputError, is_out_of_memory
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.runtimes.torch import arguments, graphs
from backends.runtimes.torch import results as torch_results
from backends.runtimes.torch.arguments import TENSOR, UNTYPED, Argument
from backends.runtimes.torch.runner import TorchRunner, dtype_name
from backends.tensors import containers
from backends.tensors.conversion import Outputs, Tensors, cast, to_feed

_Interpretation = Literal["other dtype", "python", "tensor"]
"""Another way to pass an argument.

- "other dtype": whole numbers as floats, or the reverse.
- "python": a list of tensors or a plain number, instead of a tensor.
- "tensor": a tensor, instead of a list of numbers.
"""

_TOKEN_INPUTS = re.compile(r"(decoder_)?(input_ids|attention_mask)|token_type_ids|position_ids")
_MAX_ATTEMPTS = 16
_MAX_CACHED_BRANCHES = 256


class ModuleRunner(TorchRunner):
    """Runs an `nn.Module` or a TorchScript model. One worker owns it.

    JSON does not tell an index from a whole float, nor a tensor from a list of tensors. So if the model fails
    on the likeliest interpretation of a request, the others are tried.
    """

    def __init__(self, model: Any, context: Context) -> None:
        model = model.to(context.device).eval()
        self._arguments, self._is_variadic = _arguments(model, context)
        self._float_dtype = next(
            (weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32
        )
        self._guessed_dtype = _guess_dtype(model, self._float_dtype, len(self._arguments))
        # A picture model's first layer may be an embedding too, of positions.
        is_misguessed = context.options["image"] and self._guessed_dtype == "int64"
        if is_misguessed or hasattr(context.module("handler"), "preprocess"):
            self._guessed_dtype = None
        self._input_options = context.options["inputs"]
        non_tensors = [argument.name for argument in self._arguments if argument.form.dtype]
        super().__init__(model, context, [*map(self._spec, self._arguments)], shared=non_tensors)
        self._dtypes = {
            name: option["dtype"] for name, option in self._input_options.items() if option["dtype"]
        }
        if self._guessed_dtype == "int64":
            self._dtypes = {self._arguments[0].name: "int64"} | self._dtypes
        self._set_readers()
        self._probability_outputs: dict[Hashable, Collection[str]] = {}
        self._records_operators = self.task == "classification" and not (
            self._postprocessed or context.options["activation"]
        )
        if not self._arguments and not self._postprocessed:  # One call shows all that it gives.
            self.outputs = [TensorSpec(name, _dtype_of(array)) for name, array in self.run({}).items()]

    def run_all(self, feeds: Sequence[Tensors]) -> list[dict[str, Any]]:
        if not self._records_operators:
            return super().run_all(feeds)
        if len(self._probability_outputs) > _MAX_CACHED_BRANCHES:
            self._probability_outputs.clear()
        results = [*map(Outputs, super().run_all(feeds))]
        for result, feed in zip(results, feeds, strict=True):
            result.probabilities = self._probability_outputs[_branch_key(feed)]
        return [*results]

    def _spec(self, argument: Argument) -> TensorSpec:
        dtype = argument.form.dtype or self._guessed_dtype
        if not dtype and _TOKEN_INPUTS.fullmatch(argument.name):
            dtype = "int64"
        required = not (argument.has_default or argument.takes_none)
        return TensorSpec(argument.name, dtype, argument.form.shape, required)

    def _set_readers(self) -> None:
        """Choose how each input is parsed. A guessed dtype is not applied until the model runs."""
        accepted, readers = [], {}
        for spec, argument in zip(self.inputs, self._arguments, strict=True):
            is_tensor = argument.form.dtype is None and (
                argument.form is TENSOR or spec.name in self._dtypes or spec.name in self._input_options
            )
            if is_tensor:
                accepted.append(dataclasses.replace(spec, dtype=self._dtypes.get(spec.name)))
                continue
            accepted.append(spec)
            readers[spec.name] = _reader(argument)
        self._accepted_inputs = accepted
        self._input_readers = readers

    def _to_feed(self, item: Any) -> Tensors:
        if self._is_variadic and isinstance(item, Mapping) and item and [*item] != ["input"]:
            names = [str(name) for name in item]
            specs = [TensorSpec(name) for name in names]
            return to_feed(item, specs, dict.fromkeys(names, arguments.untyped))
        return super()._to_feed(item)

    def _call(self, feed: Tensors) -> Any:
        first_error: Exception | None = None
        for interpretations in itertools.islice(self._interpretations(feed), _MAX_ATTEMPTS):
            if "python" in interpretations.values() and not isinstance(first_error, TypeError):
                continue
            try:
                return self._forward_recording(
                    {name: self._convert(name, feed[name], interpretations.get(name)) for name in feed}, feed
                )
            except Exception as error:
                if isinstance(error, InputError) or is_out_of_memory(error):
                    raise
                first_error = first_error or error
        assert first_error
        untyped = [value for name, value in feed.items() if self._is_untyped(name)]
        if not self._preprocessed and not all(isinstance(value, np.ndarray) for value in untyped):
            raise InputError(
                f"the model cannot take this input, which is ragged or not all numbers: {first_error}"
            ) from first_error
        self._check_annotations(feed)
        raise first_error

    def _check_annotations(self, feed: Tensors) -> None:
        """Raise InputError for a value that did not fit its annotation, and was tried as a tensor instead."""
        for argument in self._arguments:
            if argument.may_be_tensor and isinstance(feed.get(argument.name), np.ndarray):
                argument.form.read(feed[argument.name], argument.name)

    def _interpretations(self, feed: Tensors) -> Iterator[dict[str, _Interpretation]]:
        """Yield the interpretations to try, by argument: first the default, then the fewest changes."""
        yield {}
        maybe_tensors = {argument.name for argument in self._arguments if argument.may_be_tensor}
        alternatives: list[tuple[str, _Interpretation]] = []
        for name, value in reversed(feed.items()):  # Indices and masks follow the data.
            if name not in self._dtypes and any(map(_is_whole, _arrays(value))):
                alternatives.append((name, "other dtype"))
            if self._is_untyped(name) and isinstance(value, np.ndarray):
                alternatives.append((name, "python"))
            if (
                name in maybe_tensors
                and isinstance(value, list | tuple)
                and _as_array(value, name) is not None
            ):
                alternatives.append((name, "tensor"))
        alternatives.sort(key=lambda alternative: alternative[1] == "python")
        for count in range(1, len(feed) + 1):
            for chosen in itertools.combinations(alternatives, count):
                if len(interpretations := dict(chosen)) == count:
                    yield interpretations

    def _is_untyped(self, name: str) -> bool:
        typed = (argument.name for argument in self._arguments if argument.form is not UNTYPED)
        return name not in self._input_options and name not in typed

    def _convert(self, name: str, value: Any, interpretation: _Interpretation | None) -> Any:
        def convert(array: Any) -> Any:
            if interpretation == "python" and array.ndim == 0:
                return array.item()
            as_floats = array.dtype.kind == "f" or (bool(self._guessed_dtype) and array.dtype.kind != "b")
            if interpretation == "other dtype" and _is_whole(array):
                as_floats = not as_floats
            if name in self._dtypes:
                dtype = getattr(torch, self._dtypes[name])
            elif as_floats:
                dtype = self._float_dtype
                if self._guessed_dtype:
                    array = cast(array, TensorSpec(name, dtype_name(dtype)))
            else:
                dtype = torch.int64 if array.dtype.kind == "f" else None
            tensor = self._tensor(array, dtype)
            return [*tensor] if interpretation == "python" else tensor

        return _map_arrays(_as_array(value, name) if interpretation == "tensor" else value, convert)

    def _forward_recording(self, values: dict[str, Any], feed: Tensors) -> Any:
        """Call the model. A classifier's first call on each branch is recorded, to find its probabilities."""
        if not self._records_operators or (branch := _branch_key(feed)) in self._probability_outputs:
            return self._forward(values)
        try:
            with graphs.Recorder(pytree.tree_leaves(values)):
                result = self._forward(values)
        except NotImplementedError:  # An operator that cannot be recorded.
            result = self._forward(values)
        outputs = torch_results.writable(torch_results.named(result))
        self._probability_outputs[branch] = {
            name for name, value in outputs.items() if graphs.is_recorded_probability(value)
        }
        return result

    def _forward(self, values: dict[str, Any]) -> Any:
        if self._is_variadic:
            return _call_variadic(self.model, values)
        values = {argument.name: None for argument in self._arguments if not argument.has_default} | values
        by_position = [values.pop(argument.name) for argument in self._arguments if argument.by_position]
        return self.model(*by_position, **values)


def _arguments(model: Any, context: Context) -> tuple[list[Argument], bool]:
    """Return the arguments of `forward`, and whether it takes only *args or **kwargs."""
    forward = getattr(model, "forward", None)
    if forward is None or getattr(forward, "__func__", None) is torch.nn.Module.forward:
        raise BundleError(
            "the model has no `forward`; wrap it in a module whose `forward` calls what you want"
        )
    if hasattr(forward, "schema"):
        return arguments.of_script(model), False
    named = arguments.of_module(model, preprocessed=hasattr(context.module("handler"), "preprocess"))
    if named or not inspect.signature(forward).parameters:
        return named, False
    return [Argument("input", UNTYPED, has_default=False)], True


def _call_variadic(model: Any, values: dict[str, Any]) -> Any:
    """Call a variadic `forward`: `input`, `input_1` and so on by position, and the rest by name."""
    kinds = {declared.kind for declared in inspect.signature(model.forward).parameters.values()}
    by_name = dict(values)
    by_position: list[Any] = []
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        while (name := f"input_{len(by_position)}" if by_position else "input") in by_name:
            by_position.append(by_name.pop(name))
    if by_name and inspect.Parameter.VAR_KEYWORD not in kinds:
        raise InputError(f'unknown input "{next(iter(by_name))}"; this model takes input, input_1 and so on')
    return model(*by_position, **by_name)


def _reader(argument: Argument) -> containers.Reader:
    def read(value: Any, name: str) -> Any:
        if argument.form.dtype == containers.JSON:
            value = containers.from_json_text(value, name)
        if value is None and argument.takes_none:
            return None
        try:
            return argument.form.read(value, name)
        except InputError:
            if not argument.may_be_tensor or (tensor := _as_array(value, name)) is None:
                raise
            return tensor

    return read


def _as_array(value: Any, name: str) -> Any:
    """`value` as an array of rank 1 or more. None if it is a scalar, ragged or not numeric."""
    try:
        array = TENSOR.read(value, name)
    except InputError:
        return None
    return array if array.ndim else None


def _map_arrays(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, np.ndarray):
        return convert(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(
            value, **{name: _map_arrays(getattr(value, name), convert) for name in fields}
        )
    if isinstance(value, dict):
        return {key: _map_arrays(part, convert) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_map_arrays(part, convert) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def _arrays(value: Any) -> list[Any]:
    found: list[Any] = []

    def collect(array: Any) -> Any:
        found.append(array)
        return array

    _map_arrays(value, collect)
    return found


def _is_whole(array: Any) -> bool:
    return array.dtype.kind != "f" or bool(np.all(np.floor(array) == array) and np.all(np.isfinite(array)))


def _branch_key(feed: Mapping[str, Any]) -> Hashable:
    """Return what may change the path through `forward`: the arguments given, and the plain values."""
    return tuple(
        (name, value if isinstance(value, int | str) else value is None) for name, value in feed.items()
    )


def _dtype_of(array: Any) -> str:
    return "string" if array.dtype.kind in "SU" else str(array.dtype.name)


def _guess_dtype(model: Any, float_dtype: torch.dtype, input_count: int) -> str | None:
    """Guess the inputs' dtype: floats, unless the model has embeddings. None leaves it to each request."""
    layers = [
        module for module in model.modules() if next(module.parameters(recurse=False), None) is not None
    ]
    is_embedding = [
        getattr(layer, "original_name", type(layer).__name__).startswith("Embedding") for layer in layers
    ]
    if not any(is_embedding):
        return dtype_name(float_dtype)
    return "int64" if is_embedding[0] and input_count == 1 else None
