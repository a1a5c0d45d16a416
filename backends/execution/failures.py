"""Describe and classify whatever a model's code raises.

The exception's class may be the model's own, so even `str(error)` can raise. Nothing here lets that escape.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress

from backends import errors
from backends.errors import OWN_ENVIRONMENT, BundleError, InputError

_MAX_LENGTH = 4000


def explain(error: BaseException) -> str:
    """An exception in one sentence, without a traceback."""
    try:
        text = "; ".join(map(_message, _leaves(error)))
    except BaseException:
        text = f"{type(error).__name__}, whose message cannot be shown"
    return " ".join(text.split())[:_MAX_LENGTH].encode(errors="replace").decode()


def translated(error: BaseException) -> BaseException:
    """Convert other errors that are the caller's fault to an `InputError`. Return the rest unchanged.

    Those are a group of `InputError`s, as a task group raises them, and Pillow's refusal of a large picture.
    """
    pillow = sys.modules.get("PIL.Image")
    with suppress(BaseException):
        if pillow and isinstance(error, pillow.DecompressionBombError):
            return InputError(f"the picture has more pixels than the server's max_image_pixels: {error}")
        leaves = [*_leaves(error)]
        if all(isinstance(leaf, InputError) for leaf in leaves):
            return leaves[0]
    return error


def is_out_of_memory(error: BaseException) -> bool:
    with suppress(BaseException):
        return any(map(errors.is_out_of_memory, _leaves(error)))
    return False


def log_traceback(request_id: str, error: BaseException) -> None:
    with suppress(BaseException):  # The model's code may even have closed the stream.
        lines = "".join(traceback.format_exception(error)).splitlines()
        print(*(f"[{request_id}] {line}" for line in lines), sep="\n", file=sys.stderr)


def _leaves(error: BaseException) -> Iterator[BaseException]:
    """The error itself, or those in an exception group, however deeply nested."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _message(error: BaseException) -> str:
    if isinstance(error, InputError | BundleError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"the model's code called sys.exit({error.code!r})"
    if isinstance(error, ModuleNotFoundError) and error.name:
        return (
            f'the Python package "{error.name}" is not installed; install it where the workers run, '
            f"or name it in the bundle's requirements.txt and use {OWN_ENVIRONMENT}"
        )
    message = str(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
