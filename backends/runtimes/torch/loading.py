"""Tell the forms of PyTorch model apart, and load each."""

import zipfile
from pathlib import Path

import torch

from backends.errors import BundleError
from backends.plugins.bundle_code import make_importable
from backends.plugins.context import Context
from backends.runtimes.torch import graphs
from backends.runtimes.torch.modules import ModuleRunner
from backends.runtimes.torch.runner import TorchRunner
from backends.runtimes.torch.weights import load_weights, read_checkpoint, refuse_unregistered_layers


def load(file: Path, context: Context) -> TorchRunner:
    torch.set_num_threads(context.threads)
    contents = _zip_contents(file)
    if contents & {"archive_format", "serialized_exported_program.json"}:
        from backends.runtimes.torch.exported import ExportedRunner

        return ExportedRunner(file, context)
    if "constants.pkl" in contents:
        return _scripted(file, context)
    make_importable(context.path)  # A pickle names its classes by module.
    structure = context.module("model")
    checkpoint = read_checkpoint(file, structure, allow_pickle=context.options["allow_pickle"])
    if isinstance(checkpoint, torch.nn.Module):
        return ModuleRunner(
            checkpoint.module if isinstance(checkpoint, torch.nn.DataParallel) else checkpoint, context
        )
    build = getattr(structure, "build_structure", None)
    if build is None:
        raise BundleError(
            "the file holds only weights, so model.py must define build_structure(), which returns the module"
        )
    model = build()
    if not isinstance(model, torch.nn.Module):
        raise BundleError(f"build_structure() must return a torch.nn.Module, not {type(model).__name__}")
    partial = context.options["partial_weights"]
    load_weights(model, checkpoint, key=context.options["weights_key"], partial=partial)
    refuse_unregistered_layers(model, build, partial=partial)
    return ModuleRunner(model, context)


def _zip_contents(file: Path) -> set[str]:
    if file.suffix == ".safetensors" or not zipfile.is_zipfile(file):
        return set()
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2] or name for name in archive.namelist()}


def _scripted(file: Path, context: Context) -> TorchRunner:
    if not hasattr(getattr(torch, "jit", None), "load"):
        raise BundleError(
            f'"{file.name}" is TorchScript, which torch {torch.__version__} cannot load: torch.jit.load is '
            "gone from 2.16 on. Save the model with torch.export.save instead, or pip install 'torch<2.16' "
            "where the workers run"
        )
    model = torch.jit.load(file, map_location=context.device)
    if not context.options["allow_training_mode"] and hasattr(model, "forward"):
        graphs.refuse_training_mode(graphs.script_calls(model))
    return ModuleRunner(model, context)
