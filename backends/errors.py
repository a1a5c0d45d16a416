"""The errors that handlers and plugins raise on purpose, and how to recognise a lack of memory."""

import re

_ERRORS = ("MemoryError", "OutOfMemoryError", "ResourceExhaustedError")
_WORDS = re.compile(
    r"out of memory|OutOfMemory|ALLOC(ATION)?[_ ]?FAILED|(failed to|can't|cannot) allocate|bad_alloc"
    r"|cudaErrorMemoryAllocation|rocblas_status_memory_error|available memory of \d+ is smaller",
    re.IGNORECASE,
)


class InputError(ValueError):
    """The request is at fault. The caller gets 400 with this message.

    `param` names the request parameter at fault, if one is. The /v1 routes report it under the key that their
    caller sent, which also takes the name's place in the message.
    """

    param: str | None = None  # For a subclass that does not call this constructor.

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param


class BundleError(Exception):
    """The bundle cannot be imported or loaded. The message says why, and what to do."""


class Unrecognised(BundleError):
    """No runtime claims the files."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only the libraries' errors count by their words, as others may quote a request."""
    for each in filter(None, (error, error.__cause__)):
        is_native = isinstance(each, RuntimeError) or type(each).__module__.startswith("onnxruntime")
        if any(kind.__name__ in _ERRORS for kind in type(each).__mro__) or (
            is_native and _WORDS.search(str(each))
        ):
            return True
    return False
