"""The client's HTTP layer: it connects, encodes requests, and turns every failure into a `ModelbayError`."""

import base64
import json
import os
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from serving.client.atomic_file import replacing
from serving.client.urls import without_password
from serving.errors import ModelbayError

_DEFAULT_URL = "http://127.0.0.1:8080"

Json = dict[str, Any]
Progress = Callable[[int, int | None], None]
"""Called with the bytes transferred so far, and the total if it is known."""


class Connection:
    """A pool of HTTP connections to one server. A `Client` owns it; any thread may use it.

    What is not given comes from the environment variables whose names start with `prefix`.
    """

    def __init__(
        self,
        url: str | None,
        token: str | None,
        timeout: float | None,
        ca_file: str | os.PathLike[str] | None,
        prefix: str = "MODELBAY",
    ) -> None:
        url = url or os.environ.get("MODELBAY_URL") or _DEFAULT_URL
        token = (token or os.environ.get(f"{prefix}_TOKEN") or "").strip()
        self._ca_flag = "--ca-file" if prefix == "MODELBAY" else "--to-ca-file"
        self.url = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"
        self.shown_url = without_password(self.url)
        if not (token.isascii() and token.isprintable()):  # httpx would quote it in its error.
            message = "the token has a line break or another character that no token has; copy it again"
            raise ModelbayError("connection_failed", message)
        with _explaining_proxy_errors(), self._translating_errors():
            address = httpx.URL(self.url)
            self.withholds_token = bool(token and address.userinfo)
            """Whether the URL's user and password take the one Authorization header, as for a proxy."""
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(timeout, connect=timeout or 10),
                # Off for plain HTTP: loading the default certificates takes longer than most commands do.
                verify=self.url.lower().startswith("https:") and (ssl_context(ca_file, prefix) or True),
                limits=httpx.Limits(max_connections=None),
                # A proxy in the environment is meant for the internet, not for this machine.
                trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),
            )

    def close(self) -> None:
        self._http.close()

    def download(
        self, path: str, query: Json, target: Path, progress: Progress | None, mode: int = 0o666
    ) -> Path:
        with (
            replacing(target, mode) as draft,
            self._translating_errors(),
            draft.open("wb") as out,
            self._http.stream("GET", path, params=query) as reply,
        ):
            _check(reply)
            if reply.headers.get("Content-Type", "").startswith("text/"):  # A proxy's sign-in page.
                raise _unexpected(reply)
            size = int(reply.headers.get("Content-Length", 0)) or None
            out.writelines(with_progress(reply.iter_bytes(), size, progress))
        return target

    def call(self, method: str, path: str, *, body: Any = None, **request: Any) -> Json:
        if body is not None:
            headers = {"Content-Type": "application/json", **request.get("headers", {})}
            request |= {"content": encode(body), "headers": headers}
        with self._translating_errors():
            return _check(self._http.request(method, path, **request), json_wanted=True)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except ModelbayError as error:
            if error.status != 401 or not self.withholds_token:
                raise
            message = (
                f"{self.shown_url} answered 401. The token was not sent, as the user and password in the "
                "address take its place; leave them out"
            )
            raise ModelbayError(error.code, message, error.param, error.status) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            if isinstance(error, httpx.InvalidURL) and "@" in self.url:
                cause = "it is not a valid URL; in a password, write / as %2F, ? as %3F and # as %23"
                # Not chained, as its text may quote the password.
                raise self._no_answer(cause) from None
            cause = str(error) or type(error).__name__
            raise self._no_answer(cause, _hint(error, self.url, self._ca_flag)) from error

    def _no_answer(self, cause: str, hint: str = "") -> ModelbayError:
        return ModelbayError("connection_failed", f"no answer from {self.shown_url} ({cause}){hint}")


@contextmanager
def _explaining_proxy_errors() -> Iterator[None]:
    """httpx refuses a proxy that it cannot use as soon as a client is made, whatever the address."""
    try:
        yield
    except (ImportError, ValueError):
        message = (
            "a proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY cannot be used; give an http:// one, or unset "
            "it. For socks5://, run `pip install 'httpx[socks]'`"
        )
        raise ModelbayError("connection_failed", message) from None


def ssl_context(ca_file: str | os.PathLike[str] | None, prefix: str = "MODELBAY") -> ssl.SSLContext | None:
    """Return a context that trusts `ca_file` or MODELBAY_CA_FILE, or None if neither is set."""
    if not (file := ca_file or os.environ.get(f"{prefix}_CA_FILE")):
        return None
    try:
        return ssl.create_default_context(cafile=Path(file).expanduser())
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ModelbayError("invalid_input", f"cannot use {file} as a CA file: {cause}") from None


def _hint(error: Exception, url: str, ca_flag: str) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"; use a name that its certificate has, and give {ca_flag} if that is privately signed"
    if "[SSL" in str(error):
        return "; if it has no TLS, write http://"
    is_cut_off = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)  # As a TLS server does.
    if is_cut_off and url.startswith("http:"):
        return "; if it has TLS, write https://"
    return "; is `modelbay serve` running there?" if isinstance(error, httpx.ConnectError) else ""


def _check(reply: httpx.Response, *, json_wanted: bool = False) -> Json:
    """Raise a failed reply as a `ModelbayError`. Return a successful one's JSON if `json_wanted`."""
    if reply.is_success and not json_wanted:
        return {}
    try:
        content: Json = json.loads(reply.read())
        if reply.is_success:
            return content
        error = content["error"]
        raise ModelbayError(error["code"], error["message"], error["param"], reply.status_code)
    except (ValueError, KeyError, TypeError):
        raise _unexpected(reply) from None


def _unexpected(reply: httpx.Response) -> ModelbayError:
    url = without_password(str(reply.url))
    message = f"{url} answered {reply.status_code} {reply.reason_phrase}, which is not a modelbay response"
    return ModelbayError("unexpected_response", message, None, reply.status_code)


def encode(body: Any) -> bytes:
    try:
        return json.dumps(body, default=_to_json, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError, OSError) as error:
        raise ModelbayError("invalid_input", f"the request cannot be sent as JSON: {error}") from None


def _to_json(value: Any) -> Any:
    if isinstance(value, Path | bytes | bytearray):
        return {"b64": base64.b64encode(value.read_bytes() if isinstance(value, Path) else value).decode()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}; give a file as bytes or as a Path")


def with_progress(chunks: Iterable[bytes], total: int | None, progress: Progress | None) -> Iterator[bytes]:
    transferred = 0
    for chunk in chunks:
        yield chunk
        transferred += len(chunk)
        if progress:
            progress(transferred, total)
