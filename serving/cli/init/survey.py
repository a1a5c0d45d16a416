"""Find out what a folder holds, by loading it where that works."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from backends.errors import BundleError, Unrecognised
from backends.messages import Item
from backends.plugins.catalog import Catalog
from backends.triton_folders import layout
from serving import schemas
from serving.cli.offline import loaded
from serving.client.sources import files_in
from serving.errors import ModelbayError
from serving.examples import file_for, input_for
from serving.pool.request import Request
from storage import aiserving, metadata, torchserve
from storage.errors import InvalidValue
from storage.names import is_junk, name_from_file

FOREIGN_IMPLS = ("triton", "torchserve")
"""The runtimes of other servers' own code, which use no labels, distro or options."""

_MAX_VALUES = 64
_NO_STRUCTURE = "model.py must build the module that the weights belong to"


@dataclass
class Survey:
    """What `modelbay init` found out about a folder. `survey` fills it in, and `drafts` reads it."""

    name: str
    files: list[str]
    impl: str = ""
    options: tuple[str, ...] = ()
    needs_model: bool = False
    """No runtime knows the files, so the handler has to load them."""
    problem: str | None = None
    status: schemas.Backend | None = None
    example: Any = None
    """An input that the model has answered."""
    needs_structure: bool = False
    """There are PyTorch weights, but no code to put them in."""

    @property
    def is_foreign(self) -> bool:
        """Whether it is another server's model, which a handler.py would only get in the way of."""
        has_config = layout.CONFIG in self.files and layout.is_model_folder(self.files)
        return self.impl in FOREIGN_IMPLS or (has_config and not self.needs_model)


def metadata_names(folder: Path) -> list[str]:
    """The names that our metadata may have. A TorchServe archive's own model.yaml takes one."""
    present = [name for name in (torchserve.MANIFEST, *metadata.FILE_NAMES) if (folder / name).is_file()]
    return [name for name in metadata.FILE_NAMES if not torchserve.is_archives_own(folder, present, name)]


def survey(folder: Path, settings: dict[str, Any], config: Path | None) -> Survey:
    files = [file for file in files_in(folder) if not is_junk(file)]
    found = Survey(name_from_file(f"{folder.resolve().name}/") or "model", files)
    catalog = Catalog()
    try:
        own = next((metadata.read(folder / name) for name in metadata_names(folder) if name in files), None)
    except InvalidValue as error:
        raise ModelbayError("invalid_bundle", f"model.yaml: {error}") from None
    if not own and aiserving.is_bundle(folder, files):
        raise ModelbayError("invalid_input", f"{folder} is an AI-Serving bundle, which is served as it is")
    if models := layout.model_names(files):
        raise ModelbayError(
            "invalid_input",
            f"{folder} is a Triton model repository, which is served as it is; to give a model a model.yaml, "
            f"name its folder, such as {folder / models[0]}",
        )
    declared = (own or metadata.Metadata()).declared
    try:
        found.impl, _ = catalog.identify(folder, files, declared.impl, declared.options)
    except BundleError as error:
        if isinstance(error, Unrecognised) and any(file.endswith(".safetensors") for file in files):
            return dataclasses.replace(found, impl="torch", needs_structure=True, problem=_NO_STRUCTURE)
        if (isinstance(error, Unrecognised) or declared.impl == "python") and "handler.py" not in files:
            return dataclasses.replace(found, impl="python", needs_model=True)
        # Else the load says what is wrong, if anything is: an adapter gets its base only on the way there.
    try:
        _try_loading(found, folder, settings, config)
    except ModelbayError as error:
        found.problem = error.message
        found.needs_structure = "build_structure()" in error.message and "model.py" not in files
    if found.impl and (options := catalog.runtime(found.impl).options):
        found.options = tuple(field.name for field in dataclasses.fields(options))
    return found


def _try_loading(found: Survey, folder: Path, settings: dict[str, Any], config: Path | None) -> None:
    """Load the folder and send it a made-up input, recording in `found` what worked."""
    with loaded(str(folder.absolute()), settings, config) as (management, status):
        found.status = status
        [version] = management.registry.versions()
        found.impl = version.manifest.declared.impl
        if found.is_foreign:  # Its own files may name it, and its clients know it by that name.
            found.name = version.manifest.name
        if not file_for(status) and status.task != "text-generation":  # Generation may take minutes.
            example = input_for(status, _MAX_VALUES)
            with suppress(ModelbayError):
                management.predict(status.id, Request("init", [Item(msgspec.json.encode(example), True)]))
                found.example = example
