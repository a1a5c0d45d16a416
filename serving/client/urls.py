"""Download an s3:// or https:// source, with smart_open.

A URL may hold a password or a signature, and the libraries' errors quote it. So none of their text is shown.
"""

import importlib.util
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from serving.errors import ModelbayError

Choose = Callable[[Collection[str]], Collection[str]]
"""Says which of a folder's files are wanted."""

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://([^/?#]*)([^?#]*)")
_BUCKET = re.compile(r"[A-Za-z0-9._-]+")
_HOST = re.compile(r"([\w.-]+|\[[\w:.]+\])(:[0-9]{1,5})?")
_TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20
_NOT_FOUND = "there is nothing at that address; check it"
_CUT_SHORT = "the download was cut short; try again"
_CAUSES = {
    "NoSuchBucket": "there is no such bucket; check its name, and AWS_ENDPOINT_URL",
    "ProfileNotFound": "there is no such AWS profile; check AWS_PROFILE",
    "SSLError": "TLS failed; for a private CA, set REQUESTS_CA_BUNDLE, or AWS_CA_BUNDLE for S3",
    "ConnectionError": "there is no connection; check the host",
    "EndpointConnectionError": "there is no connection; check the network, and AWS_ENDPOINT_URL",
    "InvalidSchema": "it redirects to an address that is not https://; download it first",
    "ProtocolError": _CUT_SHORT,
    "ChunkedEncodingError": _CUT_SHORT,
}


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def shown(source: str) -> str:
    """A source as it may be printed: a URL loses its user, its password and its query."""
    found = _URL.match(source)
    if not found:
        return source
    scheme, authority, path = found.groups()
    host = authority.rpartition("@")[2]
    if not (_BUCKET if _is_s3(source) else _HOST).fullmatch(host):
        return f"{scheme}://..."  # A password with a slash in it ends the host too soon.
    if _is_s3(source) and path:  # A key may have a #.
        path = source[found.start(3) :].partition("?")[0]
    return f"{scheme}://{host}{path}"


def without_password(address: str) -> str:
    """A server's address as it may be printed. All before its last @ is hidden, even if it does not parse."""
    return re.sub(r"^(\w+://)?.*@", r"\1...@", address)


def name_of(url: str) -> str:
    """What the model is named after."""
    name = shown(url).rstrip("/").rpartition("/")[2]
    return name if _is_s3(url) else unquote(name)


def download(url: str, folder: Path, choose: Choose) -> Path | dict[str, Path]:
    """Download into `folder`. Return the one file that `url` names, or else the files under it."""
    if not url.lower().startswith(("s3://", "https://")):
        raise _refused(url, "only s3:// and https:// addresses are read; download it first")
    if not all(map(importlib.util.find_spec, ("smart_open", "boto3" if _is_s3(url) else "requests"))):
        raise _refused(url, "that needs the extra `remote`; run `pip install 'modelbay[remote]'`")
    with _translating_errors(url):
        return _download_s3(url, folder, choose) if _is_s3(url) else _download_https(url, folder)


def _is_s3(url: str) -> bool:
    return url.lower().startswith("s3://")


def _download_https(url: str, folder: Path) -> Path:
    import requests
    from smart_open import http

    logging.getLogger("urllib3.connection").addFilter(_quotes_no_url)
    with requests.Session() as session:
        del session.adapters["http://"]  # A model is code, so no redirect may take it off TLS.
        return _save(http.open(url, "rb", session=session, timeout=_TIMEOUT_SECONDS), _lone_file(url, folder))


def _download_s3(url: str, folder: Path, choose: Choose) -> Path | dict[str, Path]:
    from smart_open import s3

    bucket, _, key = url.partition("://")[2].partition("/")
    if not _BUCKET.fullmatch(bucket) or "?" in key:
        raise _refused(
            url, "write s3://BUCKET/KEY with no query, and give credentials as the AWS CLI takes them"
        )
    client = _s3_client()
    cause_if_empty = _NOT_FOUND
    if key and not key.endswith("/"):
        try:
            return _save(s3.open(bucket, key, "rb", client=client), _lone_file(url, folder))
        except OSError as error:
            if _status(error) not in (403, 404):  # S3 gives 403 to those who may list only some prefixes.
                raise
            cause_if_empty = _cause(error)
        key += "/"
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
    keys = (found["Key"] for page in pages for found in page.get("Contents", ()))
    paths = [found.removeprefix(key) for found in keys if not found.endswith("/")]  # Those stand for folders.
    if not paths:
        raise _not_downloaded(url, cause_if_empty)
    wanted = choose(paths)
    for path in wanted:
        if {"", ".", ".."} & {*path.split("/")} or "\0" in path:
            raise _refused(url, f"its key {key + path!r} is no path inside the folder; rename or delete that")
    return {path: _save(s3.open(bucket, key + path, "rb", client=client), folder / path) for path in wanted}


def _s3_client() -> Any:
    """Without any credentials, it can still read a public bucket."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    session = boto3.Session()
    config = None if session.get_credentials() else Config(signature_version=UNSIGNED)
    return session.client("s3", config=config)


def _lone_file(url: str, folder: Path) -> Path:
    name = name_of(url).replace("/", "-").replace("\0", "")
    return folder / (name if name.strip(".") else "model")


def _save(opened: Any, file: Path) -> Path:
    with opened as stream:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as out:
            shutil.copyfileobj(stream, out, _CHUNK)
    return file


def _quotes_no_url(record: logging.LogRecord) -> bool:
    return "url=" not in str(record.msg)


@contextmanager
def _translating_errors(url: str) -> Iterator[None]:
    try:
        yield
    except ModelbayError:
        raise
    except Exception as error:
        raise _not_downloaded(url, _cause(error)) from None


def _cause(error: Exception) -> str:
    response = _response(error)
    kind = response.get("Error", {}).get("Code") if isinstance(response, dict) else type(error).__name__
    status = _status(error)
    if kind in _CAUSES:
        return _CAUSES[kind]
    if status == 404:
        return _NOT_FOUND
    if status in (401, 403):
        return f"access is denied ({status}); check the credentials, or whether the link has expired"
    if status:
        return f"the answer was {status} ({kind}); check the address, or try again"
    if isinstance(error, OSError) and error.filename:
        return f"cannot write {error.filename}: {error.strerror}; TMPDIR says where downloads go"
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror}; TMPDIR says where downloads go"
    return f"it failed with {kind}; check the address and the credentials, or try again"


def _response(error: Exception) -> Any:
    """That of requests, or the dict of botocore, whose error smart_open may have wrapped."""
    return getattr(getattr(error, "backend_error", error), "response", None)


def _status(error: Exception) -> int | None:
    response = _response(error)
    if isinstance(response, dict):
        status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status
    return getattr(response, "status_code", None)


def _refused(url: str, cause: str) -> ModelbayError:
    return ModelbayError("invalid_input", f"cannot read {shown(url)}: {cause}")


def _not_downloaded(url: str, cause: str) -> ModelbayError:
    return ModelbayError("model_not_found", f"cannot download {shown(url)}: {cause}")
