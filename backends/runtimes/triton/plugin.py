"""Triton's Python models, unchanged."""

from collections.abc import Collection
from dataclasses import dataclass

from backends.errors import BundleError
from backends.plugins.base import Bundle, ImportDefaults, Runtime
from backends.plugins.bundle_imports import ml_libraries
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner
from backends.runtimes.triton.folder import PythonModelFolder
from backends.triton_folders import config as configs
from backends.triton_folders import support


@dataclass
class TritonOptions:
    """There are none: a model's parameters are in its config.pbtxt."""


class Triton(Runtime):
    name = "triton"
    modules = ("tritonclient",)
    install = "modelbay[triton]"
    options = TritonOptions
    priority = 10  # The model files beside it are its own to open.

    def recognise(self, bundle: Bundle) -> bool:
        try:
            config = configs.read(bundle)
        except BundleError:  # `check` reports it, if the files are this runtime's.
            config = None
        if config and config["backend"]:
            return bool(config["backend"] == "python")
        return PythonModelFolder.of(bundle, config).defines_model()

    def priority_for(self, bundle: Bundle) -> int:
        """With a handler.py or with options, it may be what is left of a model that has been ported."""
        return -20 if "handler.py" in bundle.files or bundle.options else self.priority

    def check(self, bundle: Bundle) -> None:
        _folder(bundle).check()

    def import_defaults(self, bundle: Bundle) -> ImportDefaults:
        folder = _folder(bundle)
        config = folder.config
        settings = support.default_settings(config)
        # Otherwise the limit is on one request's rows, and says nothing of how many a worker may hold.
        if config and ("dynamic_batching" not in config or configs.is_decoupled(config)):
            settings.pop("max_batch_size", None)
        return ImportDefaults(
            name=(config and config["name"]) or None,
            version=None if folder.is_flat else str(folder.version),
            version_alias=str(folder.version),
            settings=settings,
        )

    def libraries(self, bundle: Bundle) -> Collection[str]:
        return ml_libraries(bundle, _folder(bundle).sources())

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.triton.loading import load

        return load(_folder(bundle), context)


def _folder(bundle: Bundle) -> PythonModelFolder:
    return PythonModelFolder.of(bundle, configs.read(bundle))


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Triton()]
