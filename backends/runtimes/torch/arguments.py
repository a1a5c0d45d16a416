"""What the `forward` of a module or of TorchScript takes, and how each argument is read from a request."""

import dataclasses
import enum
import functools
import inspect
import operator
import types
import typing
from collections import abc
from typing import Any, NamedTuple

import numpy as np
import torch

from backends.errors import BundleError, InputError
from backends.plugins.runner import TensorSpec
from backends.tensors import containers
from backends.tensors.containers import JSON, Reader
from backends.tensors.conversion import cast

_SCALARS: dict[Any, str] = {bool: "bool", int: "int64", float: "float64", str: "string"}
_SCRIPT_TYPES = {"TensorType": torch.Tensor, "BoolType": bool, "IntType": int, "FloatType": float}
_SCRIPT_TYPES |= {"StringType": str, "NoneType": types.NoneType, "SymIntType": int}
_SCRIPT_CONTAINERS = {"ListType": list, "TupleType": tuple, "DictType": dict}
_MAX_DEPTH = 16


class Form(NamedTuple):
    """How values of one type are read and described. A tensor's dtype is None here."""

    read: Reader
    dtype: str | None = None
    shape: tuple[int | str, ...] | None = None


class Argument(NamedTuple):
    """One parameter of `forward`."""

    name: str
    form: Form
    has_default: bool
    takes_none: bool = False
    by_position: bool = False
    may_be_tensor: bool = False
    """Its annotation says numbers or a list. Python does not check that, and the code may mean a tensor."""


class _Unsupported(Exception):
    """Holds the name of a type that no request can give a value of."""


def untyped(value: Any, name: str) -> Any:
    """Read a value that has no declared type.

    A rectangular list of numbers becomes a tensor. Anything else keeps its structure, with such tensors in
    it.
    """
    if isinstance(value, abc.Mapping) and [*value] != ["shape"]:
        return {key: untyped(part, f"{name}.{key}") for key, part in value.items()}
    if not isinstance(value, dict | list | tuple | int | float | np.ndarray | np.generic | torch.Tensor):
        return value  # Text, None, or an object from `preprocess`.
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        return cast(value, TensorSpec(name, "string")).tolist()
    try:
        return cast(value, TensorSpec(name))
    except InputError:
        if not isinstance(value, list | tuple):
            raise
    return [untyped(part, f"{name}[{index}]") for index, part in enumerate(value)]


def _as_written(value: Any, name: str) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


TENSOR, UNTYPED = Form(containers.tensor(TensorSpec(""))), Form(untyped)


def of_script(model: Any) -> list[Argument]:
    arguments = []
    for declared in model.forward.schema.arguments[1:]:
        has_default = declared.has_default_value()
        try:
            kind = _from_script(declared.type)
            form = _form(kind)
        except _Unsupported as error:
            if has_default:
                continue
            raise _unsupported_argument(declared.name, error) from None
        by_position = not (has_default or declared.kwarg_only)
        arguments.append(Argument(declared.name, form, has_default, _takes_none(kind), by_position))
    return arguments


def of_module(model: Any, *, preprocessed: bool) -> list[Argument]:
    """Return the arguments of a module's `forward`, without *args and **kwargs.

    With `preprocessed`, no type is refused, as `preprocess` may return any object.
    """
    arguments = []
    for name, declared in inspect.signature(model.forward).parameters.items():
        if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
            continue
        has_default = declared.default is not declared.empty
        kind = _resolved(declared.annotation, model.forward)
        try:
            form = _form_of_default(declared.default) if kind in (declared.empty, Any) else _form(kind)
        except _Unsupported as error:
            if not (has_default or preprocessed or _takes_none(kind)):
                raise _unsupported_argument(name, error) from None
            form = UNTYPED
        takes_none = declared.default is None or _takes_none(kind)
        by_position = not has_default and declared.kind != declared.KEYWORD_ONLY
        arguments.append(
            Argument(name, form, has_default, takes_none, by_position, _is_numeric_annotation(kind))
        )
    return arguments


