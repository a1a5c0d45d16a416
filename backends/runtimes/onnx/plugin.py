"""ONNX models, on ONNX Runtime."""

import dataclasses
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner, TensorOptions
from backends.runtimes.onnx import graph


@dataclass(kw_only=True)
class OnnxOptions(TensorOptions):
    pooling: Literal["cls", "lasttoken", "max", "mean"] | None = None
    normalize: bool | None = None
    token_ids: bool = False


class Onnx(Runtime):
    name = "onnx"
    modules = ("onnxruntime",)
    install = "modelbay[onnx]"
    options = OnnxOptions

    def recognise(self, bundle: Bundle) -> bool:
        models = bundle.having(".onnx")
        # Hub repositories keep converted copies in subfolders, beside the checkpoint itself.
        return any("/" not in file for file in models) or bool(models and not folder.is_checkpoint(bundle))

    def check(self, bundle: Bundle) -> None:
        model = bundle.pick(".onnx")
        for location, size in graph.scan(bundle.path / model).external_data.items():
            file = posixpath.normpath(posixpath.join(posixpath.dirname(model), location))
            if file not in bundle.files:
                raise BundleError(
                    f'"{model}" keeps its weights in "{location}", which is missing; import a folder or an '
                    "archive that holds both"
                )
            if (bundle.path / file).stat().st_size < size:
                raise BundleError(f'"{file}" is cut short: "{model}" reads {size:,} bytes from it')

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        """Looser than the extra, which would refuse the versions that older models come with."""
        return ["onnxruntime", "tokenizers<0.24"] if "tokenizer.json" in bundle.files else ["onnxruntime"]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.onnx.embedder import embedder_for
        from backends.runtimes.onnx.runner import OnnxRunner

        wants_embedding = context.task in folder.EMBEDDING_TASKS
        handler = context.module("handler")
        has_handler = hasattr(handler, "preprocess") or hasattr(handler, "postprocess")
        tensor_context = (
            dataclasses.replace(context, task=None) if wants_embedding and not has_handler else context
        )
        tensors = OnnxRunner(bundle.path / bundle.pick(".onnx"), tensor_context)
        if not has_handler and (wants_embedding or (context.task is None and tensors.task == "tensors")):
            return embedder_for(bundle, tensors, context) or tensors
        return tensors


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Onnx()]
