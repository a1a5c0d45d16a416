"""The base class for settings, which turns validation errors into messages that a user can act on."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)


class SettingsError(ValueError):
    """An invalid setting. `key` names the setting at fault, if it is known."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


def unknown_key(key: str, valid: Iterable[str]) -> str:
    """Return the error message for an unknown key, with the closest valid key if there is one."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(key, names, n=1):
        return f'unknown key "{key}"; did you mean "{nearest[0]}"?'
    return f'unknown key "{key}"; the valid keys are: {", ".join(names) or "none"}'


def in_words(rule: str) -> WrapValidator:
    """Put after a string's pattern, so that an error gives this rule and not the regular expression."""

    def validate(given: Any, validate_pattern: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate_pattern(given)
        except ValidationError as error:
            if error.errors()[0]["type"] == "string_pattern_mismatch":
                raise ValueError(rule) from None
            raise

    return WrapValidator(validate)


class Record(BaseModel):
    """A frozen record that refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,  # The server is ready sooner.
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise SettingsError(unknown_key(str(key), cls.model_fields), str(key))
        return given

    @classmethod
    def parse(cls, given: Any) -> Self:
        """Validate `given`, and raise the first error as a `SettingsError`."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error")
            place = ".".join(map(str, first["loc"]))
            message = str(cause or first["msg"])
            key = place or getattr(cause, "key", None)
            raise SettingsError(f"{place}: {message}" if place else message, key) from None
