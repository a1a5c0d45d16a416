"""Commands that run models on this machine. They import the server late, which keeps the others quick."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from serving.cli import output
from serving.cli.offline import Config, loaded, plain_errors, server_settings
from serving.cli.options import Command, JsonFlag, with_settings
from serving.errors import ModelbayError
from serving.memory_tuning import collecting_seldom

SOURCE_HELP = "A folder, an archive, a model file, hf:org/name\\[/file]\\[@revision], s3://... or https://..."

Identity = Annotated[Path | None, typer.Option(help="File with the secret key that decrypts sealed bundles.")]


@with_settings
def serve(
    settings: dict[str, Any],
    sources: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]...", help=SOURCE_HELP)] = None,
    host: Annotated[
        str | None,
        typer.Option(help="Address to listen on. Default: 127.0.0.1. Any but loopback needs MODELBAY_TOKEN."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="Port to listen on; 0 picks a free one. Default: 8080.")
    ] = None,
    grpc_port: Annotated[
        int | None, typer.Option(help="Also speak gRPC, on this port; 0 picks a free one. Default: off.")
    ] = None,
    storage: Annotated[
        Path | None, typer.Option(help="Folder for models and state. Default: in the user's data folder.")
    ] = None,
    config: Config = None,
    tls_certificate: Annotated[
        Path | None, typer.Option(help="Serve HTTPS with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(help="The certificate's private key, if it is in a separate file.")
    ] = None,
    path_prefix: Annotated[
        str | None, typer.Option(help="Also serve every route under this URL prefix, such as /models.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(help="Run the workers on this Ray cluster, such as ray://head:10001.")
    ] = None,
    identity: Identity = None,
    log_format: Annotated[str | None, typer.Option(help="Log format: text or json.")] = None,
    log_level: Annotated[str | None, typer.Option(help="Log level: debug, info, warning or error.")] = None,
) -> None:
    """Run the server. Each SOURCE is imported, and served under its name with the settings given.

    A SOURCE may also be a Triton repository, whose models are each served.
    """
    flags = {key: value for key, value in locals().items() if key not in ("settings", "sources", "config")}
    if settings and not sources:
        raise ModelbayError("invalid_input", f"{min(settings)} is a setting for a SOURCE, and none is given")

    with collecting_seldom():
        from serving.server import run
        from settings.backend import BackendSettings
        from settings.loading import load_settings

    with plain_errors():
        BackendSettings.parse(settings)  # A mistake should not wait for a download.
        run.serve(load_settings(config, os.environ, flags), sources or [], settings)


@with_settings
def check(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    settings: dict[str, Any],
    config: Config = None,
    json: JsonFlag = False,
) -> None:
    """Load a bundle and run its examples, with no server."""
    import msgspec

    from serving import logs

    logs.show_worker_output()
    with loaded(source, settings, config) as (management, status):
        [version] = management.registry.versions()
        manifest = version.manifest
        with management.registry.contents(manifest) as contents:
            count = len(contents.declared.examples)
    if json:
        described = {
            key: getattr(status, key)
            for key in ("model", "task", "device", "device_reason", "inputs", "outputs")
        }
        return output.as_json(msgspec.to_builtins({"ok": True, "examples": count, **described}))
    if count == 0:
        examples = "it has no examples"
    elif count == 1:
        examples = "1 example passed"
    else:
        examples = f"{count} examples passed"
    return output.say(
        f"{manifest.name} loads ({manifest.declared.impl}, {status.task}, {status.device}); {examples}"
    )


def keygen(config: Config = None, identity: Identity = None, json: JsonFlag = False) -> None:
    """Create the server's key for sealed (encrypted) bundles if it has none, and print the public key."""
    from storage import age

    with plain_errors():
        file = server_settings(config, "MODELBAY_IDENTITY", identity=identity).identity
        try:
            is_new = age.create_identity(file)
        except OSError as error:
            raise ModelbayError("invalid_input", f"cannot write {file}: {error.strerror}") from None
        key = age.public_keys(file)[0]
    if json:
        return output.as_json({"public_key": key, "identity": str(file), "created": is_new})
    output.note(
        f"{'Wrote' if is_new else 'Kept'} the secret key in {file}. Give --encrypt-to this public key:"
    )
    return output.say(key)


COMMANDS: dict[str, Command] = {"serve": serve, "check": check, "keygen": keygen}
