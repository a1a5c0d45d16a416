"""Read a Hugging Face folder without importing transformers."""

import json
import re
from typing import Any

from backends.errors import BundleError
from backends.plugin import Bundle

WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
ADAPTER_CONFIG = "adapter_config.json"
EMBEDDING_TASKS = ("embedding", "feature-extraction", "sentence-similarity", "image-feature-extraction")
_MOST_BYTES = 64 << 20


def read_any_json(bundle: Bundle, name: str) -> Any:
    try:
        return json.loads(bundle.head(name, _MOST_BYTES))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{name} is not valid JSON: {error}") from None


def read_json(bundle: Bundle, name: str) -> dict[str, Any]:
    content = read_any_json(bundle, name)
    return content if isinstance(content, dict) else {}


def is_checkpoint(bundle: Bundle) -> bool:
    """Whether the folder is what `save_pretrained` writes."""
    has_weights = any(map(WEIGHTS.fullmatch, bundle.files))
    return has_weights and "config.json" in bundle.files and "model_type" in read_json(bundle, "config.json")


def has_decision_engine(bundle: Bundle) -> bool:
    return "inference.py" in bundle.files and b"class DecisionEngine" in bundle.head(
        "inference.py", _MOST_BYTES
    )


def is_for_transformers(bundle: Bundle) -> bool:
    """A checkpoint, a sentence-transformers folder of any layout, or one that loads itself."""
    has_modules = "modules.json" in bundle.files and bundle.having(".safetensors", ".bin")
    return (
        is_checkpoint(bundle)
        or has_decision_engine(bundle)
        or bool(has_modules and not bundle.having(".onnx"))
    )
