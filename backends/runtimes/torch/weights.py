"""Find a model's weights in a checkpoint, however the training code wrapped them."""

import argparse
import inspect
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PosixPath
from types import ModuleType
from typing import Any

import numpy as np
import torch

from backends.errors import BundleError
from backends.plugins.options import unknown

Weights = dict[str, torch.Tensor]

# Plain data that training scripts save beside the weights. Rebuilding it runs nothing of the file's choosing.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?bBhiIlLefd"},
    *(
        (sample.__reduce__()[0], f"numpy.{core}.multiarray.{name}")
        for sample, name in ((np.float64(0), "scalar"), (np.zeros(1), "_reconstruct"))
        for core in ("core", "_core")
    ),
]


def read_checkpoint(file: Path, structure: ModuleType | None, *, allow_pickle: bool) -> Any:
    if file.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(file)
    # A training script's own classes are pickled as __main__'s. Here they can only be in model.py.
    main = sys.modules["__main__"]
    sys.modules["__main__"] = structure or ModuleType("__main__")
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(file, map_location="cpu", weights_only=not allow_pickle)
    except AttributeError as error:
        if not (found := re.search(r"attribute '(\S+)'", str(error))):
            raise
        raise BundleError(
            f"the pickle needs the class {found[1]}; define or import it in model.py"
        ) from error
    except pickle.UnpicklingError as error:
        if allow_pickle or not (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise BundleError(f'"{file.name}" is not a file that torch can load') from error
        raise BundleError(
            f'"{file.name}" holds pickled objects ({found[1]}), and loading those runs code; save only the '
            "state_dict, or set `options.allow_pickle: true` if you trust the file"
        ) from None
    finally:
        sys.modules["__main__"] = main


@dataclass
class _Match:
    """How one part of a checkpoint, with one prefix taken off its names, fits the model."""

    path: str
    weights: Weights
    differences: list[str]


def load_weights(model: torch.nn.Module, checkpoint: Any, *, key: str | None, partial: bool) -> None:
    """Load the state dict in the checkpoint that fits the model best. Raise if none fits, or several do."""
    expected = model.state_dict()
    matches = [
        _match(path, state_dict, prefix, expected)
        for path, state_dict in _state_dicts(checkpoint)
        for prefix in sorted(_prefixes(state_dict, expected))
    ]
    if not matches:
        raise BundleError("the checkpoint holds no weights")
    if key is not None:
        paths = [match.path for match in matches]
        matches = [match for match in matches if f"{match.path}.".startswith(f"{key}.")]
        if not matches:
            raise BundleError(unknown("options.weights_key", key, paths))
    best = min(matches, key=_rank)
    ties = [
        match for match in matches if _rank(match) == _rank(best) and not _equal(match.weights, best.weights)
    ]
    if ties:
        listed = ", ".join(f'"{match.path}"' for match in (best, *ties))
        raise BundleError(
            f"the checkpoint has several sets of weights that fit ({listed}); set options.weights_key"
        )
    if best.differences and not (partial and best.weights):
        more = f"; and {len(best.differences) - 20} more" if len(best.differences) > 20 else ""
        raise BundleError(
            f"the weights do not fit the model: {'; '.join(best.differences[:20])}{more}. Fix model.py, or "
            "set `options.partial_weights: true` to keep the initial values where some differ"
        )
    for difference in best.differences:
        print(f"partial_weights: {difference}", file=sys.stderr)
    model.load_state_dict(best.weights, strict=False)


def refuse_unregistered_layers(model: torch.nn.Module, build: Callable[[], Any], *, partial: bool) -> None:
    """Raise if the model uses layers in a plain list or dict, since no checkpoint holds those.

    They are allowed if building the model again gives them the same weights.
    """
    if not (unregistered := _unregistered(model)):
        return
    rebuilt = _unregistered(build())
    if not (
        random := [
            name
            for name in unregistered
            if name not in rebuilt or not _same(unregistered[name], rebuilt[name])
        ]
    ):
        return
    listed = ", ".join(f'"{name}"' for name in random[:20])
    problem = (
        f"no checkpoint holds {listed}, whose layers are in a plain list or dict, so they would be random"
    )
    if not partial:
        raise BundleError(
            f"{problem}; keep them in a ModuleList or a ModuleDict and save the model again, or set "
            "`options.partial_weights: true`"
        )
    print(f"partial_weights: {problem}", file=sys.stderr)


def _unregistered(model: torch.nn.Module) -> Weights:
    """Return the unregistered parameters that some `forward` refers to. Others may be for training only."""
    registered = {*map(id, model.parameters())}
    found: Weights = {}
    used = {name for kind in {*map(type, model.modules())} for name in _names_used(kind)}
    for prefix, module in model.named_modules():
        attributes = vars(module).keys() - {"_flat_weights"}  # A recurrent layer's aliases.
        for attribute in sorted(used & attributes):
            found |= _parameters(vars(module)[attribute], f"{prefix}.{attribute}".lstrip("."))
    return {name: value for name, value in found.items() if id(value) not in registered}


def _names_used(kind: type) -> set[str]:
    """The attributes that a class's `forward` names, itself or through the class's other methods."""
    names = set()
    pending = ["forward"]
    while pending:
        if (name := pending.pop()) in names:
            continue
        names.add(name)
        method = inspect.getattr_static(kind, name, None)
        codes = [inspect.unwrap(method).__code__] if inspect.isfunction(method) else []
        for code in codes:
            pending += code.co_names
            codes += filter(inspect.iscode, code.co_consts)
    return names


def _parameters(value: Any, path: str, depth: int = 0) -> Weights:
    if isinstance(value, torch.nn.Module):
        return dict(value.named_parameters(path))
    if isinstance(value, torch.nn.Parameter):
        return {path: value}
    found: Weights = {}
    if isinstance(value, dict | list | tuple) and depth < 3:
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        for key, part in entries:
            found |= _parameters(part, f"{path}.{key}", depth + 1)
    return found


def _rank(match: _Match) -> tuple[int, int]:
    return -len(match.weights), len(match.differences)


def _equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)


