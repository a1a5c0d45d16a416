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
    """The results as tensors by name, for /v2 and for a classifier, if the native form differs."""
    probabilities: Collection[str] = ()
    """The outputs that this call was seen to put through a softmax or a sigmoid."""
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
    """The bfloat16 bit patterns of an array, as uint16. Rounds to nearest, ties to even."""
    bits = np.array(array, np.float32, order="C").view(np.uint32)
    return np.array((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)


def as_text(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Decode an output's UTF-8 strings, unless its name ends in _bytes, as TensorFlow Serving does."""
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
    """Validate a request's item against the model's inputs, and convert it to arrays by name.

    `readers` convert the inputs that are not tensors.
    """
    readers = readers or {}
    main_inputs = [spec for spec in specs if spec.required] or specs[:1]
    item = _by_name(item, specs, main_inputs)
    names = [spec.name for spec in specs]
    for name in item:
        if name not in names:
            raise InputError(
                f"this model takes {_format_inputs(main_inputs)}; {unknown('input', str(name), names)}"
            )
    feed = {}
    for spec in specs:
        if spec.name not in item:
            if spec.required:
                raise InputError(
                    f'input "{spec.name}" is missing; this model takes {_format_inputs(main_inputs)}'
                )
        elif spec.name in readers:
            feed[spec.name] = readers[spec.name](item[spec.name], spec.name)
        elif spec.required or item[spec.name] is not None:
            feed[spec.name] = cast(item[spec.name], spec)
    for spec in specs:
        if spec.name in feed and spec.name not in readers:
            feed[spec.name] = shaped(_with_all_axes(spec, feed, specs), spec)
    return feed


def _by_name(item: Any, specs: Sequence[TensorSpec], main_inputs: Sequence[TensorSpec]) -> Mapping[Any, Any]:
    """The item as a mapping from input names. The value of a model's only input may come without its name."""
    dtypes = [spec.dtype for spec in main_inputs]
    if item is None and not any(spec.required for spec in specs):
        return {}
    if isinstance(item, Mapping):
        is_bare = dtypes == ["json"] and item and not any(spec.name in item for spec in specs)
        return {main_inputs[0].name: item} if is_bare else item
    if (isinstance(item, str) and dtypes == ["string"]) or (
        isinstance(item, str | bytes) and dtypes == ["bytes"]
    ):
        rank = 1 if main_inputs[0].shape is None else len(main_inputs[0].shape)
        item = np.array(item, dtype=object).reshape((1,) * rank)
    if not specs:
        raise InputError("this model has no inputs; send {}")
    if isinstance(item, str | bytes) or item is None:
        raise InputError(f"this model takes tensors as JSON: {_format_inputs(main_inputs)}")
    if len(main_inputs) != 1:
        raise InputError(f"this model has several inputs; name them: {_format_inputs(main_inputs)}")
    return {main_inputs[0].name: item}


def _with_all_axes(spec: TensorSpec, feed: Tensors, specs: Sequence[TensorSpec]) -> NDArray[Any]:
    """Restore the axes that an empty tensor lost as JSON, where nested lists end at the first empty axis.

    The missing sizes follow from the declared shape and the other inputs.
    """
    array, shape = feed[spec.name], spec.shape
    if array.size or shape is None or array.ndim >= len(shape) or array.shape[-1] != 0:
        return array
    is_bare = array.ndim == 1  # [] does not say which axis is empty.
    if is_bare and len(specs) == 1:  # More likely a mistake than a batch of nothing.
        return array
    non_empty = [(other, feed[other.name]) for other in specs if getattr(feed.get(other.name), "size", 0)]
    known = {
        name: size
        for other, values in non_empty
        for name, size in zip(other.shape or (), values.shape, strict=False)
        if name != "any"
    }
    dynamic_axes = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    sizes = [known.get(size, 0) if isinstance(size, str) else size for size in shape]
    if not is_bare:
        sizes[: array.ndim] = array.shape
    elif len(dynamic_axes) > 1 and shape[dynamic_axes[0]] == "any":  # The first dynamic axis is the batch.
        sizes[dynamic_axes[0]] = next((len(values) for _, values in non_empty if values.ndim), 0)
    if all(sizes) and dynamic_axes:
        sizes[dynamic_axes[-1]] = 0
    return array if all(sizes) else array.reshape(sizes)


def _empty_tensor(shape: Any, name: str) -> NDArray[Any]:
    """The empty tensor that a request wrote as `{"shape": [...]}`."""
    is_shape = isinstance(shape, list) and len(shape) <= 32 and all(type(size) is int for size in shape)
    if not is_shape or min(shape, default=1) != 0 or math.prod(filter(None, shape)) > _MAX_EMPTY_SIZE:
        raise InputError(f'input "{name}": {{"shape": [...]}} is for an empty tensor, such as [0, 2]')
    return np.zeros(shape)


def _format_inputs(specs: Sequence[TensorSpec]) -> str:
    return "{" + ", ".join(f'"{spec.name}": {_format_shape(spec.shape)}' for spec in specs) + "}"


def _format_shape(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def cast(value: Any, spec: TensorSpec) -> NDArray[Any]:
    """Convert a value to an array of the spec's dtype. Raises `InputError` if an element does not fit it."""
    value = to_numpy(value)
    if isinstance(value, dict) and [*value] == ["shape"]:
        value = _empty_tensor(value["shape"], spec.name)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f'input "{spec.name}" is ragged: its rows differ in length. '
            f"This model takes {_format_shape(spec.shape)}"
        ) from None
    if spec.dtype == "string":
        return _array_of(str, "text", as_text("", array) if array.dtype.kind == "O" else value, spec)
    if spec.dtype == "bytes":
        unwrapped = np.vectorize(decoding.unwrap, otypes=[object])(np.asarray(value, dtype=object))
        return _array_of(str | bytes, 'text or {"b64": ...}', unwrapped, spec)
    if array.dtype.kind not in "biuf":
        array = _array_of(int | float, "numbers", value, spec)  # Passes integers too large for int64.
    target = np.dtype(spec.dtype.replace("bfloat16", "float32")) if spec.dtype else array.dtype
    if array.dtype == target and target.kind != "O":
        return array
    if target.kind in "biu":
        return _to_integer(array, value, target, spec)
    return _to_float(array, target, spec)


def _array_of(kind: Any, type_name: str, value: Any, spec: TensorSpec) -> NDArray[Any]:
    """The value as an object array, if every element is a `kind`. The error calls that type `type_name`."""
    array = np.asarray(value, dtype=object)
    for element in array.flat:
        if not isinstance(element, kind):
            shown = json.dumps(element, default=repr)[:60]
            raise InputError(f'input "{spec.name}" takes {type_name} ({spec.dtype or "any"}), not {shown}')
    return array


def _to_float(array: NDArray[Any], target: np.dtype[Any], spec: TensorSpec) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float64 if target.kind == "O" else target)
    except (FloatingPointError, OverflowError):
        raise InputError(f'input "{spec.name}" has a value too large for {spec.dtype or "float64"}') from None


def _to_integer(array: NDArray[Any], value: Any, target: np.dtype[Any], spec: TensorSpec) -> NDArray[Any]:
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
    """Return the array if it has the spec's shape. Otherwise raise an `InputError` that says what to send."""
    if spec.shape is None or _fits(array.shape, spec.shape):
        return array
    if spec.shape == () and array.shape == (1,):  # As Triton's clients send a scalar.
        return array.reshape(())
    hint = " Wrap it in a list." if _fits((1, *array.shape), spec.shape) else ""
    if array.shape == (0,):
        hint = f' An empty tensor is {{"{spec.name}": {{"shape": [0, ...]}}}}.'
    raise InputError(
        f'input "{spec.name}" has shape {_format_shape(array.shape)}; '
        f"this model takes {_format_shape(spec.shape)}.{hint}"
    )


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(want, str) or want == size for size, want in zip(shape, wanted, strict=True)
    )
