"""A config's inputs and outputs: checking requests against them, and applying `reshape`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError, InputError
from backends.messages import Item, ProtocolHints
from backends.plugins.base import Bundle
from backends.plugins.bundle_text import read_text
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.tensors.conversion import Tensors, shaped, to_feed
from backends.tensors.datatypes import DATATYPE_OF, DATATYPES, INPUT
from backends.triton_folders import layout
from backends.triton_folders.config import Config, is_decoupled


@dataclass(frozen=True)
class ConfigTensor:
    """One input or output of a config. Shapes include the batch axis, and -1 is an axis of any size."""

    name: str
    datatype: str | None
    """As the Open Inference Protocol names it. None, like `shape`, where the config omits it."""
    shape: tuple[int, ...] | None
    reshape: tuple[int, ...] | None
    """The shape that the model sees, if that is another."""
    is_optional: bool
    is_batched: bool

    @classmethod
    def of(cls, entry: Config, is_batched: bool) -> Self:
        datatype = entry["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES")
        batch = (-1,) if is_batched else ()
        has_dims = bool(entry["dims"])
        return cls(
            name=entry["name"],
            datatype=datatype if datatype in DATATYPES else None,
            shape=(*batch, *entry["dims"]) if has_dims else None,
            reshape=(*batch, *entry["reshape"]["shape"]) if has_dims and "reshape" in entry else None,
            is_optional=entry.get("optional", False),
            is_batched=is_batched,
        )

    @property
    def model_shape(self) -> tuple[int, ...] | None:
        return self.shape if self.reshape is None else self.reshape

    @property
    def spec(self) -> TensorSpec:
        dtype = DATATYPES[self.datatype][0] if self.datatype else None
        if self.shape is None:
            return TensorSpec(self.name, dtype, None, not self.is_optional)
        shape: list[int | str] = ["any" if size == -1 else size for size in self.shape]
        if self.is_batched:
            shape[0] = "batch"
        return TensorSpec(self.name, dtype, tuple(shape), not self.is_optional)

    def to_model(self, array: NDArray[Any]) -> NDArray[Any]:
        return _reshaped(array, self.shape, self.reshape)

    def from_model(self, array: NDArray[Any]) -> NDArray[Any]:
        return _reshaped(array, self.reshape, self.shape)


class Signature:
    """The tensors that a config declares. A runner owns it, and it never changes."""

    def __init__(self, config: Config) -> None:
        self.max_batch_size: int = config["max_batch_size"]
        is_batched = self.max_batch_size > 0
        self.inputs = {entry["name"]: ConfigTensor.of(entry, is_batched) for entry in config["input"]}
        self.outputs = {entry["name"]: ConfigTensor.of(entry, is_batched) for entry in config["output"]}
        self.input_specs = [tensor.spec for tensor in self.inputs.values()]
        self.output_specs = [tensor.spec for tensor in self.outputs.values()]

    def checked_inputs(self, item: Item, decoded: Any) -> Tensors:
        """`check` a request that came as tensors or as JSON. `decoded` is what `decode_item` made of it."""
        if not item.tensors:
            return self.check(self.cast(decoded))
        arrays = decoded if isinstance(decoded, dict) else {INPUT: decoded}
        return self.check(arrays, {tensor.name: tensor.datatype for tensor in item.tensors})

    def check(self, arrays: Tensors, datatypes: Mapping[str, str] | None = None) -> Tensors:
        """Check one request as Triton does, and return its arrays in the shapes that the model sees.

        `datatypes` are those that the request named. By default the arrays say; float32 may be BF16.
        """
        for name in arrays:
            if name not in self.inputs:
                raise InputError(unknown("input", name, self.inputs))
        for spec in self.input_specs:
            if spec.name in arrays:
                self._check_input(spec, arrays[spec.name], (datatypes or {}).get(spec.name))
            elif spec.required:
                required = ", ".join(f'"{spec.name}"' for spec in self.input_specs if spec.required)
                raise InputError(f'input "{spec.name}" is missing; this model needs {required}')
        if self.max_batch_size:
            self._check_rows(arrays)
        return {name: self.inputs[name].to_model(array) for name, array in arrays.items()}

    def cast(self, item: Any) -> Tensors:
        """Convert a JSON item of the native route to arrays of the config's types. Text becomes bytes."""
        arrays = to_feed(item, self.input_specs)
        return {
            name: _as_bytes(array) if array.dtype.kind == "O" else array for name, array in arrays.items()
        }

    def rows(self, arrays: Tensors) -> int:
        """How much of `max_batch_size` a checked request takes."""
        return next((len(array) for array in arrays.values()), 1) if self.max_batch_size else 1

    def restore(self, outputs: Tensors) -> Tensors:
        """Undo `reshape` on a model's outputs. One that does not have the declared shape stays as it is."""
        return {
            name: self.outputs[name].from_model(array) if name in self.outputs else array
            for name, array in outputs.items()
        }

    def _check_input(self, spec: TensorSpec, array: NDArray[Any], datatype: str | None) -> None:
        wanted = self.inputs[spec.name].datatype
        if datatype is None:
            datatype = "BYTES" if array.dtype.kind in "OSU" else DATATYPE_OF.get(array.dtype.name)
            if (datatype, wanted) == ("FP32", "BF16"):
                datatype = wanted
        if wanted and datatype != wanted:
            raise InputError(f'input "{spec.name}" is {datatype}; this model takes {wanted}')
        shaped(array, spec)
        if self.max_batch_size and not array.ndim:
            shaped(array, dataclasses.replace(spec, shape=("batch",)))

    def _check_rows(self, arrays: Tensors) -> None:
        rows = self.rows(arrays)
        for name, array in arrays.items():
            if len(array) != rows:
                raise InputError(
                    f'input "{name}" has {len(array)} rows, but "{next(iter(arrays))}" has {rows}; '
                    "the batch size must be the same in all"
                )
        if rows > self.max_batch_size:
            raise InputError(
                f"the request has {rows} rows, and this model's max_batch_size is {self.max_batch_size}; "
                "send them in several requests"
            )


def protocol_hints(config: Config, bundle: Bundle) -> ProtocolHints:
    """What the server's adapters need of the config. Raises `BundleError` if a label file is missing."""
    labels = {}
    for output in config["output"]:
        if not (name := output["label_filename"]):
            continue
        file = name.removeprefix("./")
        if file not in bundle.files:
            raise BundleError(
                f'{layout.CONFIG} takes the labels of "{output["name"]}" from "{name}", which is missing; '
                "add the file, or remove label_filename"
            )
        lines = read_text(bundle, file, max_mib=32, errors="replace").split("\n")
        labels[output["name"]] = lines if lines[-1] else lines[:-1]
    return ProtocolHints(
        config=msgspec.json.encode(config),
        is_batched=config["max_batch_size"] > 0,
        is_decoupled=is_decoupled(config),
        labels=labels,
    )


def _reshaped(array: NDArray[Any], old: Sequence[int] | None, new: Sequence[int] | None) -> NDArray[Any]:
    """Change an array from one declared shape to another. The axes of any size keep their sizes, in order."""
    if old is None or new is None or array.ndim != len(old):
        return array
    free = iter([size for size, declared in zip(array.shape, old, strict=True) if declared == -1])
    shape = [next(free, 1) if size == -1 else size for size in new]
    return array.reshape(shape) if math.prod(shape) == array.size else array


def _as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    values = [value.encode(errors="replace") if isinstance(value, str) else value for value in array.flat]
    return np.array(values, dtype=object).reshape(array.shape)
