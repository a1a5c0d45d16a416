"""Tell whether the PyTorch and ONNX files in an MLflow folder make a model without MLflow."""

import posixpath
import zipfile

from backends.errors import BundleError
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import defines_model
from backends.runtimes.onnx.plugin import Onnx
from backends.runtimes.torch import plugin as torch

_PROGRAM_MARKS = {"archive_format", "serialized_exported_program.json", "constants.pkl"}
"""Files in the archive of an exported program or of TorchScript."""

_PICKLED_MODULE = "data/model.pth"  # Of MLflow's pytorch flavour.
_MAX_CODE_BYTES = 8 << 20


def need_mlflow(bundle: Bundle) -> bool:
    """Whether the torch or the onnx runtime would take the folder, and could not load it."""
    if defines_model(bundle.path, bundle.files):  # MLflow must not take the place of a handler's model.
        return False
    has_onnx = Onnx().recognise(bundle)
    has_torch = torch.Torch().recognise(bundle)
    if has_onnx == has_torch:
        return has_onnx
    try:
        file = bundle.pick(".onnx") if has_onnx else torch.model_file(bundle)
    except BundleError:  # There are several.
        return True
    return has_torch and not _torch_loads(bundle, file)


def _torch_loads(bundle: Bundle, file: str) -> bool:
    """A pickled module needs `allow_pickle`, which a backend may set later. Weights need a structure."""
    if bundle.options.get("allow_pickle") or file.endswith(_PICKLED_MODULE):
        return True
    if "model.py" in bundle.files and b"build_structure" in bundle.head("model.py", _MAX_CODE_BYTES):
        return True
    try:
        with zipfile.ZipFile(bundle.path / file) as archive:
            return any(posixpath.basename(name) in _PROGRAM_MARKS for name in archive.namelist())
    except zipfile.BadZipFile:
        return False
