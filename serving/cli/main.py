"""The `modelbay` command."""

import importlib.metadata
import io
import os
import sys
from typing import Annotated

import typer

from serving.cli import (
    audit,
    backends,
    backup,
    batch,
    bench,
    completing,
    jobs,
    keys,
    local,
    models,
    output,
    predicting,
    safeguards,
    status,
)
from serving.cli.apply import command as apply
from serving.cli.init import scaffold
from serving.errors import ModelbayError


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"modelbay {importlib.metadata.version('modelbay')}")
        raise typer.Exit


def build() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback(context_settings={"help_option_names": ["-h", "--help"]})
    def modelbay(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
        ] = False,
    ) -> None:
        """Push a model over HTTP, serve it, and switch versions without losing a request."""

    panels = {
        "On this machine": [local, scaffold],
        "Models": [models],
        "Backends": [backends, apply, safeguards, status, predicting, jobs, batch, bench],
        "Teams": [keys, audit],
        "Backups": [backup],
    }
    for panel, modules in panels.items():
        for module in modules:
            for name, command in module.COMMANDS.items():
                app.command(name, rich_help_panel=panel)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get("_MODELBAY_COMPLETE") == "complete_bash":
        return completing.for_bash(lambda: build()(prog_name="modelbay"))
    try:
        sys.exit(build()(prog_name="modelbay", standalone_mode=False))
    except ModelbayError as error:
        output.error(error.message)
        sys.exit(1)
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)
    except typer.TyperException as error:  # A mistake on the command line.
        if message := error.format_message():
            output.error(f"{message} (see --help)")
        sys.exit(2)
