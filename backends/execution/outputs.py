"""Write what a model gives as JSON or as tensors: arrays, tables, decimals, times and missing values."""

import dataclasses
import datetime
import math
from collections import deque
from collections.abc import ItemsView, KeysView, Mapping, Sequence, ValuesView
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from backends.errors import BundleError
from backends.execution import pandas_values
from backends.tensors import binary
from backends.tensors.conversion import to_numpy

_COLLECTIONS = (tuple, set, frozenset, range, deque, KeysView, ValuesView, ItemsView)
_COMMON_SCALAR_TYPES = {np.float32, np.float64, np.int32, np.int64, np.bool_}
_PLAIN_TYPES = {str, int, bool, type(None)}


def to_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, _orjson_default, orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        first_error = error
    try:  # orjson calls `default` for neither keys nor huge integers, so retry with those converted.
        return orjson.dumps(_with_plain_keys_and_ints(value), _orjson_default, orjson.OPT_NON_STR_KEYS)
    except (TypeError, RecursionError) as error:
        cause = first_error if isinstance(error, RecursionError) else error
        raise BundleError(f"the model's output cannot be written as JSON: {cause}") from None


def has_non_finite(value: Any) -> bool:
    """Whether a number in it is NaN or infinite. A value that is marked as missing is neither."""
    if type(value) in _PLAIN_TYPES:
        return False
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return int(np.count_nonzero(np.isfinite(value))) < value.size  # Quicker than `all`, for few.
    if isinstance(value, float | Decimal):
        return not _is_finite(value)
    if isinstance(value, Mapping):
        return any(map(has_non_finite, value.values()))
    if isinstance(value, (list, *_COLLECTIONS)):
        return any(map(has_non_finite, value))
    if pandas_values.is_pandas(value):
        return has_non_finite(pandas_values.plain(value))
    if dataclasses.is_dataclass(value):
        return any(has_non_finite(getattr(value, field.name)) for field in dataclasses.fields(value))
    value = to_numpy(value)
    if not isinstance(value, np.ndarray | np.generic):
        return False
    if value.dtype.kind in "OV":
        return has_non_finite(value.tolist())
    return value.dtype.kind == "f" and not np.isfinite(np.ma.filled(value, 0)).all()


def chosen_tensors(answer: Any, wanted: Sequence[str]) -> tuple[dict[str, Any], bool]:
    """Select a /v2 answer's wanted outputs as tensors, and say whether any holds NaN or an infinity.

    There are none if the answer has no arrays. It is then sent as JSON.
    """
    written = []

    def write(value: Any) -> bytes:
        written.append(value)
        return to_json(value)

    arrays = binary.chosen(answer, wanted, write)
    non_finite = any(map(has_non_finite, [*arrays.values(), *written]))
    return {name: _as_tensor(array) for name, array in arrays.items()}, non_finite


def _as_tensor(array: Any) -> Any:
    """Masked floats become NaN. An array with anything else that no tensor can hold becomes JSON text."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    if type(array) is np.ndarray and array.dtype.kind in "biuf":
        return array
    if np.ma.is_masked(array):
        if array.dtype.kind == "f":
            return np.ma.filled(array, np.nan)
    elif array.dtype.kind == "O":
        if all(isinstance(element, str | bytes) for element in array.flat):
            return array
    elif array.dtype.kind not in "Mm":
        return array
    return np.array(to_json(array), object)


def _is_finite(number: float | Decimal) -> bool:
    if isinstance(number, Decimal) and not number.is_finite():  # float() refuses a signalling NaN.
        return False
    return math.isfinite(number)


def _orjson_default(value: Any) -> Any:
    """orjson's `default` hook: convert one level of a value whose type orjson does not know."""
    if type(value) in _COMMON_SCALAR_TYPES:  # Fast path: an output may hold thousands.
        return _from_numpy_scalar(value)
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    if pandas_values.is_pandas(value):
        return pandas_values.plain(value)
    if hasattr(value, "detach"):
        return _from_numpy(to_numpy(value))
    if isinstance(value, bytes | bytearray):
        return {"b64": msgspec.to_builtins(bytes(value))}
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value)) if _is_finite(value) else None
    if isinstance(value, float | Fraction):
        return float(value)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _COLLECTIONS):
        return list(value)
    raise TypeError


def _from_numpy(value: NDArray[Any] | np.generic) -> Any:
    """Convert an array or a NumPy scalar for orjson.

    Only plain numbers go to orjson's own NumPy support, because that writes NaT as a date.
    """
    kind = value.dtype.kind
    if kind == "M":
        return value.astype("datetime64[us]").tolist()
    if kind == "m":  # A count in the array's own unit.
        return np.ma.masked_where(np.isnat(value), value.astype(np.int64)).tolist()
    if kind == "f" and value.dtype.itemsize > 8:
        return _from_numpy(value.astype(np.float64))
    if kind in "biuf" and isinstance(value, np.generic):
        return _from_numpy_scalar(value)
    if kind in "biuf" and type(value) is np.ndarray and value.ndim:
        native = np.ascontiguousarray(value, value.dtype.newbyteorder("="))
        return orjson.Fragment(orjson.dumps(native, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY))
    return value.tolist()


def _from_numpy_scalar(value: np.generic) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(value, np.generic.item, orjson.OPT_SERIALIZE_NUMPY))


def _with_plain_keys_and_ints(value: Any) -> Any:
    """A copy with keys and integers that orjson writes."""
    if isinstance(value, dict):
        return {_as_key(key): _with_plain_keys_and_ints(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_with_plain_keys_and_ints(element) for element in value]
    if type(value) is int:
        return orjson.Fragment(str(value))
    try:
        plain = _orjson_default(value)
    except TypeError:  # Either orjson knows it, or it will name the type.
        return value
    return _with_plain_keys_and_ints(plain) if isinstance(plain, dict | list) else plain


def _as_key(key: Any) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, tuple):  # As the columns of a pandas table with several levels are named.
        return ".".join(_as_key(part) for part in key if part != "")
    text = orjson.dumps(_with_plain_keys_and_ints(key), _orjson_default).decode()
    if text.startswith(("{", "[")):
        raise TypeError(f"a key cannot be {type(key).__name__}")
    return str(orjson.loads(text)) if text.startswith('"') else text
