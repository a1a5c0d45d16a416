"""ONNX models, on ONNX Runtime."""

import dataclasses
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle, ImportDefaults, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner, TensorOptions
from backends.runtimes.onnx import graph
from backends.triton_folders import model_folder

_TRITON_BACKEND = "onnxruntime"


@dataclass(kw_only=True)
class OnnxOptions(TensorOptions):
    pooling: Literal["cls", "lasttoken", "max", "mean"] | None = None
    normalize: bool | None = None
    token_ids: bool = False


def _has_model(bundle: Bundle) -> bool:
    models = bundle.having(".onnx")
    # Hub repositories keep converted copies in subfolders, beside the checkpoint itself.
    return any("/" not in file for file in models) or bool(models and not folder.is_checkpoint(bundle))


def _model_file(bundle: Bundle) -> str:
    return bundle.pick(".onnx")


def _find_model(bundle: Bundle) -> model_folder.ModelFolder:
    return model_folder.find(bundle, _TRITON_BACKEND, _model_file)


class Onnx(Runtime):
    name = "onnx"
    _base_memory = 100 << 20
    modules = ("onnxruntime",)
    install = "modelbay[onnx]"
    options = OnnxOptions

    def recognise(self, bundle: Bundle) -> bool:
        return _has_model(bundle) or model_folder.backend_of(bundle) == _TRITON_BACKEND

    def priority_for(self, bundle: Bundle) -> int:
        return model_folder.priority(bundle, _TRITON_BACKEND, has_plain_file=_has_model(bundle))

    def check(self, bundle: Bundle) -> None:
        model = _find_model(bundle).file
        for location, size in graph.scan(bundle.path / model).external_data.items():
            file = posixpath.normpath(posixpath.join(posixpath.dirname(model), location))
            if file not in bundle.files:
                raise BundleError(
                    f'"{model}" keeps its weights in "{location}", which is missing; import a folder or an '
                    "archive that holds both"
                )
            if (bundle.path / file).stat().st_size < size:
                raise BundleError(f'"{file}" is cut short: "{model}" reads {size:,} bytes from it')

    def import_defaults(self, bundle: Bundle) -> ImportDefaults:
        return _find_model(bundle).import_defaults()

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        """Looser than the extra, which would refuse the versions that older models come with."""
        own = ["onnxruntime", "tokenizers<0.24"] if "tokenizer.json" in bundle.files else ["onnxruntime"]
        return [*own, *model_folder.requirements(bundle, _TRITON_BACKEND, _model_file)]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.onnx.triton_config import bind
        from backends.triton_folders.runner import configured

        model = _find_model(bundle)
        return configured(self._load_file(model.file, bundle, context), model, bundle, context, bind)

    def _load_file(self, file: str, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.onnx.embedder import embedder_for
        from backends.runtimes.onnx.runner import OnnxRunner

        wants_embedding = context.task in folder.EMBEDDING_TASKS
        handler = context.module("handler")
        has_handler = hasattr(handler, "preprocess") or hasattr(handler, "postprocess")
        tensor_context = (
            dataclasses.replace(context, task=None) if wants_embedding and not has_handler else context
        )
        tensors = OnnxRunner(bundle.path / file, tensor_context)
        if not has_handler and (wants_embedding or (context.task is None and tensors.task == "tensors")):
            return embedder_for(bundle, tensors, context) or tensors
        return tensors


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Onnx()]
