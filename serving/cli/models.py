"""Commands for a server's registry."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.huggingface import trainer
from serving.cli import completing, output
from serving.cli.local import SOURCE_HELP
from serving.cli.options import Command, Reason, Remote, parse_pairs, parse_value, with_remote
from serving.client import urls
from serving.errors import ModelbayError

_MAX_SUMMARY_LENGTH = 100

Model = Annotated[
    str,
    typer.Argument(
        help="name:version, or a name for its last added version.", autocompletion=completing.versions
    ),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Leave a SOURCE's matching files and folders out; repeatable."),
]
Meta = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Metadata for a SOURCE, such as commit=9fceb02; repeatable."),
]


def parse_metadata(texts: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE arguments as model.yaml's `metadata` is read. Objects, lists and quotes are JSON."""
    if not texts:
        return {}
    from storage import errors, version_metadata

    def read(text: str) -> Any:
        if text.startswith(("{", "[", '"')):
            value = parse_value(text)
            if text.startswith("{") and not isinstance(value, dict):  # A shell has taken its quotes.
                message = f"""{text[:100]!r} is not JSON; quote it for the shell: 'scores={{"f1": 0.9}}'"""
                raise ModelbayError("invalid_input", message)
            return value
        return text if text in ("", "~") else version_metadata.as_value(text)

    changes = version_metadata.with_commit_as_text(parse_pairs(texts, read))
    try:
        version_metadata.merged({}, changes)  # A mistake should not wait for a download.
    except errors.InvalidValue as error:
        raise ModelbayError(error.code, str(error)) from None
    return changes


def upload(
    remote: Remote,
    source: str,
    name: str | None,
    version: str | None,
    exclude: list[str] | None,
    reason: str | None,
    meta: list[str] | None = None,
) -> tuple[dict[str, Any], bool]:
    """Import a SOURCE with a progress bar. Return the version, and whether it is new."""
    metadata = parse_metadata(meta)
    known = [*map(output.ref, remote.client.models())]
    with output.bar(f"Importing {urls.shown(source)}", in_bytes=True) as update:
        found = remote.client.import_model(
            source,
            name=name,
            version=version,
            exclude=exclude or (),
            metadata=metadata,
            progress=update,
            reason=reason,
        )
    output.warn(found.get("warnings", ()))  # An older server gives none.
    if not name and trainer.CHECKPOINT.fullmatch(found["name"]):
        output.note(
            f"WARNING: the model is named {found['name']}, after its folder; give `--name`, so that later "
            "checkpoints become versions of one model"
        )
    if urls.shown(source).lower().endswith(".age") and not found["sealed"]:
        output.note(f"WARNING: the server keeps {output.ref(found)} unsealed; delete it, and import again")
    return found, output.ref(found) not in known


def already_imported_message(found: dict[str, Any]) -> str:
    there = f"{output.ref(found)} is already there{', sealed' if found['sealed'] else ''}"
    return f"{there}. Its threshold and mapping stay; see `modelbay distro`"


@with_remote
def import_(
    remote: Remote,
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    name: Annotated[
        str | None, typer.Option(help="Model name. Default: the one in model.yaml, else the source's name.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(help="Version label. Default: the one in model.yaml, else the next number.")
    ] = None,
    exclude: Exclude = None,
    meta: Meta = None,
    reason: Reason = None,
) -> None:
    """Upload a model to the registry."""
    found, is_new = upload(remote, source, name, version, exclude, reason, meta)
    details = [found["impl"], output.size(found["size"])]
    if found["sealed"]:
        details.append("sealed")
    imported = f"Imported {output.ref(found)} ({', '.join(details)})"
    remote.show(found, imported if is_new else already_imported_message(found))


@with_remote
def export(
    remote: Remote,
    model: Model,
    file: Annotated[Path, typer.Option("--output", "-o", help="The .tar, .tar.gz or .zip file to write.")],
    image: Annotated[bool, typer.Option("--image", help="Leave the threshold and the mapping out.")] = False,
    encrypt_to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help="Encrypt (seal) it to this public key from `modelbay keygen`; repeatable."
        ),
    ] = None,
) -> None:
    """Download a version as an archive."""
    found = remote.client.model(model)
    with output.bar(f"Exporting {output.ref(found)}", in_bytes=True) as update:
        remote.client.export_model(
            output.ref(found), file, image=image, encrypt_to=encrypt_to or None, progress=update
        )
    sealed = ", sealed" if encrypt_to or found["sealed"] else ""
    remote.show(found | {"file": str(file)}, f"Exported {output.ref(found)} to {file}{sealed}")


