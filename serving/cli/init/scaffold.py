"""The command that turns a folder into a bundle."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from serving.cli import output
from serving.cli.offline import Config, file_errors
from serving.cli.options import Command, JsonFlag
from serving.errors import ModelbayError


def init(
    folder: Annotated[
        Path, typer.Argument(help="The folder to turn into a bundle. It is created if it does not exist.")
    ] = Path(),
    environment: Annotated[
        str | None, typer.Option(help="Python environment to load the model in, from `environments`.")
    ] = None,
    config: Config = None,
    json: JsonFlag = False,
) -> None:
    """Try to load the model in a folder, and write a commented model.yaml, and handler.py if of use."""
    from serving.cli.init import drafts, pictures, survey

    with file_errors():
        if folder.is_file():
            raise ModelbayError("invalid_input", f"{folder} is a file; put it in a folder, and name that")
        folder.mkdir(parents=True, exist_ok=True)
        names = survey.metadata_names(folder)
        kept = [name for name in (*names, "handler.py") if (folder / name).exists()]
        needs_metadata = bool(names) and not set(names) & set(kept)
        if not needs_metadata and "handler.py" in kept:
            raise ModelbayError("invalid_input", f"{folder} already has {' and '.join(kept)}")
        found = survey.survey(folder, {"environment": environment}, config)
        missing = {}
        if needs_metadata:
            missing[names[0]] = drafts.model_yaml
        needs_no_handler = found.is_foreign or (needs_metadata and pictures.needs_no_handler(found))
        if "handler.py" not in kept and not needs_no_handler:
            missing["handler.py"] = drafts.handler
        if found.needs_structure:
            missing["model.py"] = drafts.structure
        if not missing:
            raise ModelbayError(
                "invalid_input",
                f"{folder} already has {kept[0] if kept else 'model.yaml'}, and needs no handler.py",
            )
        for name, draft in missing.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(draft(found))
    if json:
        return output.as_json({"written": [*missing], "impl": found.impl, "problem": found.problem})
    listed = " and ".join(", ".join(missing).rsplit(", ", 1))
    output.say(f"Wrote {listed} ({found.impl or 'no runtime yet'})")
    if found.needs_model:
        output.note(
            "No runtime knows these files, so handler.py has to load them. So far it only echoes its input."
        )
    if advice := pictures.advice(found, is_drafted=needs_metadata):
        output.note(advice)
    if found.problem:
        output.note(f"It does not load yet: {found.problem}")
    pronoun = "it" if len(missing) == 1 else "them"
    return output.say(f"Edit {pronoun}, then run: modelbay check {shlex.quote(str(folder))}")


COMMANDS: dict[str, Command] = {"init": init}
