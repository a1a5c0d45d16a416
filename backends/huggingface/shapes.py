"""Read the shapes in a file of weights, with no ML library, as the client may have none."""

import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from backends.errors import BundleError

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.


def read_shapes(file: Path) -> dict[str, list[int]]:
    """The shape of each tensor in a .safetensors file, or in a state dict that `torch.save` wrote."""
    try:
        return _of_safetensors(file) if file.suffix == ".safetensors" else _of_state_dict(file)
    except OSError:
        raise
    except Exception:  # A damaged pickle can raise anything.
        raise BundleError(
            f"{file.name} is damaged, or only a Git LFS pointer; copy or download it again"
        ) from None


def _of_safetensors(file: Path) -> dict[str, list[int]]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length) if length <= _MAX_HEADER_BYTES else b"")
    return {name: list(entry["shape"]) for name, entry in header.items() if name != "__metadata__"}


def _of_state_dict(file: Path) -> dict[str, list[int]]:
    with zipfile.ZipFile(file) as archive:
        [index] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(index) as stream:
            return {name: list(shape) for name, shape in _ShapeUnpickler(stream).load().items()}


class _ShapeUnpickler(pickle.Unpickler):
    """Reads each tensor as its shape. It imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "OrderedDict":
            return OrderedDict
        if name.startswith("_rebuild_tensor"):
            return lambda _storage, _offset, shape, *_: shape
        return lambda first, *_: first  # Such as `_rebuild_parameter`, which wraps a tensor.

    def persistent_load(self, _storage: Any) -> None:
        return None
