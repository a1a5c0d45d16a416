"""Requests and responses."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Protocol

from backends.runtimes.triton.api.errors import TritonError, TritonModelException
from backends.runtimes.triton.api.tensor import Tensor
from backends.runtimes.triton.bls import refusal

SEQUENCE_START, SEQUENCE_END = 1, 2
RESPONSE_COMPLETE_FINAL = 1
RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2


class InferenceResponse:
    """Output tensors, or an error. It never changes."""

    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, bool | int | str] | None = None,
    ) -> None:
        self._tensors = [*output_tensors]
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"output_tensors takes Tensor objects, not {type(tensor).__name__}")
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error takes a TritonError, not {type(error).__name__}")
        self._error = error
        self._parameters = _checked_parameters(parameters) if parameters else {}

    def output_tensors(self) -> list[Tensor]:
        return [*self._tensors]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return _as_json(self._parameters)


class Sender(Protocol):
    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None: ...

    def is_cancelled(self) -> bool: ...


class InferenceTrace:
    """Requests are not traced."""

    def get_context(self, mode: str = "") -> None:
        return None


class InferenceRequest:
    """What `execute` gets. The model owns it, and may keep it on any thread.

    A model may also make one, as for a warm-up through its own `execute`, but cannot send it to another.
    """

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str | bytes = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._id = request_id
        self._correlation_id = correlation_id
        self._inputs = [*inputs]
        self._wanted = requested_output_names
        self._model_name = model_name
        self._flags = flags
        self._timeout = timeout
        self._parameters = parameters or {}
        self._sender: Sender | None = None

    def inputs(self) -> list[Tensor]:
        return [*self._inputs]

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return _as_json(self._parameters)

    def requested_output_names(self) -> set[str]:
        return {*self._wanted}

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> Sender:
        if self._sender is None:
            raise TritonModelException("only the requests that execute is given have a response sender")
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags != RELEASE_ALL:
            raise TritonModelException(
                "rescheduling a request is part of sequence_batching, which is not served; loop in execute"
            )

    def exec(self, decoupled: bool = False) -> NoReturn:
        raise TritonModelException(refusal("InferenceRequest.exec", self._model_name))

    def async_exec(self, decoupled: bool = False) -> NoReturn:
        raise TritonModelException(refusal("InferenceRequest.async_exec", self._model_name))


def _checked_parameters(parameters: Mapping[str, Any]) -> dict[str, bool | int | str]:
    for key, value in parameters.items():
        is_valid = isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**63)
        if not (isinstance(key, str) and is_valid):
            raise TritonModelException(
                f"the response parameter {key!r} must have a name, and be a bool, a 64-bit int or a str"
            )
    return {**parameters}


def _as_json(parameters: Mapping[str, Any]) -> str:
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)
