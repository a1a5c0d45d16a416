"""Check the values that a request gives a language model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from backends.errors import InputError
from backends.language.invalid_values import fault_of

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


def checked(given: Any, kind: type[T]) -> T:
    """Convert a request's value to `kind`, or raise InputError.

    A null field takes its default, as the clients that send nulls expect.
    """
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$.", "`").replace("`$", "`input")) from None


def checked_parameters(given: Mapping[str, Any], kind: type[S]) -> S:
    """Convert a request's parameters to `kind`, or raise an InputError that names the invalid one."""
    try:
        return checked(given, kind)
    except InputError:
        for field in msgspec.structs.fields(kind):
            value = given.get(field.name)
            if value is not None and (fault := fault_of(value, field.type, field.name)):
                raise InputError(f'"{field.name}" is not valid: {fault}', param=field.name) from None
        raise


def as_text(item: Any, usage: str = "a string") -> str:
    if isinstance(item, bytes):
        try:
            return item.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("this model takes text, and the data is not UTF-8") from None
    if not isinstance(item, str):
        hint = '; send several as "inputs"' if isinstance(item, list) else ""
        raise InputError(f"this model takes text: {usage}{hint}")
    return item


def check_ids(ids: Sequence[int], vocab_size: int, param: str | None = None) -> None:
    for token_id in ids:
        if not 0 <= token_id < vocab_size:
            message = f"the token id {token_id} is outside this model's vocabulary of {vocab_size}"
            raise InputError(message, param=param)
