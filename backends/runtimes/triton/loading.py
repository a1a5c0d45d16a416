"""Import a model as Triton does, complete its config, and initialise it."""

import functools
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from backends.errors import BundleError
from backends.plugins.bundle_code import make_importable
from backends.plugins.context import Context
from backends.plugins.runner import Runner
from backends.runtimes.triton.api.model_config import ModelConfig
from backends.runtimes.triton.codec import Codec
from backends.runtimes.triton.decoupled import DecoupledRunner
from backends.runtimes.triton.folder import CLASS_NAME, PythonModelFolder
from backends.runtimes.triton.importable import triton_python_backend_utils as utils
from backends.runtimes.triton.model import Model
from backends.runtimes.triton.runner import TritonRunner
from backends.runtimes.triton.version_advice import advising_on_versions
from backends.triton_folders import config as configs
from backends.triton_folders import layout, support
from backends.triton_folders.config import Config
from backends.triton_folders.signature import protocol_hints

T = TypeVar("T")

_COMPLETED_KEYS = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")
"""Triton takes only these from `auto_complete_config`."""
_READY_POLL_SECONDS = 0.1


def load(folder: PythonModelFolder, context: Context) -> Runner:
    config = configs.completed(
        folder.config or configs.parse(""), name=context._model_name, backend="python", device=context.device
    )
    repository = _model_repository(folder, context.scratch)
    _prepare_imports(repository, folder.version)
    thread = ThreadPoolExecutor(1, "model")

    def run(function: Callable[[], T]) -> T:
        """On the thread that will call `execute`, which must find what the model keeps for each thread."""
        with advising_on_versions():
            return thread.submit(function).result() if configs.is_decoupled(config) else function()

    model_class = run(functools.partial(_import_class, folder))
    config = _auto_completed(model_class, config, folder)
    hints = protocol_hints(config, folder.bundle)
    arguments = _arguments(config, repository, folder.version, context.device)
    model = Model(run(functools.partial(_initialised, model_class, arguments)))

    codec = Codec(config)
    runner = DecoupledRunner(model, codec, thread) if hints.is_decoupled else TritonRunner(model, codec)
    runner.task = context.task or runner.task
    runner.inputs = codec.signature.input_specs
    runner.outputs = codec.signature.output_specs
    runner._protocol_hints = hints
    if warnings := folder.warnings(config):
        runner.facts = {"warnings": warnings}
    return runner


def _model_repository(folder: PythonModelFolder, scratch: Path) -> Path:
    """The model's own folder, which has the version's in it. One is made of links for a flat bundle."""
    if not folder.is_flat:
        return folder.bundle.path
    repository = scratch / "triton" / folder.bundle.path.name
    repository.mkdir(parents=True)
    (repository / str(folder.version)).symlink_to(folder.bundle.path)
    if folder.config:
        (repository / layout.CONFIG).symlink_to(folder.bundle.path / layout.CONFIG)
    return repository


def _prepare_imports(repository: Path, version: int) -> None:
    sys.modules["triton_python_backend_utils"] = utils
    sys.path.append(str(Path(utils.__file__).parent))
    os.environ[utils._MODEL_DIR_VARIABLE] = str(repository / str(version))
    make_importable(repository)
    make_importable(repository / str(version))


def _import_class(folder: PythonModelFolder) -> Any:
    """The version's folder is imported as a package, so that relative imports work too."""
    module = importlib.import_module(f"{folder.version}.{folder.module_name}")
    if not hasattr(module, CLASS_NAME):
        raise BundleError(f'"{folder.model_file}" has no {CLASS_NAME}; give the model\'s class that name')
    return getattr(module, CLASS_NAME)


def _auto_completed(model_class: Any, config: Config, folder: PythonModelFolder) -> Config:
    if hasattr(model_class, "auto_complete_config"):
        returned = model_class.auto_complete_config(ModelConfig(json.dumps(config)))
        if not isinstance(returned, ModelConfig):
            raise BundleError(
                f"auto_complete_config must return the config that it is given, not {type(returned).__name__}"
            )
        changed = returned.as_dict()
        config = configs.from_dict(config | {key: changed[key] for key in _COMPLETED_KEYS if key in changed})
        support.refuse_unsupported(config, folder.files)
    if not folder.config and not (config["input"] or config["output"]):
        raise BundleError(
            f"the model declares no inputs or outputs; import the folder that has its {layout.CONFIG}, "
            "or give its class an auto_complete_config"
        )
    return config


def _arguments(config: Config, repository: Path, version: int, device: str) -> dict[str, str]:
    """What `initialize` is told."""
    group = config["instance_group"][0]
    kind = "CPU" if device == "cpu" else "GPU"
    if kind == "GPU" and group["kind"] == "KIND_MODEL":
        kind = "MODEL"
    return {
        "model_config": json.dumps(config),
        "model_instance_kind": kind,
        "model_instance_name": f"{group['name']}_0",
        "model_instance_device_id": device.partition(":")[2] or "0",
        "model_repository": str(repository),
        "model_version": str(version),
        "model_name": config["name"],
    }


def _initialised(model_class: Any, arguments: dict[str, str]) -> Any:
    """Make the model's object, and wait until it says that it is ready. `load_timeout` bounds that."""
    instance = model_class()
    if not callable(getattr(instance, "execute", None)):
        raise BundleError(f"{CLASS_NAME} needs a method `execute(self, requests)`")
    if hasattr(instance, "initialize"):
        instance.initialize(arguments)
    is_ready = getattr(instance, "is_ready", None)
    if callable(is_ready) and not is_ready():
        print("Waiting for the model's is_ready() to return True", file=sys.stderr)
        while not is_ready():
            time.sleep(_READY_POLL_SECONDS)
    return instance
