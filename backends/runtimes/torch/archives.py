"""Read a file from `torch.export.save`, without the Python classes that the model was written with."""

import collections
import importlib
import json
import logging
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree

from backends.errors import BundleError, is_out_of_memory
from backends.plugins.context import Context

_OTHER_DEVICE = re.compile(rb'(device": ?)\{"type": ?"(?!cpu|meta)\w+", ?"index": ?\w+\}')
_OPERATOR = re.compile(rb'"target": ?"torch\.ops\.(\w+)\.(\w+)')
# Importing one of these registers the operators of its name.
_LIBRARIES = {name: name for name in ("torchvision", "torchaudio", "torchao")}
_LIBRARIES["transformers"] = "transformers.integrations.moe"
_LIBRARIES["quantized_decomposed"] = "torch.ao.quantization.fx._decomposed"


def read(file: Path, context: Context) -> Any:
    with zipfile.ZipFile(file) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        programs = [text for name, text in texts.items() if "/models/" in name or "exported_program" in name]
        _refuse_missing_weights(archive, texts)
    for program in programs:
        _import_operators(program, context)
    has_custom_inputs = any([*map(_register_classes, programs)])
    if has_custom_inputs or any(map(_OTHER_DEVICE.search, texts.values())):
        return _load(_portable_copy(file, context.scratch), file.name)
    return _load(file, file.name)


class _LoggedErrors(logging.Handler):
    """Collects the exceptions that torch logs in one load. The one that it raises only points to the log."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.errors.append(record.exc_info[1])


def _load(file: Path, name: str) -> Any:
    logged = _LoggedErrors()
    logger = logging.getLogger("torch.export")
    logger.addHandler(logged)
    try:
        with file.open("rb") as stream:
            return torch.export.load(stream)
    except Exception as error:
        cause = logged.errors[0] if logged.errors else error
        while cause.__cause__:
            cause = cause.__cause__
        if is_out_of_memory(cause) or isinstance(cause, ModuleNotFoundError):
            raise cause from None
        raise BundleError(
            f'torch {torch.__version__} cannot load "{name}" ({type(cause).__name__}: {str(cause)[:1000]}); '
            "export the model again, with this version of torch"
        ) from error
    finally:
        logger.removeHandler(logged)


def _portable_copy(file: Path, scratch: Path) -> Path:
    """Write a copy for the CPU, without pickled sample inputs. `torch.export.load` has no `map_location`."""
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(scratch / "cpu.pt2", "w") as copy:
        for name in source.namelist():
            content = b"" if "/sample_inputs/" in name else source.read(name)
            if name.endswith(".json"):
                content = _OTHER_DEVICE.sub(rb'\1{"type": "cpu", "index": null}', content)
            copy.writestr(name, content)
    return scratch / "cpu.pt2"


def _refuse_missing_weights(archive: zipfile.ZipFile, texts: dict[str, bytes]) -> None:
    """Raise if a weight has no data, since torch would fill it with zeros."""
    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    missing = []
    for name, text in texts.items():
        if not name.endswith(("_weights_config.json", "_constants_config.json")):
            continue
        with suppress(ValueError, LookupError, TypeError):  # torch says what is wrong with it.
            for weight, entry in json.loads(text)["config"].items():
                count = math.prod(size["as_int"] for size in (entry["tensor_meta"] or {}).get("sizes", ()))
                if count and not sizes.get(f"{name.rpartition('/')[0]}/{entry['path_name']}"):
                    missing.append(f'"{weight}"')
    if missing:
        more = f", and {len(missing) - 20} more" if len(missing) > 20 else ""
        raise BundleError(
            f"the exported program has no values for {', '.join(missing[:20])}{more}; export a model whose "
            "weights are loaded, not meta or fake tensors"
        )


def _import_operators(program: bytes, context: Context) -> None:
    """Import the libraries or bundle modules that register the program's custom operators."""
    for namespace, name in sorted({(a.decode(), b.decode()) for a, b in _OPERATOR.findall(program)}):
        if namespace == "higher_order" or hasattr(getattr(torch.ops, namespace), name):
            continue
        if namespace in _LIBRARIES:
            importlib.import_module(_LIBRARIES[namespace])
        else:
            context.module("model")
            context.module("handler")
        if not hasattr(getattr(torch.ops, namespace), name):
            raise BundleError(
                f"the exported program calls {namespace}::{name}, which torch {torch.__version__} does not "
                "have; define that operator in model.py, or import its library there"
            )


def _register_classes(program: bytes) -> bool:
    """Give torch a stand-in for each class that it does not know. True if any is among the inputs."""
    has_custom_inputs = False
    with suppress(ValueError, LookupError, TypeError):  # torch says what is wrong with it.
        module = json.loads(program)["graph_module"]
        tuples = module.get("treespec_namedtuple_fields") or {}
        for signature in filter(None, (call["signature"] for call in module["module_call_graph"])):
            for side in ("in_spec", "out_spec"):
                for node in _nodes(json.loads(signature[side])[1]):
                    is_tuple = node["type"] == "collections.namedtuple"
                    name = node["context"] if is_tuple else node["type"]
                    if side == "in_spec" and not name.startswith(("builtins.", "collections.")):
                        has_custom_inputs = True
                    if name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                        continue
                    if is_tuple:
                        kind = collections.namedtuple("Record", tuples[name]["field_names"])  # type: ignore[misc]
                        pytree._register_namedtuple(kind, serialized_type_name=name)
                    else:
                        _register_stand_in(name)
    return has_custom_inputs


def _nodes(spec: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if spec["type"]:
        yield spec
    for child in spec["children_spec"]:
        yield from _nodes(child)


def _register_stand_in(name: str) -> None:
    """Register a dict, keyed by field name, in place of the class `name`.

    ModelOutput, dataclasses and caches all store a list of their field names.
    """

    class StandIn(dict[str, Any]):
        context: Any

    def flatten(value: StandIn) -> tuple[list[Any], Any]:
        return [*value.values()], value.context

    def flatten_with_keys(value: StandIn) -> tuple[list[Any], Any]:
        return [(pytree.MappingKey(key), part) for key, part in value.items()], value.context

    def unflatten(values: Iterable[Any], context: Any) -> StandIn:
        parts = [*values]
        built = StandIn(zip(_field_names(context, len(parts)), parts, strict=True))
        built.context = context
        return built

    pytree.register_pytree_node(
        StandIn,
        flatten,
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=flatten_with_keys,
    )
    register_pytree_flatten_spec(StandIn, lambda value, spec: [*value.values()])


def _field_names(context: Any, count: int) -> list[str]:
    with suppress(ValueError, TypeError):
        context = json.loads(context)
    if isinstance(context, list):
        # A dataclass has two lists: its fields with values, and those without.
        for names in (context, *context):
            is_text = isinstance(names, list) and all(isinstance(name, str) for name in names)
            if is_text and len(set(names)) == len(names) == count:
                return list(names)
    return [f"output_{index}" for index in range(count)]
