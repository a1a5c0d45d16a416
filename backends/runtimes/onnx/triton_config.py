"""Check a Triton config against an ONNX graph, and fill in the tensors that it leaves out."""

import copy
from collections.abc import Sequence

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.tensors.datatypes import DATATYPE_OF, triton_config_type
from backends.tensors.runner import TensorRunner
from backends.triton_folders.config import Config, from_dict
from backends.triton_folders.layout import CONFIG
from backends.triton_folders.runner import Binding
from backends.triton_folders.signature import ConfigTensor


def bind(runner: TensorRunner, config: Config, context: Context) -> Binding:
    config = copy.deepcopy(config)
    is_batched = config["max_batch_size"] > 0
    accepted = {spec.name: spec for spec in (*(runner._accepted_inputs or ()), *runner.inputs)}
    listed = {entry["name"] for entry in config["input"]}
    config["input"] += [
        {"name": spec.name, "optional": not spec.required}
        for spec in runner.inputs
        if spec.name not in listed and (spec.required or not listed)
    ]
    config["output"] = config["output"] or [{"name": spec.name} for spec in runner.outputs]
    _complete("input", config["input"], accepted, is_batched)
    _complete("output", config["output"], {spec.name: spec for spec in runner.outputs}, is_batched)
    names = {entry["name"]: entry["name"] for entry in config["output"]}
    return Binding("onnxruntime", from_dict(config), runner, names, is_equivalent=True)


def _complete(kind: str, entries: list[Config], specs: dict[str, TensorSpec], is_batched: bool) -> None:
    """Give each entry the graph's type and dims where it has none, and refuse one that contradicts them."""
    for entry in entries:
        if entry["name"] not in specs:
            raise BundleError(f"{CONFIG} does not fit the model: {unknown(kind, entry['name'], specs)}")
        spec = specs[entry["name"]]
        data_type = triton_config_type(DATATYPE_OF.get(spec.dtype or "", "INVALID"))
        if entry.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
            entry["data_type"] = data_type
        elif entry["data_type"] != data_type:
            raise _mismatch(kind, spec.name, entry["data_type"], data_type)
        if not spec.shape:  # Unknown, or a scalar, which a config has to call [1].
            continue
        sizes = [-1 if isinstance(size, str) else size for size in spec.shape]
        if not entry.get("dims"):
            entry["dims"] = sizes[1:] if is_batched else sizes
            if not entry["dims"]:
                entry.update(dims=[1], reshape={"shape": []})
        seen = ConfigTensor.of(entry, is_batched).model_shape or ()
        if not _are_compatible(seen, sizes):
            raise _mismatch(kind, spec.name, f"the shape {list(seen)}", str(sizes))


def _are_compatible(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(
        -1 in pair or pair[0] == pair[1] for pair in zip(first, second, strict=True)
    )


def _mismatch(kind: str, name: str, configured: str, actual: str) -> BundleError:
    return BundleError(
        f'{CONFIG} gives the {kind} "{name}" {configured}, but the model has {actual}; correct the config'
    )
