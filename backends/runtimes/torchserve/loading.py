"""Load an archive's handler with TorchServe's own loader."""

import importlib
import importlib.util
import logging
import os
import tempfile
from pathlib import Path

import ts
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.model_loader import TsModelLoader

from backends.errors import OWN_ENVIRONMENT, BundleError
from backends.media import pictures
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import make_importable
from backends.plugins.context import Context
from backends.plugins.runner import Runner
from backends.runtimes.torchserve import archive, config, model_dir
from backends.runtimes.torchserve.runner import ContinuousRunner, HandlerRunner

_BUILT_IN_PACKAGE = "ts.torch_handler"


def load(bundle: Bundle, context: Context) -> Runner:
    found = archive.read(bundle)
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=context.scratch))
    model_dir.lay_out(bundle, found, folder)
    os.chdir(folder)
    make_importable(folder)
    pictures.limit_pillow(context.max_image_pixels)
    metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs/metrics.yaml"))
    metrics.initialize_cache()
    metrics.model_name = found.name
    _set_up_logging()

    _, colon, function = found.handler.partition(":")
    service = TsModelLoader().load(
        found.name or "model",
        str(folder),
        handler=f"{_import_handler(found)}{colon}{function}",
        gpu_id=_gpu_id(context.device),
        batch_size=config.batch_size(found),
        metrics_cache=metrics,
    )
    kind = ContinuousRunner if found.config.get("continuousBatching") is True else HandlerRunner
    runner = kind(service._entry_point, service.context)
    if warnings := config.warnings_about(found):
        runner.facts = {"warnings": warnings}
    return runner


def _set_up_logging() -> None:
    """Show the handler's own lines, as TorchServe does, but not the package's line for each metric."""
    logging.basicConfig()
    logging.getLogger().setLevel(logging.INFO)
    logging.getLogger("ts").setLevel(logging.ERROR)
    logging.getLogger("ts.metrics").setLevel(logging.CRITICAL)


def _import_handler(found: archive.Archive) -> str:
    """Returns the module's name. The loader would take a failed import inside it for a missing handler."""
    module = found.handler_module
    name = next((name for name in (module, f"{_BUILT_IN_PACKAGE}.{module}") if _exists(name)), None)
    if not name:
        raise BundleError(
            f'the handler "{found.handler[:200]}" is neither in the archive nor one of TorchServe\'s own; '
            "make the archive again with --handler FILE"
        )
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name in ("torchvision", "captum"):
            raise BundleError(
                f'the handler needs "{error.name}", which is not installed; `pip install torchvision captum` '
                f"where the workers run, or use {OWN_ENVIRONMENT}, which adds them"
            ) from None
        if error.name:
            raise BundleError(
                f'the handler imports "{error.name}", which is neither in the archive nor installed; install '
                "it where the workers run, or add it with the archiver's --requirements-file or --extra-files"
            ) from None
        raise
    return name


def _exists(module: str) -> bool:
    parent, _, name = module.rpartition(".")
    if not name or (parent and not _exists(parent)):
        return False
    return importlib.util.find_spec(module) is not None


def _gpu_id(device: str) -> int | None:
    kind, _, index = device.partition(":")
    return int(index or 0) if kind == "cuda" else None