def _same(first: Any, second: Any) -> bool:
    return not isinstance(first, torch.Tensor) or torch.equal(first, second)


def _state_dicts(checkpoint: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Weights]]:
    """Yield every dict of tensors in the checkpoint, with the keys that lead to it."""
    if isinstance(checkpoint, torch.nn.Module):
        checkpoint = checkpoint.state_dict()
    if not isinstance(checkpoint, Mapping) or depth > 3:
        return
    # torch.compile adds this step to the names at any depth.
    state_dict = {str(name).replace("_orig_mod.", ""): value for name, value in checkpoint.items()}
    if any(isinstance(value, torch.Tensor) for value in state_dict.values()):
        yield path, state_dict
    for name, value in state_dict.items():
        yield from _state_dicts(value, f"{path}{name}.", depth + 1)


def _prefixes(state_dict: Weights, expected: Weights) -> set[str]:
    """Whatever stands before one of the model's own names: `module.`, `model.`, `ema.module.`, ..."""
    starts = ((name, dot.end()) for name in state_dict for dot in re.finditer(r"\.", name))
    return {""} | {name[:start] for name, start in starts if name[start:] in expected}


def _match(path: str, state_dict: Weights, prefix: str, expected: Weights) -> _Match:
    offered = {
        name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)
    }
    fitting = {
        name: offered[name]
        for name in expected
        if name in offered and _shape(offered[name]) == _shape(expected[name])
    }
    # safetensors stores tied weights under one name only.
    filled = {_storage(expected[name]) for name in fitting} - {None}
    differences = [
        f'"{name}" has shape {_shape(offered[name])}, not {_shape(value)}'
        if name in offered
        else f'"{name}" is missing'
        for name, value in expected.items()
        if name not in fitting
        and not name.endswith("num_batches_tracked")
        and not _is_within(_storage(value), filled)
    ]
    unused = (
        name for name, value in offered.items() if name not in expected and isinstance(value, torch.Tensor)
    )
    differences += [f'"{prefix}{name}" is not in the model' for name in unused]
    return _Match((path + prefix).removesuffix("."), fitting, differences)


def _storage(value: Any) -> tuple[int, int] | None:
    """Where a tensor starts, and its count of elements. Meta tensors all start at 0."""
    return (value.data_ptr(), value.numel()) if isinstance(value, torch.Tensor) and value.data_ptr() else None


def _is_within(storage: tuple[int, int] | None, filled: Collection[Any]) -> bool:
    return storage is not None and any(start == storage[0] and count >= storage[1] for start, count in filled)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None
