"""Find the file and the config of an ONNX or TorchScript model, in a bundle that may be a Triton folder.

A folder with one such file is also a plain bundle, which loads without its config. So there a fault of the
config is only a warning, and the config never changes which file is served.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from backends.errors import BundleError
from backends.plugins.base import Bundle, ImportDefaults
from backends.triton_folders import layout, support
from backends.triton_folders.config import Config, is_decoupled, read, served_version

_LAST_RESORT = -100


@dataclass(frozen=True)
class ModelFolder:
    file: str
    version: int | None = None
    config: Config | None = None
    """None if there is none, or if it cannot be used."""
    is_plain_bundle: bool = True
    """Whether the runtime finds the file without Triton's rules."""
    warnings: Sequence[str] = ()

    def import_defaults(self) -> ImportDefaults:
        version = None if self.version is None else str(self.version)
        settings = support.default_settings(self.config)
        if self.is_plain_bundle:
            # Scripts rely on how a plain bundle is named and numbered, and a short queue refuses long lists.
            settings.pop("max_queue", None)
            return ImportDefaults(version_alias=version, settings=settings)
        name = self.config["name"] if self.config else ""
        return ImportDefaults(name=name or None, version=version, version_alias=version, settings=settings)


def find(bundle: Bundle, backend: str, pick: Callable[[Bundle], str]) -> ModelFolder:
    """`backend` is Triton's name for the runtime, and `pick` its way to choose a plain bundle's file."""
    if not layout.is_model_folder(bundle.files):
        return ModelFolder(pick(bundle))
    try:
        file = pick(bundle)
    except BundleError:
        if bundle.options.get("file"):
            raise
        config = _supported_config(bundle, backend)
        file = served_file(bundle, config, backend)
        return ModelFolder(file, _version_of(file), config, False, _warnings(config, bundle))
    try:
        config = _supported_config(bundle, backend)
        wanted = served_file(bundle, config, backend) if config and not bundle.options.get("file") else file
        if wanted != file:
            raise BundleError(
                f'{layout.CONFIG} asks for "{wanted}", but "{file}" is served; set options.file to choose'
            )
    except BundleError as error:
        return ModelFolder(file, _version_of(file), warnings=[unused_config(error)])
    return ModelFolder(file, _version_of(file), config, warnings=_warnings(config, bundle))


def requirements(bundle: Bundle, backend: str, pick: Callable[[Bundle], str]) -> list[str]:
    """What reading the config needs. A plain bundle gets nothing that could clash with its own pins."""
    if layout.CONFIG not in bundle.files or find(bundle, backend, pick).is_plain_bundle:
        return []
    return ["modelbay[triton]"]


def unused_config(reason: Exception) -> str:
    return f"the model is served without its config: {reason}"


def served_file(bundle: Bundle, config: Config | None, backend: str) -> str:
    """The file that Triton would load."""
    name = (config and config["default_model_filename"]) or layout.MODEL_FILES[backend]
    path = f"{served_version(config, bundle.files)}/{name}"
    for file in (path, f"{path}/model.onnx"):  # An ONNX model with its weights beside it is a folder.
        if file in bundle.files:
            return file
    raise BundleError(
        f'"{path}" is missing; rename the model file, or name it in {layout.CONFIG} as default_model_filename'
    )


def backend_of(bundle: Bundle) -> str | None:
    """The backend that the config names, if the config can be read and that backend's file is there."""
    return _backend_and_file(bundle)[0]


def priority(bundle: Bundle, backend: str, *, has_plain_file: bool) -> int:
    """A runtime's priority. The config settles a tie of ONNX and TorchScript, and outranks nothing else."""
    if not has_plain_file:
        return _LAST_RESORT
    named, file = _backend_and_file(bundle)
    return -1 if named != backend and file.endswith((".onnx", ".pt")) else 0


def _backend_and_file(bundle: Bundle) -> tuple[str | None, str]:
    try:
        config = read(bundle) if layout.is_model_folder(bundle.files) else None
        if config and config["backend"] in layout.MODEL_FILES:
            return config["backend"], served_file(bundle, config, config["backend"])
    except BundleError:  # `find` reports it.
        pass
    return None, ""


def _supported_config(bundle: Bundle, backend: str) -> Config | None:
    config = read(bundle)
    support.refuse_unsupported(config, bundle.files)
    if config and config["backend"] not in ("", backend):
        raise BundleError(
            f'{layout.CONFIG} is for the backend "{config["backend"]}", but the model file is for '
            f'"{backend}"; correct `backend`, or add that backend\'s file'
        )
    return config


def _warnings(config: Config | None, bundle: Bundle) -> list[str]:
    if config is None:
        return []
    ignored = [f"parameters.{key}" for key in config["parameters"]]
    if is_decoupled(config):
        ignored.append("model_transaction_policy")
    return support.warnings(config, bundle.files, ignored)


def _version_of(file: str) -> int | None:
    return max(layout.versions([file]), default=None)
