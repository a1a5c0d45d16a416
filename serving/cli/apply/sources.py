"""Learn what each `source` holds, by staging it on this machine as a server's import would."""

import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack

import msgspec

from serving import logs
from serving.cli import offline, output
from serving.cli.apply.targets import Source
from serving.client import urls
from serving.errors import ModelbayError
from serving.management import Management, embedded
from settings.apply_file import WantedBackend


def inspect_sources(wanted: Sequence[WantedBackend], stored_everywhere: Collection[str]) -> dict[str, Source]:
    """By backend. A pinned source is not opened if every server has its digest, or if it is sealed."""
    sources = {}
    staged: dict[str, Source] = {}
    with ExitStack() as stack:
        management = None
        for backend in wanted:
            location, pinned = backend.source, backend.digest
            if location is None:
                continue
            if pinned and (pinned in stored_everywhere or _is_sealed(location)):
                sources[backend.id] = Source(location, pinned)
                continue
            if location not in staged:
                management = management or _scratch_service(stack)
                staged[location] = _stage(management, backend.id, location)
            source = sources[backend.id] = staged[location]
            if pinned not in (None, source.digest):
                message = (
                    f"{backend.id}: {source.shown} has the digest {source.digest}, not the pinned {pinned}"
                )
                raise ModelbayError("digest_mismatch", message)
    return sources


def _scratch_service(stack: ExitStack) -> Management:
    logs.configure("text", "critical")
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="modelbay-"))
    settings = offline.server_settings(None, "MODELBAY_IDENTITY", "MODELBAY_MEMORY_FOLDER", storage=folder)
    return stack.enter_context(embedded(settings))


def _stage(management: Management, id: str, location: str) -> Source:
    try:
        with offline.file_errors(), output.bar(f"Reading {urls.shown(location)}", in_bytes=False) as update:
            update(0, None)
            with management.staged(location) as bundle:
                distro = msgspec.json.decode(msgspec.json.encode(bundle.distro)) or {}
                return Source(location, bundle.digest, bundle.name or id, bundle.version, distro)
    except ModelbayError as error:
        hint = "; pin its `digest`, and it need not be opened here" if _is_sealed(location) else ""
        raise ModelbayError(error.code, f"{id}: {error}{hint}") from None


def _is_sealed(location: str) -> bool:
    return urls.shown(location).lower().endswith(".age")