def _is_numeric_annotation(kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    if origin in (list, tuple, abc.Sequence, typing.Union, types.UnionType):
        return all(
            part in (..., types.NoneType) or _is_numeric_annotation(part) for part in typing.get_args(kind)
        )
    return origin in (int, float)


def _unsupported_argument(name: str, error: _Unsupported) -> BundleError:
    return BundleError(
        f'the argument "{name}" of forward has the type {error}, which a request cannot hold; give it a '
        "default, or wrap the model in one that takes tensors, numbers, text, lists or dicts"
    )


def _resolved(annotation: Any, function: Any) -> Any:
    """Evaluate an annotation, which may be a string. Any if it names a type that is missing at run time."""
    holder = types.SimpleNamespace(__annotations__={"argument": annotation})
    try:
        return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["argument"]
    except Exception:
        return Any


def _from_script(kind: Any) -> Any:
    """Convert a TorchScript type to Python's."""
    name = kind.kind()
    if name in _SCRIPT_TYPES:
        return _SCRIPT_TYPES[name]
    if name in ("AnyType", "NumberType"):
        return object if name == "AnyType" else int | float
    if name not in (*_SCRIPT_CONTAINERS, "OptionalType", "UnionType"):
        raise _Unsupported(str(kind))
    parts = tuple(map(_from_script, kind.containedTypes()))
    if name in _SCRIPT_CONTAINERS:
        return types.GenericAlias(_SCRIPT_CONTAINERS[name], parts)
    return functools.reduce(operator.or_, (*parts, None) if name == "OptionalType" else parts)


def _takes_none(kind: Any) -> bool:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return is_union and types.NoneType in typing.get_args(kind)


def _form_of_default(default: Any) -> Form:
    """Infer an unannotated argument's form from its default. A number's place may take a tensor too."""
    if isinstance(default, bool | str):
        return _form(type(default))
    if isinstance(default, int | float):

        def read(value: Any, name: str) -> Any:
            array = cast(value, TensorSpec(name))
            return array if array.ndim else array.item()

        return Form(read, _SCALARS.get(type(default), "float64"), ())
    if isinstance(default, list | tuple) and default and all(type(part) in _SCALARS for part in default):
        return Form(containers.list_of(_as_written, type(default)), _SCALARS[type(default[0])], ("any",))
    return UNTYPED


def _form(kind: Any, depth: int = 0) -> Form:
    if depth > _MAX_DEPTH:
        return UNTYPED
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _union([part for part in parts if part is not types.NoneType], _takes_none(kind), depth)
    if origin is typing.Literal:
        return _choice({value: value for value in parts})
    if not isinstance(origin, type) or origin in (Any, object):
        return UNTYPED
    if origin in _SCALARS:
        return Form(containers.scalar(_SCALARS[origin]), _SCALARS[origin], ())
    if issubclass(origin, enum.Enum):
        return _choice({member.value: member for member in origin})
    if dataclasses.is_dataclass(origin) or hasattr(origin, "_fields") or typing.is_typeddict(origin):
        return _record(origin, depth)
    if origin is tuple and parts and parts[-1] is not ...:
        return Form(containers.tuple_of([_form(part, depth + 1).read for part in parts]), JSON)
    if origin in (list, tuple, abc.Sequence, abc.Iterable, abc.Collection):
        element = _form(parts[0], depth + 1) if parts else UNTYPED
        read = containers.list_of(element.read, tuple if origin is tuple else list)
        return Form(read, element.dtype, ("any",)) if element.shape == () else Form(read, JSON)
    if issubclass(origin, abc.Mapping):
        key, value = parts if len(parts) == 2 else (Any, Any)
        read_key = containers.number_key(_SCALARS[key]) if key in (int, float) else _as_written
        return Form(containers.map_of(read_key, _form(value, depth + 1).read), JSON)
    if origin is torch.BoolTensor:  # As a mask, ones and zeros of another type would mean something else.
        return Form(containers.tensor(TensorSpec("", "bool")))
    # torch.LongTensor and the like, and libraries that annotate shapes, have metaclasses of their own.
    is_plain_class = type(origin) is type or origin.__name__ == "Callable"
    if issubclass(origin, torch.Tensor | np.ndarray) or not is_plain_class:
        return TENSOR
    raise _Unsupported(origin.__name__)


def _union(kinds: list[Any], takes_none: bool, depth: int) -> Form:
    forms, unsupported = [], []
    for kind in sorted(kinds, key=lambda kind: kind is bool):  # A bool would take the number 1.
        try:
            forms.append(_form(kind, depth + 1))
        except _Unsupported as error:
            unsupported.append(error)
    if not forms:
        raise unsupported[0]
    if len(forms) == 1 and (depth == 0 or not takes_none):  # An argument's own None is read before this.
        return forms[0]
    # A tensor would take a number, and a list would take a tensor's rows.
    forms.sort(key=lambda form: (form.shape != (), form is not TENSOR))
    read = containers.any_of([_scalar_only(form.read) if form.shape == () else form.read for form in forms])
    if bool in kinds:
        read = containers.any_of([_true_or_false, read])
    dtypes = {form.dtype for form in forms}
    if takes_none and depth:
        return Form(containers.optional(read), JSON)
    if dtypes <= {"int64", "float64"} and all(form.shape == () for form in forms):
        return Form(read, "float64", ())
    return Form(read, None if None in dtypes else JSON)


def _scalar_only(read: Reader) -> Reader:
    """Make a reader refuse lists. In a union with a tensor or a list, [1] must not be read as a scalar."""

    def read_scalar(value: Any, name: str) -> Any:
        if isinstance(value, list) or (getattr(value, "ndim", 0) > 0):
            raise InputError(f'input "{name}" takes one value')
        return read(value, name)

    return read_scalar


def _true_or_false(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f'input "{name}" takes true or false')
    return value


def _choice(choices: dict[Any, Any]) -> Form:
    def read(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        written = value.decode(errors="replace") if isinstance(value, bytes) else value
        for key, choice in choices.items():
            if written is choice or (isinstance(written, str | int | float) and written == key):
                return choice
        raise InputError(f'input "{name}" takes one of: {", ".join(map(str, choices))}')

    return Form(read, _SCALARS.get(type(next(iter(choices), "")), "string"), ())


def _record(kind: Any, depth: int) -> Form:
    """Return the form of a dataclass, a named tuple or a typed dict."""
    try:
        hints = typing.get_type_hints(kind)
    except Exception:
        hints = dict.fromkeys(getattr(kind, "__annotations__", ()), Any)
    if typing.is_typeddict(kind):
        names = [*hints]
        required = [*kind.__required_keys__]
    else:
        parameters = inspect.signature(kind).parameters
        names = [*parameters]
        required = [name for name, declared in parameters.items() if declared.default is declared.empty]
    fields = {name: _form(hints.get(name, Any), depth + 1).read for name in names}
    read = containers.record(fields, required, kind)

    def read_record(value: Any, name: str) -> Any:
        if dataclasses.is_dataclass(value):  # From `preprocess`.
            value = {field: getattr(value, field) for field in names}
        return read(value, name)

    return Form(read_record, JSON)
