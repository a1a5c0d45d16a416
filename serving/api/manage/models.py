"""Routes of the registry."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import flask
from msgspec import Struct
from pydantic import Field, JsonValue
from werkzeug.http import parse_options_header

from serving import importer, packing, schemas
from serving.api import bodies
from serving.api.file_schemas import FILE, form
from serving.api.manage.bridge import download
from serving.api.routing import Reply, Routes
from serving.errors import ModelbayError
from serving.management import Management
from settings.checking import Record
from storage import age, metadata, version_metadata
from storage.names import checked_label
from storage.staging import Readable

routes = Routes()

_VERSION = "/api/v1/models/<model>/<version>"
_MEDIA_TYPES = {"tar": "application/x-tar", "tar.gz": "application/gzip", "zip": "application/zip"}
_SEALED = "application/octet-stream"
_MAX_DISTRO_BYTES = 4 << 20


class Versions(Struct):
    models: list[schemas.Version]


class Verified(Struct):
    ok: bool
    model: schemas.Identity


class Pruned(Struct):
    deleted: list[schemas.Version]
    kept: list[schemas.Version]


class MissingFiles(Struct):
    missing: list[str]


class FileHashes(Record):
    sha256: list[str]
    """The SHA-256 of each file, in hex."""


class ImportQuery(Record):
    name: str | None = None
    """Default: the bundle's own, else the file's."""
    version: str | None = None
    """Default: the bundle's own, else the next number."""
    filename: str | None = None
    """What a raw body's file is called."""
    metadata: str | None = None
    """A JSON object, which is merged into the version's metadata."""
    digest: str | None = None
    """Refuse the bundle unless it has this digest."""
    incremental: bool = False
    """Let tar entries of the type H name stored files by SHA-256, and keep what arrives if it is cut off."""
    stored: str | None = None
    """In place of a body: the SHA-256 of a model file that the server has."""


class ExportQuery(Record):
    format: Literal["tar", "tar.gz", "zip"] = "tar"
    kind: Literal["distro", "image"] = "distro"
    """An image leaves the threshold and the mapping out."""
    encrypt_to: str | None = None
    """Public keys, with commas between them. The export is then an age file that only they can open."""


class PruneQuery(Record):
    keep: int = Field(ge=0)
    """How many of the last added versions stay. Versions in use stay too."""


class DistroChanges(Record):
    threshold: JsonValue = None
    """One number, a list with one per label, or an object by label. Null clears it."""
    mapping: JsonValue = None
    """A list with one name per label, or an object by label. Null clears it."""
    metadata: JsonValue = None
    """An object whose keys replace the version's. Null removes a key, or all if it stands for the object."""
    if_disthash: str | None = None
    """Edit only while the version has this disthash, so that nobody's tuning is overwritten unseen."""


@routes("GET", "/api/v1/models", access="read")
def list_models(management: Management) -> Versions:
    """Every version, oldest first."""
    return Versions([*map(schemas.Version.of, management.registry.versions())])


@routes(
    "POST",
    "/api/v1/models",
    statuses=(201, 200),
    is_transfer=True,
    described={"takes": {"application/octet-stream": FILE, "multipart/form-data": form("distro")}},
    access="deploy",
    action="import",
)
def import_model(management: Management, query: ImportQuery) -> Reply[schemas.Version]:
    """Import an archive or a model file. 200 means that it was already there."""
    management.describe_change(model=query.name)
    for kind, label in (("name", query.name), ("version", query.version)):
        checked_label(kind, label or "unset")  # Before the upload, which may be long.
    changes = version_metadata.from_json(query.metadata) if query.metadata else None
    with (
        _upload(management, query.stored) as (stream, filename, distro),
        importer.staged(
            management.registry,
            management.catalog,
            stream,
            query.filename or filename,
            incremental=query.incremental,
        ) as bundle,
    ):
        while flask.request.stream.read(1 << 20):  # An archive may end before its body, which may be cut off.
            pass
        digest = query.digest or ""
        if "digest" in flask.request.args and digest != bundle.digest:  # An empty one must not pass.
            message = f"the bundle has the digest {bundle.digest}, not {digest[:100]!r}; check its source"
            raise ModelbayError("digest_mismatch", message, "digest")
        version, is_new = management.registry.add(bundle, query.name, query.version, distro, changes)
    management.describe_change(model=version.manifest.ref, digest=version.manifest.digest)
    return Reply(schemas.Version.of(version), 201 if is_new else 200)


@routes("POST", "/api/v1/files/missing", is_transfer=True, access="deploy")
def missing_files(management: Management, body: FileHashes) -> MissingFiles:
    """Say which of these files an import has to send. The server has intact copies of the others."""
    return MissingFiles(management.registry.known_files.missing(body.sha256))


