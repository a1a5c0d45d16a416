"""Encrypt and decrypt age files, in a subprocess that runs this file, because pyrage holds the GIL."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from storage.disk import sync
from storage.errors import InvalidBundle, InvalidValue

_MAGIC_PREFIXES = (b"age-encryption.org/", b"-----BEGIN AGE ENCRYPTED FILE-----")
_CHUNK = 1 << 20
_WRONG_KEY_MESSAGE = "No matching keys"


def is_encrypted(head: bytes) -> bool:
    return head.lstrip().startswith(_MAGIC_PREFIXES)


def create_identity(file: Path) -> bool:
    """Write a new secret key to `file`, and return whether it did.

    An existing key is kept: replacing it would make every sealed bundle unreadable.
    """
    import pyrage

    if file.exists():
        return False
    identity = pyrage.x25519.Identity.generate()
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(f"# public key: {identity.to_public()}\n{identity}\n")
    sync(file)
    sync(file.parent)
    return True


def public_keys(file: Path) -> list[str]:
    return [str(identity.to_public()) for identity in _identities(file)]


def encrypt(chunks: Iterable[bytes], keys: Sequence[str]) -> Iterator[bytes]:
    _recipients(keys)  # Validate the keys now, before the caller starts streaming.

    def feed(process: subprocess.Popen[bytes], into: IO[bytes]) -> None:
        try:
            into.writelines(chunks)
            into.close()
        except (OSError, ValueError):
            process.kill()  # Otherwise it would encrypt a truncated archive.

    def encrypted() -> Iterator[bytes]:
        with _age_process(["encrypt", *keys], subprocess.PIPE) as (process, output):
            threading.Thread(target=feed, args=(process, process.stdin), daemon=True).start()
            yield from output
            if process.wait():
                raise OSError(0, "the bundle could not be encrypted")

    return encrypted()


def decrypt(sealed: Path, identity: Path, plain: Path) -> None:
    """Decrypt `sealed` into the new file `plain`.

    pyrage writes plaintext before it notices damage, so use `plain` only once this has returned.
    """
    keys = public_keys(identity)
    with sealed.open("rb") as source, _age_process(["decrypt", str(identity)], source) as (process, output):
        with plain.open("xb") as target:
            target.writelines(output)
        stderr = process.stderr.read().decode(errors="replace").strip() if process.stderr else ""
        if not process.wait():
            return
    if _WRONG_KEY_MESSAGE in stderr:
        raise InvalidBundle(
            "the bundle is sealed for another key, or its header is damaged; export it with --encrypt-to "
            + keys[0]
        )
    raise InvalidBundle(f"the sealed bundle is damaged or cut short ({stderr[-200:]}); copy it again")


@contextmanager
def _age_process(
    arguments: list[str], source: Any
) -> Iterator[tuple[subprocess.Popen[bytes], Iterator[bytes]]]:
    # Its output is a pipe, so it ends when the server does.
    command = [sys.executable, "-P", "-m", "storage.age", *arguments]
    process = subprocess.Popen(command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output = process.stdout
    assert output
    try:
        yield process, iter(lambda: output.read(_CHUNK), b"")
    finally:
        process.kill()
        with suppress(OSError):
            process.__exit__(None, None, None)


def _identities(file: Path) -> list[Any]:
    import pyrage

    try:
        lines = (line.strip() for line in file.read_text("utf-8-sig").splitlines())
        if found := [pyrage.x25519.Identity.from_str(line) for line in lines if line and line[0] != "#"]:
            return found
    except FileNotFoundError:
        raise InvalidBundle(
            f"this server has no identity at {file} to open a sealed bundle with; `modelbay keygen` makes one"
        ) from None
    except OSError as error:
        raise InvalidBundle(f"the identity {file} cannot be read: {error.strerror}") from None
    except (pyrage.IdentityError, UnicodeError):
        pass
    raise InvalidBundle(
        f"the identity {file} must hold AGE-SECRET-KEY-1... lines, as `modelbay keygen` writes them"
    )


def _recipients(keys: Sequence[str]) -> list[Any]:
    import pyrage

    try:
        return [pyrage.x25519.Recipient.from_str(key) for key in keys]
    except pyrage.RecipientError:  # Not quoted: it may be a secret key, given by mistake.
        raise InvalidValue(
            "encrypt_to takes public keys (age1...), as `modelbay keygen` prints them"
        ) from None


def _main(action: str, *arguments: str) -> None:
    import pyrage

    try:
        if action == "encrypt":
            pyrage.encrypt_io(sys.stdin.buffer, sys.stdout.buffer, _recipients(arguments))
        else:
            pyrage.decrypt_io(sys.stdin.buffer, sys.stdout.buffer, _identities(Path(*arguments)))
    except (pyrage.DecryptError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
