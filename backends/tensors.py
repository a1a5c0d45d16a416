"""Turn a request's values into the arrays that a model takes, without changing any of them unnoticed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends import media
from backends.errors import InputError
from backends.options import unknown
from backends.runner import TensorSpec

Tensors = dict[str, NDArray[Any]]


def to_numpy(value: Any) -> Any:
    """A torch tensor as an array, without importing torch; anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()


def from_bfloat16(bits: NDArray[Any]) -> NDArray[Any]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """Its bits, rounded to nearest, ties to even."""
    bits = np.array(array, np.float32, order="C").view(np.uint32)
    return np.array((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)


def as_text(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """As in TensorFlow Serving, an output's strings are text unless its name ends in _bytes."""
    if array.dtype.kind not in "SO":
        return array

    def decoded(content: bytes) -> str | bytes:
        with suppress(UnicodeDecodeError):
            return content if name.endswith("_bytes") else content.decode()
        return content

    texts: NDArray[Any] = np.vectorize(decoded, otypes=[object])(array.astype(object))
    return texts


def to_feed(item: Any, specs: Sequence[TensorSpec]) -> Tensors:
    required = [spec for spec in specs if spec.required] or specs[:1]
    if isinstance(item, str | bytes) and [spec.dtype for spec in required] == ["bytes"]:
        rank = 1 if required[0].shape is None else len(required[0].shape)
        item = np.array(item, dtype=object).reshape((1,) * rank)
    if isinstance(item, str | bytes) or item is None:
        raise InputError(f"this model takes tensors as JSON: {_usage(required)}")
    if not isinstance(item, Mapping):
        if len(required) != 1:
            raise InputError(f"this model has several inputs; name them: {_usage(required)}")
        item = {required[0].name: item}
    names = [spec.name for spec in specs]
    for name in item:
        if name not in names:
            raise InputError(f"this model takes {_usage(required)}; {unknown('input', str(name), names)}")
    for spec in required:
        if spec.name not in item:
            raise InputError(f'input "{spec.name}" is missing; this model takes {_usage(required)}')
    return {spec.name: _shaped(cast(item[spec.name], spec), spec) for spec in specs if spec.name in item}


def _usage(specs: Sequence[TensorSpec]) -> str:
    return "{" + ", ".join(f'"{spec.name}": {_show(spec.shape)}' for spec in specs) + "}"


def _show(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def cast(value: Any, spec: TensorSpec) -> NDArray[Any]:
    value = to_numpy(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f'input "{spec.name}" is ragged: its rows differ in length. This model takes {_show(spec.shape)}'
        ) from None
    if spec.dtype == "string":
        return _only(str, "text", as_text("", array) if array.dtype.kind == "O" else value, spec)
    if spec.dtype == "bytes":
        unwrapped = np.vectorize(media.unwrap, otypes=[object])(np.asarray(value, dtype=object))
        return _only(str | bytes, 'text or {"b64": ...}', unwrapped, spec)
    if array.dtype.kind not in "biuf":
        array = _only(int | float, "numbers", value, spec)  # Or else integers too large for NumPy.
    target = np.dtype(spec.dtype.replace("bfloat16", "float32")) if spec.dtype else array.dtype
    if array.dtype == target and target.kind != "O":
        return array
    return _to_whole(array, value, target, spec) if target.kind in "biu" else _to_float(array, target, spec)


def _only(kind: Any, word: str, value: Any, spec: TensorSpec) -> NDArray[Any]:
    array = np.asarray(value, dtype=object)
    for element in array.flat:
        if not isinstance(element, kind):
            shown = json.dumps(element, default=repr)[:60]
            raise InputError(f'input "{spec.name}" takes {word} ({spec.dtype or "any"}), not {shown}')
    return array


def _to_float(array: NDArray[Any], target: np.dtype[Any], spec: TensorSpec) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float64 if target.kind == "O" else target)
    except (FloatingPointError, OverflowError):
        raise InputError(f'input "{spec.name}" has a value too large for {spec.dtype or "float64"}') from None


def _to_whole(array: NDArray[Any], value: Any, target: np.dtype[Any], spec: TensorSpec) -> NDArray[Any]:
    if array.size == 0:
        return array.astype(target)
    if array.dtype.kind in "fO":
        with np.errstate(invalid="ignore"):
            fractions = array[array % 1 != 0]
        if fractions.size:
            raise InputError(f'input "{spec.name}" takes whole numbers ({target}), not {fractions[0]}')
        if np.abs(array).max() >= 2**53:  # Reading the list as floats has rounded these.
            array = np.asarray(value, dtype=object)
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    for extreme in (int(array.min()), int(array.max())):
        if not low <= extreme <= high:
            raise InputError(f'input "{spec.name}" takes {target}, from {low} to {high}, not {extreme}')
    return array.astype(target)


def _shaped(array: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    if spec.shape is None or _fits(array.shape, spec.shape):
        return array
    hint = " Wrap it in a list." if _fits((1, *array.shape), spec.shape) else ""
    raise InputError(
        f'input "{spec.name}" has shape {_show(array.shape)}; this model takes {_show(spec.shape)}.{hint}'
    )


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(want, str) or want == size for size, want in zip(shape, wanted, strict=True)
    )
