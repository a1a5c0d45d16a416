"""Check the certificate and its key before Granian meets them: it would fail without naming the cause."""

import json
import os
import re
import ssl
from pathlib import Path, PosixPath
from typing import Any, Self

from granian.constants import SSLProtocols

from serving.errors import ModelbayError
from settings.server import ServerSettings

# As a certificate's DER has them.
_VERSION_3 = bytes.fromhex("a003020102")
_RSA = "06092a864886f70d0101010500"
_KEYS_THAT_GRANIAN_TAKES = {
    "RSA-2048": _RSA + "0382010f",
    "RSA-3072": _RSA + "0382018f",
    "RSA-4096": _RSA + "0382020f",
    "P-256": "06082a8648ce3d0301070342",
    "P-384": "06052b810400220362",
    "Ed25519": "06032b65700321",
}


def for_granian(settings: ServerSettings) -> dict[str, Any]:
    if not (certificate := settings.tls_certificate):
        return {}
    key = settings.tls_key or certificate

    def no_password() -> str:
        raise _refusal(f"the key in {key} has a password; write it without one, with `openssl pkey`")

    chain = _text(certificate)
    secret = chain if key == certificate else _text(key)
    _check_first(chain, certificate)
    if "PRIVATE KEY-" not in secret:
        raise _refusal(f"{key} holds no PEM private key; set tls_key to the file that does")
    plain_certificate, plain_key = _in_memory(chain), _in_memory(secret)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(plain_certificate, plain_key, no_password)
    except ssl.SSLError as error:
        raise _refusal(f"{key} is not the key of {certificate}, or one is unfit ({error.reason})") from None
    return {"ssl_cert": plain_certificate, "ssl_key": plain_key, "ssl_protocol_min": SSLProtocols.tls12}


def _check_first(chain: str, file: Path) -> None:
    try:
        der = ssl.PEM_cert_to_DER_cert(re.findall(f"{ssl.PEM_HEADER}[^-]+{ssl.PEM_FOOTER}", chain)[0])
    except (IndexError, ValueError):
        raise _refusal(f"{file} holds no PEM certificate") from None
    if _VERSION_3 not in der[:18]:
        raise _refusal(f"{file} is not X.509 version 3; sign it again, with a subjectAltName")
    if not any(bytes.fromhex(mark) in der for mark in _KEYS_THAT_GRANIAN_TAKES.values()):
        raise _refusal(f"the key of {file} must be one of {', '.join(_KEYS_THAT_GRANIAN_TAKES)}")


class _InMemory(PosixPath):
    def resolve(self, strict: bool = False) -> Self:
        """Granian asks for this, and the link leads to no name."""
        return self


def _text(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise _refusal(f"cannot read {file}: {error.strerror}") from None
    return content.decode(json.detect_encoding(content), errors="replace").replace("\ufeff", "")


def _in_memory(text: str) -> Path:
    """Granian reads only files, and not past a byte order mark. The copy must stay off the disk."""
    os.write(descriptor := os.memfd_create("pem"), text.encode())
    return _InMemory(f"/proc/self/fd/{descriptor}")


def _refusal(cause: str) -> ModelbayError:
    return ModelbayError("invalid_input", f"cannot speak TLS: {cause}")