@contextmanager
def _upload(management: Management, stored: str | None) -> Iterator[tuple[Readable, str, Any]]:
    """The uploaded file, its name, and the distro that came with it."""
    request = flask.request
    if stored:
        if request.stream.read(1):
            raise ModelbayError(
                "invalid_input", '"stored" takes the place of a body; send only one', "stored"
            )
        with management.registry.known_files.opened(stored) as file:
            yield file, "", None
        return
    if request.mimetype != "multipart/form-data":
        _, disposition = parse_options_header(request.headers.get("Content-Disposition"))
        yield request.stream, disposition.get("filename", ""), None
        return
    with management.registry.workspace() as folder, ExitStack() as opened:
        fields, files = bodies.parse_multipart(
            request.stream,
            request.content_type,
            lambda: opened.enter_context(tempfile.TemporaryFile(dir=folder)),
            _MAX_DISTRO_BYTES,
        )
        if len(files.getlist("file")) != 1 or {*fields, *files} - {"file", "distro"}:
            message = (
                'send one file as the part "file", and optionally "distro"; name and version go in the query'
            )
            raise ModelbayError("invalid_input", message, "file")
        distro = (
            files["distro"].read(_MAX_DISTRO_BYTES + 1)
            if "distro" in files
            else fields.get("distro", "").encode()
        )
        yield (
            files["file"].stream,
            files["file"].filename or "",
            metadata.read_table(distro) if distro else None,
        )


@routes("GET", "/api/v1/models/<model>", access="read")
def list_versions(management: Management, model: str) -> Versions:
    """The versions with one name or implhash, oldest first."""
    management.registry.resolve(model)
    return Versions([*map(schemas.Version.of, management.registry.versions(model))])


@routes("DELETE", "/api/v1/models/<model>", action="prune")
def prune(management: Management, model: str, query: PruneQuery) -> Pruned:
    """Delete a model's older versions."""
    deleted, kept = management.prune(model, query.keep)
    management.describe_change(
        request={"keep": query.keep, "deleted": [version.manifest.ref for version in deleted]}
    )
    return Pruned([*map(schemas.Version.of, deleted)], [*map(schemas.Version.of, kept)])


@routes("GET", _VERSION, access="read")
def read_model(management: Management, model: str, version: str) -> schemas.Version:
    """One version."""
    return schemas.Version.of(management.registry.resolve(f"{model}:{version}"))


@routes("PATCH", _VERSION, access="deploy", action="edit")
def edit_distro(management: Management, model: str, version: str, body: DistroChanges) -> schemas.Version:
    """Edit the metadata or, as an admin, the distro, which holds from the next request on."""
    distro = {key: getattr(body, key) for key in ("threshold", "mapping") if key in body.model_fields_set}
    if distro:  # No guard judges it, and any backend may run this version.
        management.caller.require_whole_server("a change of the threshold or the mapping")
    changes = body.metadata if "metadata" in body.model_fields_set else {}
    edited = management.registry.edit(f"{model}:{version}", distro, changes, body.if_disthash)
    return schemas.Version.of(edited)


@routes("DELETE", _VERSION, action="delete")
def delete_model(management: Management, model: str, version: str) -> schemas.Version:
    """Delete a version that no backend needs."""
    return schemas.Version.of(management.delete_version(f"{model}:{version}"))


@routes("POST", f"{_VERSION}/verify", is_transfer=True, access="deploy")
def verify_model(management: Management, model: str, version: str) -> Verified:
    """Hash the files again. A damaged version gets 422, naming the files."""
    found = management.registry.resolve(f"{model}:{version}")
    management.registry.verify(found.manifest)
    return Verified(True, schemas.Identity.of(found))


@routes(
    "GET",
    f"{_VERSION}/export",
    is_transfer=True,
    described={"gives": dict.fromkeys([*_MEDIA_TYPES.values(), _SEALED], FILE)},
    access="deploy",
    action="export",
)
def export_model(management: Management, model: str, version: str, query: ExportQuery) -> flask.Response:
    """Stream a version as an archive that imports with the same digest."""
    found = management.registry.resolve(f"{model}:{version}")
    stem = f"{found.manifest.name}-{found.manifest.version}"
    if found.manifest.sealed:
        if query.encrypt_to:
            message = f"{found.manifest.ref} is sealed, and exports only as it came; seal the original anew"
            raise ModelbayError("invalid_input", message, "encrypt_to")
        file = management.registry.export_sealed(found.manifest)
        return download(packing.chunks_of(file), f"{stem}.age", _SEALED, packing.size_of(file))
    entries = management.registry.export(found, with_distro=query.kind == "distro")
    chunks = packing.zipped(entries) if query.format == "zip" else packing.tar(entries)
    chunks = packing.gzipped(chunks) if query.format == "tar.gz" else chunks
    if "encrypt_to" in flask.request.args:  # An empty one must not give plaintext.
        given = ",".join(flask.request.args.getlist("encrypt_to"))
        keys = [key.strip() for key in given.split(",")]
        return download(age.encrypt(chunks, keys), f"{stem}.{query.format}.age", _SEALED)
    size = packing.tar_size(entries) if query.format == "tar" else None
    return download(chunks, f"{stem}.{query.format}", _MEDIA_TYPES[query.format], size)
