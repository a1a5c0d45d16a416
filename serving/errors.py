"""The one error that the server reports and the client raises, and the status of each code."""

import msgspec

STATUSES = {
    "invalid_input": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "backend_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "version_conflict": 409,
    "backend_exists": 409,
    "job_conflict": 409,
    "key_exists": 409,
    "in_use": 409,
    "operation_in_progress": 409,
    "too_large": 413,
    "invalid_bundle": 422,
    "digest_mismatch": 422,
    "load_failed": 422,
    "replay_refused": 422,
    "evaluation_refused": 422,
    "queue_full": 429,
    "rate_limited": 429,
    "model_error": 500,
    "worker_crashed": 500,
    "internal_error": 500,
    "not_ready": 503,
    "out_of_memory": 503,
    "deadline_exceeded": 504,
    "disk_full": 507,
}
DENIAL_CODES = ("unauthorized", "forbidden", "rate_limited")
"""Those that a token's check gives."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Error(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ModelbayError(Exception):
    """`status` is the HTTP status, or None where no server answered."""

    def __init__(self, code: str, message: str, param: str | None = None, status: int | None = None) -> None:
        super().__init__(code, message, param, status)
        self.code = code
        self.message = message
        self.param = param
        self.status = status or STATUSES.get(code)

    def described(self) -> Error:
        """As the API shows it."""
        status = self.status or 500
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return Error(_encodable(self.message), kind, self.param and _encodable(self.param), self.code)

    def __str__(self) -> str:
        return self.message


def _encodable(text: str) -> str:
    """Without lone surrogates, which a request's text may have brought."""
    return text.encode(errors="replace").decode()
