"""Requests to try a backend with: its bundle's examples, or else one made up for its task."""

import base64
import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from serving import schemas
from storage.records import Manifest
from storage.registry import Registry

_MAX_VALUES = 1 << 22
_TEXT = "I love this product!"
_TEXT_OR_DATE = "2000-01-01"
"""The status shows a column of dates as one of strings, and this suits both."""
_PICTURE_SIDE = 224
_INPUTS = {
    "embedding": _TEXT,
    "rerank": {"query": "Is it good?", "document": _TEXT},
    "decision": {
        "state": _TEXT,
        "questions": {"happy": {"type": "noul", "instructions": "Is the writer happy?"}},
    },
    "question-answering": {"question": "What do I love?", "context": _TEXT},
    "text-generation": "Once upon a time",
}
_FILES = {
    "image-classification": "picture.jpg",
    "object-detection": "picture.jpg",
    "audio-classification": "sound.wav",
    "automatic-speech-recognition": "sound.wav",
}


class Example(Struct):
    """A request body for the predict route."""

    input: Any
    parameters: dict[str, Any] = {}


class Examples(Struct, omit_defaults=True):
    examples: list[Example]
    made_up: bool
    """True if the bundle has no examples, so that any given here were generated."""
    has_handler: bool = False
    """True if the bundle has a handler.py, which may change what the model takes."""


def own_examples(registry: Registry, manifest: Manifest) -> list[Example]:
    def input_of(example: dict[str, Any]) -> Any:
        if "input" in example:
            return example["input"]
        with registry.contents(manifest) as bundle:
            return {"b64": base64.b64encode((bundle.tree / example["file"]).read_bytes()).decode()}

    return [
        Example(input_of(example), example.get("parameters", {})) for example in manifest.declared.examples
    ]


def examples_of(registry: Registry, manifest: Manifest, backend: schemas.Backend) -> Examples:
    has_handler = any(file.path == "handler.py" for file in manifest.files)
    if own := own_examples(registry, manifest):
        return Examples(own, made_up=False, has_handler=has_handler)
    made_up = (
        [] if file_for(backend) else [Example(input_for(backend, _MAX_VALUES), _parameters_for(backend))]
    )
    return Examples(made_up, made_up=True, has_handler=has_handler)


def _parameters_for(backend: schemas.Backend) -> dict[str, Any]:
    if backend.task == "text-generation":
        return {"max_tokens": 32}
    if backend.task == "text2text-generation" and "languages" in backend.facts:
        return {"tgt_lang": backend.facts["languages"][0]}
    return {}


def file_for(backend: schemas.Backend) -> str | None:
    """Return a sample file name if the backend's input is a file, else None."""
    return "picture.jpg" if backend.facts.get("modalities") == ["image"] else _FILES.get(backend.task or "")


def input_for(backend: schemas.Backend, max_values: int) -> Any:
    """Make up an input for the backend's task, a record of its columns, or tensors of ones."""
    needed = [spec for spec in backend.inputs if spec["required"]] or backend.inputs[:1]
    if backend.task in _INPUTS:
        return _INPUTS[backend.task]
    if backend.task == "fill-mask" and "mask_token" in backend.facts:
        return f"I love this {backend.facts['mask_token']}!"
    if "columns" in backend.facts and backend.inputs:
        return _record(backend)
    if needed or backend.outputs:
        return {spec["name"]: _ones(spec, max_values) for spec in needed}
    return _TEXT


def _record(backend: schemas.Backend) -> Any:
    """Return one record for a table model: a list if its columns have no names, and a text for a text."""
    categories = backend.facts.get("categories", {})

    def value_of(name: str, dtype: str) -> Any:
        if categories.get(name):
            return categories[name][0]
        return {"string": _TEXT_OR_DATE, "bool": True}.get(dtype, 1)

    first = backend.inputs[0]
    if len(first["shape"] or ()) == 2:
        return [value_of(str(index), first["dtype"]) for index in range(backend.facts["columns"])]
    if len(backend.inputs) == 1 and (first["name"], first["dtype"]) == ("input", "string") and not categories:
        return _TEXT
    return {spec["name"]: value_of(spec["name"], spec["dtype"]) for spec in backend.inputs}


def _ones(spec: dict[str, Any], max_values: int) -> Any:
    """Return nested lists that fit `spec`, or "..." if its shape is unknown or too large to write out."""
    if spec["shape"] is None:
        return "..."
    sizes = _sizes(spec["shape"])
    if math.prod(sizes) > max_values:
        return "..."
    value: Any = {"string": "text", "bytes": "text", "bool": True}.get(spec["dtype"], 1)
    for size in reversed(sizes):
        value = [value] * size
    return value


def _sizes(shape: Sequence[int | str]) -> list[int]:
    """Give each free axis the size 1, or in pictures a usual size: a convolution fails on one pixel."""
    usual = [1] * len(shape)
    if len(shape) == 4:
        if shape[3] in (1, 3) or "channel" in str(shape[3]):
            usual = [1, _PICTURE_SIDE, _PICTURE_SIDE, 3]
        elif shape[1] in (1, 3) or isinstance(shape[1], str):
            usual = [1, 3, _PICTURE_SIDE, _PICTURE_SIDE]
    return [size if isinstance(size, int) else default for size, default in zip(shape, usual, strict=True)]
