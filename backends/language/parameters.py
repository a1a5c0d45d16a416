"""Check the values that a request gives a language model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from backends.errors import InputError

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


def checked(given: Any, kind: type[T]) -> T:
    """Null stands for the default, as it does in the clients that send these."""
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$.", "`").replace("`$", "`input")) from None


def checked_parameters(given: Mapping[str, Any], kind: type[S]) -> S:
    """The same for a request's parameters. The error says which one is at fault."""
    try:
        return checked(given, kind)
    except InputError:
        for field in msgspec.structs.fields(kind):
            try:
                if given.get(field.name) is not None:
                    msgspec.convert(given[field.name], field.type)
            except msgspec.ValidationError as error:
                raise InputError(f'"{field.name}" is not valid: {error}', param=field.name) from None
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


def check_ids(ids: Sequence[int], vocabulary: int, param: str | None = None) -> None:
    for each in ids:
        if not 0 <= each < vocabulary:
            message = f"the token id {each} is outside this model's vocabulary of {vocabulary}"
            raise InputError(message, param=param)
