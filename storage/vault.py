"""Decrypt sealed bundles into private in-memory folders, which do not outlive the server."""

import errno
import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from storage import age
from storage.errors import InvalidBundle

_IN_MEMORY = ("tmpfs", "ramfs")
# Deletes the folder once its stdin closes. The server holds that pipe, so this works even if it is killed.
_CLEANUP_SCRIPT = 'trap "" INT TERM HUP; read _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


class Vault:
    """Decrypts sealed bundles with the server's key. The registry holds it; any thread may use it."""

    def __init__(self, identity: Path, memory: Path, storage: Path) -> None:
        """Also delete any plaintext left by an earlier server that was killed with its cleanup scripts."""
        self._identity = identity
        self._memory = memory
        self._prefix = f"modelbay-{hashlib.sha256(bytes(storage.resolve())).hexdigest()[:16]}-"
        for folder in memory.glob(f"{self._prefix}*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def opened(self, sealed: Path) -> Iterator[Path]:
        """Decrypt `sealed`, and yield the plaintext file. Its folder is deleted when the context exits."""
        if not _is_in_memory(self._memory):
            raise InvalidBundle(
                f"sealed bundles are opened only in memory, and memory_folder ({self._memory}) is no tmpfs"
            )
        try:
            with (
                tempfile.TemporaryDirectory(prefix=self._prefix, dir=self._memory) as folder,
                subprocess.Popen(
                    ["/bin/sh", "-c", _CLEANUP_SCRIPT, folder], stdin=subprocess.PIPE, start_new_session=True
                ),
            ):
                age.decrypt(sealed, self._identity, plain := Path(folder) / "plain")
                yield plain
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise InvalidBundle(
                f"memory_folder ({self._memory}) needs room for twice the sealed bundle"
            ) from None


def _is_in_memory(folder: Path) -> bool:
    """Whether the innermost mount that holds `folder` is a memory file system."""
    enclosing = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        mount_point, file_system = line.split()[1:3]
        if folder.resolve().is_relative_to(mount_point.replace(r"\040", " ")):
            enclosing.append((mount_point, file_system))
    if not folder.is_dir():
        return False
    # Reversed, because a later mount hides an earlier one at the same place.
    _, file_system = max(reversed(enclosing), key=lambda mount: len(mount[0]))
    return file_system in _IN_MEMORY
