"""Stream the whole storage folder, as `storage.backup` describes."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import flask

from serving import packing
from serving.api.file_schemas import FILE
from serving.api.manage.bridge import download
from serving.api.routing import Routes
from serving.management import Management
from storage import backup, snapshot
from storage.disk import OWNER_ONLY

routes = Routes()

_TAR = "application/x-tar"


@routes("GET", "/api/v1/backup", is_transfer=True, described={"gives": {_TAR: FILE}}, action="backup")
def download_backup(management: Management) -> flask.Response:
    """Stream the storage folder as it is now, for `modelbay restore`."""
    with ExitStack() as held:
        with management.evaluations.none_removed():
            copy = held.enter_context(management.registry.snapshot())
            management.evaluations.copy_into(copy)
        files, links = snapshot.contents(copy)
        sizes = {path: packing.size_of(file) for path, file in files.items()}
        sizes[backup.SUMS] = len(backup.written_sums(dict.fromkeys(files, "0" * 64)))
        headers = [packing.header(path, link_to=target) for path, target in links.items()]
        size = sum(map(packing.member_size, sizes, sizes.values())) + sum(map(len, headers))
        chunks = _archive(files, headers, held.pop_all())
    next(chunks)  # Only a generator that has begun lets go of the snapshot when it is closed.
    return download(chunks, "modelbay-backup.tar", _TAR, size + len(packing.END_OF_TAR))


def _archive(files: dict[str, Path], links: list[bytes], held: ExitStack) -> Iterator[bytes]:
    sums: dict[str, str] = {}

    def hashed(path: str) -> Iterator[bytes]:
        sha256 = hashlib.sha256()
        for chunk in packing.chunks_of(files[path]):
            sha256.update(chunk)
            yield chunk
        sums[path] = sha256.hexdigest()

    with held:
        yield b""
        for path, file in files.items():
            mode = OWNER_ONLY if backup.is_private(path) else 0o644
            yield from packing.member(path, packing.size_of(file), hashed(path), mode)
    yield from links
    yield from packing.tar({backup.SUMS: backup.written_sums(sums)})
