"""Requests to try a backend with: its bundle's examples, or else one made up for its task."""

import base64
import math
from typing import Any

from msgspec import Struct

from serving import schemas
from storage.records import Manifest
from storage.registry import Registry

_MAX_VALUES = 1 << 20
_TEXT = "I love this product!"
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


class Examples(Struct):
    examples: list[Example]
    made_up: bool
    """True if the bundle has no examples, so that any given here were generated."""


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
    if own := own_examples(registry, manifest):
        return Examples(own, made_up=False)
    made_up = (
        [] if file_for(backend) else [Example(input_for(backend, _MAX_VALUES), _parameters_for(backend))]
    )
    return Examples(made_up, made_up=True)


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
    """Make up an input for the backend's task, or tensors of ones that fit its input shapes."""
    needed = [spec for spec in backend.inputs if spec["required"]] or backend.inputs[:1]
    if backend.task in _INPUTS:
        return _INPUTS[backend.task]
    if backend.task == "fill-mask" and "mask_token" in backend.facts:
        return f"I love this {backend.facts['mask_token']}!"
    if needed or backend.outputs:
        return {spec["name"]: _ones(spec, max_values) for spec in needed}
    return _TEXT


def _ones(spec: dict[str, Any], max_values: int) -> Any:
    """Return nested lists that fit `spec`, or "..." if its shape is unknown or too large to write out."""
    sizes = [size if isinstance(size, int) else 1 for size in spec["shape"] or ()]
    if spec["shape"] is None or math.prod(sizes) > max_values:
        return "..."
    value: Any = "text" if spec["dtype"] in ("string", "bytes") else 1
    for size in reversed(sizes):
        value = [value] * size
    return value
