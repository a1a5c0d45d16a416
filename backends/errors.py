"""The errors that handlers and plugins raise on purpose, and how to recognise a lack of memory."""

import re

OWN_ENVIRONMENT = "the backend setting `environment: bundle` (--environment bundle)"
"""How messages about a missing or different package name the way out."""

_OUT_OF_MEMORY_TYPES = ("MemoryError", "OutOfMemoryError", "ResourceExhaustedError")
_OUT_OF_MEMORY_TEXT = re.compile(
    r"out of memory|OutOfMemory|ALLOC(ATION)?[_ ]?FAILED|(failed to|can't|cannot) allocate|bad_alloc"
    r"|cudaErrorMemoryAllocation|rocblas_status_memory_error|available memory of \d+ is smaller",
    re.IGNORECASE,
)


class InputError(ValueError):
    """The request is at fault. The caller gets 400 with this message.

    `param` names the request parameter at fault, if there is one. Where the caller of a /v1 route sent it
    under another key, that key is reported instead, in the message too.
    """

    param: str | None = None  # For a subclass that does not call this constructor.

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param


class BundleError(Exception):
    """The bundle cannot be imported or loaded. The message says why, and what to do."""


class Unrecognised(BundleError):
    """No runtime recognises the bundle's files."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, or its direct cause, means that host or device memory ran out.

    The message is searched only for the types that ML libraries raise, as others may quote a request.
    """
    for candidate in filter(None, (error, error.__cause__)):
        kind = type(candidate)
        from_library = isinstance(candidate, RuntimeError) or kind.__module__.startswith("onnxruntime")
        if any(base.__name__ in _OUT_OF_MEMORY_TYPES for base in kind.__mro__):
            return True
        if from_library and _OUT_OF_MEMORY_TEXT.search(str(candidate)):
            return True
    return False
