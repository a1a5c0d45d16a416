"""GGUF files, on the openvino engine or on torch."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner

Positive = Annotated[int, Meta(ge=1)]

_PART = re.compile(r".*-\d{5}-of-\d{5}\.gguf", re.IGNORECASE)


@dataclass(kw_only=True)
class GgufOptions:
    file: str | None = None
    batchable: bool | None = None
    engine: Literal["auto", "torch", "openvino"] = "auto"
    precision: Literal["full", "int8"] = "full"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    max_length: Positive | None = None
    max_tokens: Positive = 1024
    cache_tokens: Positive = 32_768


class Gguf(Runtime):
    name = "gguf"
    _base_memory = 600 << 20
    modules = ("gguf", "openvino", "transformers", "torch")
    install = "modelbay[openvino]"
    options = GgufOptions
    priority = -3  # Beside a model of any other kind, it is a converted copy.

    def recognise(self, bundle: Bundle) -> bool:
        return bool(bundle.having(".gguf"))

    def check(self, bundle: Bundle) -> None:
        if not bundle.options["file"] and any(map(_PART.fullmatch, bundle.having(".gguf"))):
            raise BundleError("the model is split into parts; join them with `llama-gguf-split --merge`")
        if bundle.head(name := bundle.pick(".gguf"), 4) != b"GGUF":
            raise BundleError(f'"{name}" is not a GGUF file')

    def libraries(self, bundle: Bundle) -> Collection[str]:
        return ("torch",) if bundle.options["engine"] == "torch" else ("openvino",)

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.gguf.loading import load

        return load(bundle.path / bundle.pick(".gguf"), context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Gguf()]
