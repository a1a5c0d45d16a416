"""Hugging Face folders, on transformers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Activation, Runner
from backends.runtimes.transformers import timm_folder

Positive = Annotated[int, Meta(ge=1)]


@dataclass(kw_only=True)
class TransformersOptions:
    activation: Activation | None = None
    batchable: bool | None = None
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "none"
    trust_remote_code: bool = False
    apply_adapter: bool = True
    task: str | None = None
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    int8: bool = False
    engine: Literal["auto", "torch", "onnx", "openvino"] = "auto"
    precision: Literal["full", "bfloat16", "int8"] = "full"
    device_map: str | dict[str, str | int] | None = None
    drop_modules: tuple[str, ...] = ()
    token_ids: bool = False
    max_length: Positive | None = None
    max_tokens: Positive = 1024
    max_labels: Positive = 128
    max_windows: Positive = 256
    cache_tokens: Positive = 32_768
    scorer: Literal["causal", "nli", "checkpoint"] | None = None
    orderings: Positive = 2
    calibration_temperature: Annotated[float, Meta(gt=0)] = 1.0
    inference_sha256: str | None = None


class Transformers(Runtime):
    name = "transformers"
    _base_memory = 600 << 20
    modules = ("transformers", "torch")
    install = "modelbay[cpu]"
    options = TransformersOptions

    def recognise(self, bundle: Bundle) -> bool:
        return folder.is_for_transformers(bundle) or timm_folder.is_only_model(bundle)

    def check(self, bundle: Bundle) -> None:
        if folder.is_lone_adapter(bundle):
            raise BundleError(
                "the upload is an adapter without its base model, which the server does not fetch; give the "
                "adapter's folder to `modelbay import` or `Client.import_model`, which add the base"
            )
        if not (
            folder.is_for_transformers(bundle) or folder.has_model(bundle) or timm_folder.has_model(bundle)
        ):
            raise BundleError(
                "a Hugging Face folder needs a config.json with a model_type, and model.safetensors or "
                "pytorch_model.bin, as `save_pretrained` writes them"
            )
        if missing := sorted(folder.shards(bundle) - set(bundle.files)):
            index = folder.weights_file(bundle)
            raise BundleError(f"{index} names weights that are missing: {', '.join(missing[:10])}")

    def labels(self, bundle: Bundle) -> Sequence[str]:
        config = folder.read_config(bundle)
        if timm_folder.is_timm_config(config):
            return timm_folder.labels(config)
        names = config.get("id2label") or {}
        count = max(map(int, names), default=-1) + 1
        return [str(names.get(str(index)) or f"LABEL_{index}") for index in range(min(count, 1_000_000))]

    def libraries(self, bundle: Bundle) -> Collection[str]:
        engine = bundle.options["engine"]
        precision = bundle.options["precision"]
        if engine == "auto" and (
            precision == "bfloat16" or (precision == "int8" and folder.is_causal(bundle))
        ):
            engine = "openvino"
        return ("openvino",) if engine == "openvino" else self.modules

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        return [self.install, "modelbay[timm]"] if timm_folder.has_model(bundle) else [self.install]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.transformers.runner import load

        try:
            return load(bundle, context)
        except (ValueError, TypeError, OSError) as error:
            # A few tokenizers need no file. The others fail in many ways, none of which names the cause.
            if not isinstance(error, BundleError) and folder.lacks_tokenizer(bundle):
                raise BundleError(folder.NO_TOKENIZER) from error
            raise


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Transformers()]
