"""Where sealed bundles are opened: private folders in memory, which do not outlive the server."""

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
# The server holds the other end of its input and never writes, so `read` returns when the server is gone.
_JANITOR = 'trap "" INT TERM HUP; read _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


class Vault:
    def __init__(self, identity: Path, memory: Path, storage: Path) -> None:
        """Clears what an earlier server on this storage folder left, if it was killed with its janitors."""
        self._identity, self._memory = identity, memory
        self._prefix = f"modelbay-{hashlib.sha256(bytes(storage.resolve())).hexdigest()[:16]}-"
        for folder in memory.glob(f"{self._prefix}*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def opened(self, sealed: Path) -> Iterator[Path]:
        """The whole plaintext, as a file in a folder of its own."""
        if not _is_in_memory(self._memory):
            raise InvalidBundle(
                f"sealed bundles are opened only in memory, and memory_folder ({self._memory}) is no tmpfs"
            )
        try:
            with (
                tempfile.TemporaryDirectory(prefix=self._prefix, dir=self._memory) as folder,
                subprocess.Popen(
                    ["/bin/sh", "-c", _JANITOR, folder], stdin=subprocess.PIPE, start_new_session=True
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
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    around = [each for each in mounts if folder.resolve().is_relative_to(each[1].replace(r"\040", " "))]
    return folder.is_dir() and max(reversed(around), key=lambda each: len(each[1]))[2] in _IN_MEMORY
