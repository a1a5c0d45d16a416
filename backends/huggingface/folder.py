"""Read a Hugging Face folder without importing transformers."""

import json
import re
from typing import Any

from backends.errors import BundleError
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import defines_model

WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
ADAPTER_CONFIG = "adapter_config.json"
EMBEDDING_TASKS = ("embedding", "feature-extraction", "sentence-similarity", "image-feature-extraction")
CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
_MAX_BYTES = 64 << 20
# In the order in which transformers looks for them.
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_any_json(bundle: Bundle, name: str) -> Any:
    try:
        return json.loads(bundle.head(name, _MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{name} is not valid JSON: {error}") from None


def read_json(bundle: Bundle, name: str) -> dict[str, Any]:
    content = read_any_json(bundle, name)
    return content if isinstance(content, dict) else {}


def read_config(bundle: Bundle) -> dict[str, Any]:
    return read_json(bundle, "config.json") if "config.json" in bundle.files else {}


def is_causal(bundle: Bundle) -> bool:
    return any(str(name).endswith(CAUSAL_ENDINGS) for name in read_config(bundle).get("architectures") or ())


def weights_file(bundle: Bundle) -> str | None:
    """The file from which transformers would read the weights, or the index of their shards."""
    named = read_config(bundle).get("transformers_weights")
    return next((name for name in (named, *_WEIGHTS_FILES) if name in bundle.files), None)


def shards(bundle: Bundle) -> set[str]:
    """The files that the index lists, whether or not they are there. Empty if the weights are one file."""
    index = weights_file(bundle)
    if not (index and index.endswith(".index.json")):
        return set()
    return set(read_json(bundle, index).get("weight_map", {}).values())


def has_model(bundle: Bundle) -> bool:
    """Whether transformers would find a model here, under whatever names its weights have."""
    return "model_type" in read_config(bundle) and weights_file(bundle) is not None


def is_checkpoint(bundle: Bundle) -> bool:
    """Whether the folder is what `save_pretrained` writes.

    Weights under names of their own count only if nothing else here could be the model.
    """
    if any(map(WEIGHTS.fullmatch, bundle.files)):
        return "model_type" in read_config(bundle)
    if (
        bundle.having(".onnx", ".pt2")
        or "model.py" in bundle.files
        or defines_model(bundle.path, bundle.files)
    ):
        return False
    return bool(bundle.having(".safetensors", ".index.json")) and has_model(bundle)


def has_decision_engine(bundle: Bundle) -> bool:
    return "inference.py" in bundle.files and b"class DecisionEngine" in bundle.head(
        "inference.py", _MAX_BYTES
    )


def is_for_transformers(bundle: Bundle) -> bool:
    """Whether the folder is a checkpoint, a sentence-transformers model, or has a decision engine."""
    has_modules = "modules.json" in bundle.files and bundle.having(".safetensors", ".bin")
    return (
        is_checkpoint(bundle)
        or has_decision_engine(bundle)
        or bool(has_modules and not bundle.having(".onnx"))
    )
