"""Read a Hugging Face folder without importing transformers."""

import json
import re
from typing import Any

from backends.errors import BundleError
from backends.plugin import Bundle

WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
_MOST_BYTES = 64 << 20


def read_json(bundle: Bundle, name: str) -> dict[str, Any]:
    try:
        with (bundle.path / name).open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{name} is not valid JSON: {error}") from None
    return content if isinstance(content, dict) else {}


def is_checkpoint(bundle: Bundle) -> bool:
    """Whether the folder is what `save_pretrained` writes."""
    has_weights = any(map(WEIGHTS.fullmatch, bundle.files))
    return has_weights and "config.json" in bundle.files and "model_type" in read_json(bundle, "config.json")