@with_remote
def copy(
    remote: Remote,
    model: Model,
    to: Annotated[str, typer.Option(metavar="URL", help="The server to copy it to.")],
    to_token: Annotated[
        str | None,
        typer.Option(envvar="MODELBAY_TO_TOKEN", help="That server's token. --token is never sent."),
    ] = None,
    to_ca_file: Annotated[
        Path | None,
        typer.Option(envvar="MODELBAY_TO_CA_FILE", help="PEM file of certificates to trust for that server."),
    ] = None,
    reason: Reason = None,
) -> None:
    """Copy a version to another server, with its digest, distro and metadata."""
    with output.bar(f"Copying {model}", in_bytes=True) as update:
        found = remote.client.copy_model(
            model, to, token=to_token, ca_file=to_ca_file, progress=update, reason=reason
        )
    output.warn(found["warnings"])
    ref = output.ref(found)
    there = urls.without_password(to)
    outcome = f"Copied {ref} to {there}" if found["copied"] else f"{ref} is already on {there}"
    remote.show(found, f"{outcome} ({found['digest'][:19]})")


@with_remote
def models(
    remote: Remote,
    name: Annotated[
        str | None, typer.Argument(help="List only this model's versions.", autocompletion=completing.names)
    ] = None,
) -> None:
    """List the versions in the registry."""
    found = remote.client.models(name)
    columns = ["NAME", "VERSION", "IMPL", "SIZE", "CREATED", "DIGEST"]
    rows = [
        [
            version["name"],
            version["version"],
            version["impl"] + (" (sealed)" if version["sealed"] else ""),
            output.size(version["size"]),
            version["created"][:19],
            version["digest"][:19],
        ]
        for version in found
    ]
    if any(version.get("metadata") for version in found):  # An older server gives none.
        columns.append("METADATA")
        for row, version in zip(rows, found, strict=True):
            row.append(_summary(version["metadata"]))
    remote.show({"models": found}, lambda: output.table(columns, rows))


def _summary(metadata: dict[str, Any]) -> str:
    text = " ".join(f"{key}={_as_text(value)}" for key, value in metadata.items())
    return text if len(text) <= _MAX_SUMMARY_LENGTH else text[: _MAX_SUMMARY_LENGTH - 3] + "..."


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@with_remote
def metadata_(
    remote: Remote,
    model: Model,
    changes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Keys to set, such as run=a7. KEY=null removes one."),
    ] = None,
    reason: Reason = None,
) -> None:
    """Show or edit a version's metadata, such as its run, commit and scores."""
    if changes:
        found = remote.client.set_metadata(model, parse_metadata(changes), reason=reason)
    else:
        found = remote.client.model(model)
    metadata = found.get("metadata", {})
    content = {"name": found["name"], "version": found["version"], "metadata": metadata}
    if metadata:
        rows = [(key, _as_text(value)) for key, value in metadata.items()]
        remote.show(content, lambda: output.table(("KEY", "VALUE"), rows))
    else:
        remote.show(content, f"{output.ref(found)} has no metadata")


@with_remote
def verify(
    remote: Remote,
    model: Annotated[
        str | None,
        typer.Argument(
            help="The name[:version] to check. Default: every version.", autocompletion=completing.versions
        ),
    ] = None,
) -> None:
    """Check stored files against the hashes recorded at import."""
    found = [remote.client.model(model)] if model else remote.client.models()
    results = [{"model": ref, "error": _verification_error(remote, ref)} for ref in map(output.ref, found)]
    rows = [(result["model"], result["error"] or "ok") for result in results]
    remote.show({"results": results}, lambda: output.table(("MODEL", "RESULT"), rows))
    if damaged := [str(result["model"]) for result in results if result["error"]]:
        raise ModelbayError("digest_mismatch", f"damaged: {', '.join(damaged)}")


