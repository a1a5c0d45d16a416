"""PyTorch models: exported programs, TorchScript, a structure with its weights, or a pickled module."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle, ImportDefaults, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.options import InputOption
from backends.plugins.runner import Runner, TensorOptions
from backends.triton_folders import model_folder

SUFFIXES = (".pt2", ".pt", ".pth", ".ckpt", ".torchscript", ".ts", ".jit")
WEIGHTS_SUFFIXES = (".safetensors", ".pth.tar", "pytorch_model.bin")
_TRITON_BACKEND = "pytorch"


@dataclass(kw_only=True)
class TorchOptions(TensorOptions):
    allow_pickle: bool = False
    allow_training_mode: bool = False
    partial_weights: bool = False
    weights_key: str | None = None
    inputs: dict[str, InputOption] = field(default_factory=dict)


def model_file(bundle: Bundle) -> str:
    return bundle.pick(*SUFFIXES, *(WEIGHTS_SUFFIXES if "model.py" in bundle.files else ()))


def _has_model(bundle: Bundle) -> bool:
    if folder.is_for_transformers(bundle):  # Its optimizer.pt and the like are no models.
        return False
    return bool(bundle.having(*SUFFIXES) or ("model.py" in bundle.files and bundle.having(*WEIGHTS_SUFFIXES)))


def _find_model(bundle: Bundle) -> model_folder.ModelFolder:
    return model_folder.find(bundle, _TRITON_BACKEND, model_file)


class Torch(Runtime):
    name = "torch"
    _base_memory = 400 << 20
    aliases = ("pytorch",)
    variants = ("structureSplit", "structureEmbed")
    modules = ("torch",)
    install = "modelbay[cpu]"
    options = TorchOptions

    def recognise(self, bundle: Bundle) -> bool:
        return _has_model(bundle) or model_folder.backend_of(bundle) == _TRITON_BACKEND

    def priority_for(self, bundle: Bundle) -> int:
        return model_folder.priority(bundle, _TRITON_BACKEND, has_plain_file=_has_model(bundle))

    def check(self, bundle: Bundle) -> None:
        name = _find_model(bundle).file
        if bundle.head(name, 4) == b"PK\3\4" and not zipfile.is_zipfile(bundle.path / name):
            raise BundleError(f'"{name}" is cut short; copy it again')

    def import_defaults(self, bundle: Bundle) -> ImportDefaults:
        return _find_model(bundle).import_defaults()

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        # Not the whole extra, which would bind the bundle's transformers.
        return ["torch", "safetensors", *model_folder.requirements(bundle, _TRITON_BACKEND, model_file)]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.torch.loading import load
        from backends.runtimes.torch.triton_config import bind
        from backends.triton_folders.runner import configured

        model = _find_model(bundle)
        return configured(load(bundle.path / model.file, context), model, bundle, context, bind)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Torch()]
