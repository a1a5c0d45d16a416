"""PyTorch models: exported programs, TorchScript, a structure with its weights, or a pickled module."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.options import InputOption
from backends.plugins.runner import Runner, TensorOptions

SUFFIXES = (".pt2", ".pt", ".pth", ".ckpt", ".torchscript", ".ts", ".jit")
WEIGHTS_SUFFIXES = (".safetensors", ".pth.tar", "pytorch_model.bin")


@dataclass(kw_only=True)
class TorchOptions(TensorOptions):
    allow_pickle: bool = False
    allow_training_mode: bool = False
    partial_weights: bool = False
    weights_key: str | None = None
    inputs: dict[str, InputOption] = field(default_factory=dict)


def model_file(bundle: Bundle) -> str:
    return bundle.pick(*SUFFIXES, *(WEIGHTS_SUFFIXES if "model.py" in bundle.files else ()))


class Torch(Runtime):
    name = "torch"
    aliases = ("pytorch",)
    variants = ("structureSplit", "structureEmbed")
    modules = ("torch",)
    install = "modelbay[cpu]"
    options = TorchOptions

    def recognise(self, bundle: Bundle) -> bool:
        if folder.is_for_transformers(bundle):  # Its optimizer.pt and the like are no models.
            return False
        return bool(
            bundle.having(*SUFFIXES) or ("model.py" in bundle.files and bundle.having(*WEIGHTS_SUFFIXES))
        )

    def check(self, bundle: Bundle) -> None:
        name = model_file(bundle)
        if bundle.head(name, 4) == b"PK\3\4" and not zipfile.is_zipfile(bundle.path / name):
            raise BundleError(f'"{name}" is cut short; copy it again')

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        return ["torch", "safetensors"]  # Not the whole extra, which would bind the bundle's transformers.

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.torch.loading import load

        return load(bundle.path / model_file(bundle), context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Torch()]
