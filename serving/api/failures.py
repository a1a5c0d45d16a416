"""An error's body, in the form of each protocol."""

import re
from typing import Self

import msgspec

from serving.errors import Error, ModelbayError
from serving.pool.request import ModelRefusal

MLFLOW_PATHS = re.compile(r"(/api/v1/backends/[^/]+)?/invocations/?$")
TORCHSERVE_PATHS = re.compile(r"/(ping/?$|predictions(/|$))")

_MLFLOW_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "RESOURCE_DOES_NOT_EXIST",
    429: "REQUEST_LIMIT_EXCEEDED",
    503: "TEMPORARILY_UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
# By our code: TorchServe's status and exception for the like. Any other error keeps its status.
_TORCHSERVE_ERRORS = {
    "invalid_input": (400, "BadRequestException"),
    "unauthorized": (401, "InvalidKeyException"),
    "forbidden": (403, "InvalidKeyException"),
    "backend_not_found": (404, "ModelNotFoundException"),
    "model_not_found": (404, "ModelVersionNotFoundException"),
    "not_found": (404, "ResourceNotFoundException"),
    "method_not_allowed": (405, "MethodNotAllowedException"),
    "deadline_exceeded": (500, "InternalServerException"),
    "model_error": (503, "InternalServerException"),
    "not_ready": (503, "ServiceUnavailableException"),
    "queue_full": (503, "ServiceUnavailableException"),
    "out_of_memory": (507, "InternalServerException"),
}


class Failure(msgspec.Struct):
    error: Error

    @classmethod
    def of(cls, error: ModelbayError) -> Self:
        return cls(error.described())


class PlainFailure(msgspec.Struct):
    error: str

    @classmethod
    def of(cls, error: ModelbayError) -> Self:
        return cls(error.described().message)


class MlflowFailure(msgspec.Struct):
    error_code: str
    message: str

    @classmethod
    def of(cls, error: ModelbayError) -> Self:
        status = error.status or 500
        code = _MLFLOW_CODES.get(status, "BAD_REQUEST" if status < 500 else "INTERNAL_ERROR")
        return cls(code, error.described().message)


class TorchServeFailure(msgspec.Struct):
    code: int
    type: str
    message: str

    @classmethod
    def of(cls, error: ModelbayError) -> Self:
        status = error.status or 500
        if isinstance(error, ModelRefusal):
            return cls(status, "InternalServerException", error.described().message)
        kind = "BadRequestException" if status < 500 else "InternalServerException"
        return cls(*_TORCHSERVE_ERRORS.get(error.code, (status, kind)), error.described().message)


def failure_for(path: str) -> type[Failure | PlainFailure | MlflowFailure | TorchServeFailure]:
    """The Open Inference Protocol, MLflow and TorchServe have their own forms."""
    if TORCHSERVE_PATHS.match(path):
        return TorchServeFailure
    if MLFLOW_PATHS.match(path):
        return MlflowFailure
    return PlainFailure if f"{path}/".startswith("/v2/") else Failure
