"""Send an upload, without the files that the server has already."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from serving import packing
from serving.client.sources import Upload
from serving.client.transport import Connection, Json, Progress, with_progress
from serving.client.upload_files import UploadFile, have_distinct_paths
from serving.errors import ModelbayError

_MIN_INCREMENTAL_BYTES = 1 << 20  # Below this, asking takes longer than sending.
_CANNOT_SAY = (404, 405, 413)  # An older server, or a list that is too long for it.


def missing_files(server: Connection, hashes: Iterable[str]) -> list[str]:
    return list(server.call("POST", "/api/v1/files/missing", body={"sha256": list(hashes)})["missing"])


def missing_files_if_known(server: Connection, hashes: Iterable[str]) -> list[str] | None:
    """None if the server cannot say, or a proxy has answered in its place."""
    try:
        return missing_files(server, hashes)
    except ModelbayError as error:
        if error.status not in _CANNOT_SAY and error.code != "unexpected_response":
            raise
        return None


def send(server: Connection, upload: Upload, query: Json, progress: Progress | None) -> Json:
    """Import `upload`, and return the version. Another version's files may stand in for its own."""
    if upload.size >= _MIN_INCREMENTAL_BYTES:
        try:
            if version := _send_missing(server, upload, query, progress):
                return version
        except ModelbayError as error:
            was_deleted_meanwhile = error.code == "not_found"
            if not was_deleted_meanwhile:
                raise
    return _post(server, query, upload.chunks, upload.size, progress)


def _send_missing(server: Connection, upload: Upload, query: Json, progress: Progress | None) -> Json | None:
    """Return None, with nothing sent, if only the whole upload will do."""
    files = upload.files()
    if not have_distinct_paths(files):
        return None
    hashes = [file.sha256() for file in files]
    missing = missing_files_if_known(server, hashes)
    if missing is None:
        return None
    if not files[0].path:
        if missing:
            return _post(server, query, files[0].read_unchanged(hashes[0]), files[0].size, progress)
        return _post(server, query | {"stored": hashes[0]}, [], 0, progress)
    size, chunks = _tar(files, hashes, set(missing))
    return _post(server, query | {"incremental": True}, chunks, size, progress)


def _tar(
    files: Sequence[UploadFile], hashes: Sequence[str], missing: Collection[str]
) -> tuple[int, Iterator[bytes]]:
    """Its size and its chunks. The references come first, so that the server takes hold of those files."""
    references = b"".join(
        packing.reference(file.path, sha256)
        for file, sha256 in zip(files, hashes, strict=True)
        if sha256 not in missing
    )
    sent = [(file, sha256) for file, sha256 in zip(files, hashes, strict=True) if sha256 in missing]

    def chunks() -> Iterator[bytes]:
        yield references
        for file, sha256 in sent:
            yield from packing.member(file.path, file.size, file.read_unchanged(sha256))
        yield packing.END_OF_TAR

    size = len(references) + sum(packing.member_size(file.path, file.size) for file, _ in sent)
    return size + len(packing.END_OF_TAR), chunks()


def _post(
    server: Connection, query: Json, chunks: Iterable[bytes], size: int, progress: Progress | None
) -> Json:
    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
    content = with_progress(filter(None, chunks), size, progress)
    return server.call("POST", "/api/v1/models", params=query, headers=headers, content=content)
