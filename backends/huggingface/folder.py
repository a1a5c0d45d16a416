"""Read a Hugging Face folder without importing transformers."""

import json
import re
from collections.abc import Collection
from typing import Any

from backends.errors import BundleError
from backends.huggingface import trainer
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import defines_model

WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(txt|json)|[^/]+\.model")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
EMBEDDING_TASKS = ("embedding", "feature-extraction", "sentence-similarity", "image-feature-extraction")
CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
NO_TOKENIZER = "the folder has no tokenizer; add it with `tokenizer.save_pretrained(folder)`"
_MAX_BYTES = 64 << 20
# In the order in which transformers looks for them.
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# A file that may be a model: transformers' only at the top, and other runtimes' at any depth.
_MODEL_FILE = re.compile(
    r"[^/]+\.(safetensors|bin|index\.json)|.+\.(onnx|pt|pth|pt2|gguf|tflite|pb|rknn)", re.IGNORECASE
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


def lacks_tokenizer(bundle: Bundle) -> bool:
    """Whether the folder has a model of text, and no file that says how to prepare its input."""
    settings = bundle.having("tokenizer_config.json", "processor_config.json")
    has_vocabulary = any(map(VOCABULARY.fullmatch, bundle.files))
    return "vocab_size" in read_config(bundle) and not settings and not has_vocabulary


def has_decision_engine(bundle: Bundle) -> bool:
    return "inference.py" in bundle.files and b"class DecisionEngine" in bundle.head(
        "inference.py", _MAX_BYTES
    )


def has_only_adapter_weights(files: Collection[str]) -> bool:
    others = (file for file in files if file not in ADAPTER_WEIGHTS and not trainer.is_training_state(file))
    return ADAPTER_CONFIG in files and not any(map(_MODEL_FILE.fullmatch, others))


def is_lone_adapter(bundle: Bundle) -> bool:
    """Whether the folder is a peft adapter, with neither a base model nor code of its own to load one."""
    return has_only_adapter_weights(bundle.files) and not (
        "model.py" in bundle.files or defines_model(bundle.path, bundle.files) or has_decision_engine(bundle)
    )


def is_for_transformers(bundle: Bundle) -> bool:
    """Whether the folder is a checkpoint, an adapter, sentence-transformers', or has a decision engine."""
    has_modules = "modules.json" in bundle.files and bundle.having(".safetensors", ".bin")
    return (
        is_checkpoint(bundle)
        or is_lone_adapter(bundle)
        or has_decision_engine(bundle)
        or bool(has_modules and not bundle.having(".onnx"))
    )
