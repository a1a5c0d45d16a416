"""Turn a request's values into the arrays that a model takes, without changing any of them unnoticed."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import InputError
from backends.media import decoding
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec

Tensors = dict[str, NDArray[Any]]

_MAX_EMPTY_SIZE = 1 << 20


class Outputs(dict[str, Any]):
    """A model's results for one request, as the native route gives them."""

    tensors: Mapping[str, Any] | None = None
    """The same for /v2 and for a classifier, where those need another form."""
    probabilities: Collection[str] = ()
    """Those that this call was seen to put through a softmax or a sigmoid."""
    rows: int | None = None
    """How many rows the request had, if it had an axis for them."""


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

    def decoded(content: Any) -> Any:
        if isinstance(content, bytes) and not name.endswith("_bytes"):
            with suppress(UnicodeDecodeError):
                return content.decode()
        return content

    texts: NDArray[Any] = np.vectorize(decoded, otypes=[object])(array.astype(object))
    return texts


def to_feed(
    item: Any, specs: Sequence[TensorSpec], readers: Mapping[str, Callable[[Any, str], Any]] | None = None
) -> Tensors:
    """`readers` are for the inputs that are no tensors."""
    readers = readers or {}
    usual = [spec for spec in specs if spec.required] or specs[:1]
    item = _by_name(item, specs, usual)
    names = [spec.name for spec in specs]
    for name in item:
        if name not in names:
            raise InputError(f"this model takes {_usage(usual)}; {unknown('input', str(name), names)}")
    feed = {}
    for spec in specs:
        if spec.name not in item and spec.required:
            raise InputError(f'input "{spec.name}" is missing; this model takes {_usage(usual)}')
        if spec.name in item and spec.name in readers:
            feed[spec.name] = readers[spec.name](item[spec.name], spec.name)
        elif spec.name in item and (spec.required or item[spec.name] is not None):
            feed[spec.name] = cast(item[spec.name], spec)
    for spec in specs:
        if spec.name in feed and spec.name not in readers:
            feed[spec.name] = shaped(_with_all_axes(spec, feed, specs), spec)
    return feed


def _by_name(item: Any, specs: Sequence[TensorSpec], usual: Sequence[TensorSpec]) -> Mapping[Any, Any]:
    """The value of a model's one input may come without its name."""
    dtypes = [spec.dtype for spec in usual]
    if item is None and not any(spec.required for spec in specs):
        return {}
    if isinstance(item, Mapping):
        is_bare = dtypes == ["json"] and item and not any(spec.name in item for spec in specs)
        return {usual[0].name: item} if is_bare else item
    if (isinstance(item, str) and dtypes == ["string"]) or (
        isinstance(item, str | bytes) and dtypes == ["bytes"]
    ):
        rank = 1 if usual[0].shape is None else len(usual[0].shape)
        item = np.array(item, dtype=object).reshape((1,) * rank)
    if not specs:
        raise InputError("this model has no inputs; send {}")
    if isinstance(item, str | bytes) or item is None:
        raise InputError(f"this model takes tensors as JSON: {_usage(usual)}")
    if len(usual) != 1:
        raise InputError(f"this model has several inputs; name them: {_usage(usual)}")
    return {usual[0].name: item}


def _with_all_axes(spec: TensorSpec, feed: Tensors, specs: Sequence[TensorSpec]) -> NDArray[Any]:
    """Nested lists end at an empty axis. The sizes after it follow from the model and the other inputs."""
    array, shape = feed[spec.name], spec.shape
    if array.size or shape is None or array.ndim >= len(shape) or array.shape[-1] != 0:
        return array
    is_bare = array.ndim == 1  # [] does not say which axis is empty.
    if is_bare and len(specs) == 1:  # More likely a mistake than a batch of nothing.
        return array
    full = [(each, feed[each.name]) for each in specs if getattr(feed.get(each.name), "size", 0)]
    known = {
        name: size
        for other, values in full
        for name, size in zip(other.shape or (), values.shape, strict=False)
        if name != "any"
    }
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    sizes = [known.get(size, 0) if isinstance(size, str) else size for size in shape]
    if not is_bare:
        sizes[: array.ndim] = array.shape
    elif len(free) > 1 and shape[free[0]] == "any":  # The batch, by its place.
        sizes[free[0]] = next((len(values) for _, values in full if values.ndim), 0)
    if all(sizes) and free:
        sizes[free[-1]] = 0
    return array if all(sizes) else array.reshape(sizes)


def _empty(shape: Any, name: str) -> NDArray[Any]:
    is_shape = isinstance(shape, list) and len(shape) <= 32 and all(type(size) is int for size in shape)
    if not is_shape or min(shape, default=1) != 0 or math.prod(filter(None, shape)) > _MAX_EMPTY_SIZE:
        raise InputError(f'input "{name}": {{"shape": [...]}} is for an empty tensor, such as [0, 2]')
    return np.zeros(shape)


def _usage(specs: Sequence[TensorSpec]) -> str:
    return "{" + ", ".join(f'"{spec.name}": {_show(spec.shape)}' for spec in specs) + "}"


def _show(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def cast(value: Any, spec: TensorSpec) -> NDArray[Any]:
    value = to_numpy(value)
    if isinstance(value, dict) and [*value] == ["shape"]:
        value = _empty(value["shape"], spec.name)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f'input "{spec.name}" is ragged: its rows differ in length. This model takes {_show(spec.shape)}'
        ) from None
    if spec.dtype == "string":
        return _only(str, "text", as_text("", array) if array.dtype.kind == "O" else value, spec)
    if spec.dtype == "bytes":
        unwrapped = np.vectorize(decoding.unwrap, otypes=[object])(np.asarray(value, dtype=object))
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


def shaped(array: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    if spec.shape is None or _fits(array.shape, spec.shape):
        return array
    if spec.shape == () and array.shape == (1,):  # As Triton's clients send a scalar.
        return array.reshape(())
    hint = " Wrap it in a list." if _fits((1, *array.shape), spec.shape) else ""
    if array.shape == (0,):
        hint = f' An empty tensor is {{"{spec.name}": {{"shape": [0, ...]}}}}.'
    raise InputError(
        f'input "{spec.name}" has shape {_show(array.shape)}; this model takes {_show(spec.shape)}.{hint}'
    )


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(want, str) or want == size for size, want in zip(shape, wanted, strict=True)
    )