def _verification_error(remote: Remote, ref: str) -> str | None:
    try:
        remote.client.verify(ref)
    except ModelbayError as error:
        if error.code != "digest_mismatch":
            raise
        return error.message
    return None


@with_remote
def rm(remote: Remote, model: Model, reason: Reason = None) -> None:
    """Delete a version."""
    found = remote.client.delete_model(model, reason=reason)
    remote.show(found, f"Deleted {output.ref(found)}")


@with_remote
def prune(
    remote: Remote,
    name: Annotated[str, typer.Argument(help="A model's name.", autocompletion=completing.names)],
    keep: Annotated[int, typer.Option(help="Number of most recently added versions to keep.")],
    reason: Reason = None,
) -> None:
    """Delete a model's older versions, except those that backends need."""
    result = remote.client.prune(name, keep=keep, reason=reason)
    deleted, kept = (
        ", ".join(version["version"] for version in result[key]) or "none" for key in ("deleted", "kept")
    )
    remote.show(result, f"Deleted: {deleted}. Kept: {kept}.")


@with_remote
def distro(
    remote: Remote,
    model: Model,
    threshold: Annotated[
        list[str] | None,
        typer.Option(
            help="Minimum score: a number, one per label (0.5,0.8), LABEL=NUMBER, or null to clear."
        ),
    ] = None,
    mapping: Annotated[
        list[str] | None,
        typer.Option(
            help="New names for the labels: one per label (bad,good), LABEL=NAME, or null to clear."
        ),
    ] = None,
    reason: Reason = None,
) -> None:
    """Show or set a version's score threshold and label mapping. Built-in classifiers apply them at once."""
    changes = {
        key: _parse_per_label(texts)
        for key, texts in (("threshold", threshold), ("mapping", mapping))
        if texts
    }
    if changes:
        backends = remote.client.backends()  # First, so that nothing fails once the change is saved.
        found = remote.client.set_distro(model, reason=reason, **changes)
        output.warn(_ignored_by(backends, found))
    else:
        found = remote.client.model(model)
    labels = found["labels"]
    content = {key: found[key] for key in ("name", "version", "disthash", "labels", "threshold", "mapping")}
    if labels:
        rows = zip(labels, found["threshold"] or ["-"] * len(labels), found["mapping"] or labels, strict=True)
        remote.show(content, lambda: output.table(("LABEL", "THRESHOLD", "MAPPING"), rows))
    else:
        shown = "not set" if found["threshold"] is None else found["threshold"]
        text = f"{output.ref(found)} has no labels; its threshold is {shown}"
        remote.show(content, text)


def _ignored_by(backends: list[dict[str, Any]], version: dict[str, Any]) -> list[str]:
    return [
        f'this changes no answer of "{backend["id"]}", unless the bundle\'s own code reads context.threshold '
        "or context.mapping"
        for backend in backends
        if output.ref(backend["model"]) == output.ref(version) and backend.get("applies_distro") is False
    ]


def _parse_per_label(texts: list[str]) -> Any:
    """Parse --threshold or --mapping into one value, a list in label order, or a dict by label."""
    if len(texts) == 1 and not isinstance(value := parse_value(texts[0]), str):
        return value
    parts = [part.strip() for text in texts for part in text.split(",")]
    if len(parts) == 1 and re.fullmatch(r"\.\d+", parts[0]):
        return float(parts[0])
    if all("=" in part for part in parts):
        return parse_pairs(parts, str)
    return parse_pairs(texts, str) if any("=" in text for text in texts) else parts  # Labels may hold commas.


@with_remote
def plugins(remote: Remote) -> None:
    """List the server's runtimes, devices and metrics."""
    found = remote.client.plugins()
    rows = [
        (kind.removesuffix("s"), plugin["name"], "yes" if plugin["available"] else f"no: {plugin['reason']}")
        for kind in ("runtimes", "devices", "metrics")
        for plugin in found.get(kind, ())
    ]
    remote.show(found, lambda: output.table(("KIND", "NAME", "AVAILABLE"), rows))


COMMANDS: dict[str, Command] = {
    "import": import_,
    "export": export,
    "copy": copy,
    "models": models,
    "verify": verify,
    "rm": rm,
    "prune": prune,
    "distro": distro,
    "metadata": metadata_,
    "plugins": plugins,
}
