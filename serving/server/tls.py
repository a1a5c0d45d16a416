"""Load the certificate and its key, and say what is wrong where OpenSSL would not."""

import json
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from serving.errors import ModelbayError
from settings.server import ServerSettings


def context_for(settings: ServerSettings) -> ssl.SSLContext | None:
    certificate = settings.tls_certificate
    if not certificate:
        return None
    key = settings.tls_key or certificate

    def refuse_password() -> str:
        raise _refusal(f"the key in {key} has a password; write it without one, with `openssl pkey`")

    chain = _read_text(certificate)
    secret = chain if key == certificate else _read_text(key)
    if ssl.PEM_HEADER not in chain:
        raise _refusal(f"{certificate} holds no PEM certificate")
    if "PRIVATE KEY-" not in secret:
        raise _refusal(f"{key} holds no PEM private key; set tls_key to the file that does")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        with _in_memory(chain) as chain_file, _in_memory(secret) as key_file:
            context.load_cert_chain(chain_file, key_file, refuse_password)
    except ssl.SSLError as error:
        raise _refusal(f"{key} is not the key of {certificate}, or one is unfit ({error.reason})") from None
    return context


def _read_text(file: Path) -> str:
    """Windows tools save PEM as UTF-16, or with a byte order mark."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise _refusal(f"cannot read {file}: {error.strerror}") from None
    return content.decode(json.detect_encoding(content), errors="replace").replace("\ufeff", "")


@contextmanager
def _in_memory(text: str) -> Iterator[str]:
    """A path to this text. OpenSSL reads only files, and a key must stay off the disk."""
    with os.fdopen(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(text.encode())
        yield f"/proc/self/fd/{file.fileno()}"


def _refusal(cause: str) -> ModelbayError:
    return ModelbayError("invalid_input", f"cannot speak TLS: {cause}")
