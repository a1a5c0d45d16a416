"""Helpers for commands that need no server. They import its code late, which keeps other commands quick."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serving.cli import output
from serving.errors import ModelbayError
from serving.load_warnings import load_warnings

if TYPE_CHECKING:
    from serving import schemas
    from serving.management import Management
    from settings.server import ServerSettings


_OFFLINE_VARIABLES = (
    "MODELBAY_ENVIRONMENTS",
    "MODELBAY_BUILD_ENVIRONMENTS",
    "MODELBAY_RUNTIMES",
    "MODELBAY_IDENTITY",
    "MODELBAY_MEMORY_FOLDER",
    "MODELBAY_MAX_IMAGE_PIXELS",
    "MODELBAY_MAX_AUDIO_SECONDS",
)


Config = Annotated[Path | None, typer.Option(envvar="MODELBAY_CONFIG", help="A YAML settings file.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn any exception into a `ModelbayError`, which the command prints without a traceback."""
    from serving.translation import translate

    try:
        yield
    except Exception as error:
        raise translate(error) from None


@contextmanager
def file_errors() -> Iterator[None]:
    """Like `plain_errors`, but report an OSError as invalid input: the files are the user's own."""
    with plain_errors():
        try:
            yield
        except OSError as error:
            cause = f"{error.filename or 'cannot go on'}: {error.strerror or error}"
            raise ModelbayError("invalid_input", cause) from None


def server_settings(config: Path | None, *variables: str, **flags: Any) -> "ServerSettings":
    """Load the settings from `config`, the named environment variables and `flags`.

    The command does not listen, so a random token stands in for the one that the file's host may require.
    """
    from settings.loading import load_settings

    given = {name: os.environ.get(name, "") for name in variables}
    return load_settings(config, given, flags | {"token": secrets.token_hex()})


@contextmanager
def loaded(
    source: str, settings: dict[str, Any], config: Path | None
) -> "Iterator[tuple[Management, schemas.Backend]]":
    """Run `source` as a backend in a temporary storage folder. Yield the service and the backend's status."""
    from serving import importer, logs
    from serving.management import embedded

    logs.configure("text", "critical")
    with plain_errors(), tempfile.TemporaryDirectory(prefix="modelbay-") as folder:
        local_settings = server_settings(config, *_OFFLINE_VARIABLES, storage=folder).model_copy(
            update={"cluster": None}
        )
        with embedded(local_settings) as management:
            with management.staged(source) as bundle:
                output.warn(importer.warnings_of(bundle))
                version, _ = management.registry.add(bundle, bundle.name or "model")
            with output.bar(f"Loading {version.manifest.name}", in_bytes=False) as update:
                update(0, None)
                status = management.start(
                    None, version.manifest.ref, None, settings | {"lazy": False}, wait=True
                )
            output.warn(load_warnings(status.facts))
            yield management, status
