"""Which models have the layers that the openvino engine and `LlamaDecoder` spell out."""

from typing import Any

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_TORCH_ONLY_OPTIONS = ("int8", "device_map", "drop_modules", "trust_remote_code")


def unsupported_reason(config: Any, max_length: int, options: dict[str, Any]) -> str | None:
    """Why the openvino engine cannot run a model with this configuration, if it cannot."""
    if option := next(filter(options.get, _TORCH_ONLY_OPTIONS), None):
        return f"options.{option} is for the torch engine"
    if config.model_type not in _FAMILIES:
        return f"it runs {', '.join(_FAMILIES)} models, and this one is {config.model_type}"
    if config.hidden_act != "silu":
        return f"it has no {config.hidden_act} activation"
    if (rope_type := config.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        return f"it has no {rope_type} position encoding"
    if (window := getattr(config, "sliding_window", None)) and window < max_length:
        return f"it has no sliding window, unless options.max_length is at most {window}"
    if getattr(config, "quantization_config", None):
        return "it reads quantised weights only from a GGUF file"
    if options["dtype"] not in ("auto", "float32"):
        return "it computes in float32, and options.dtype asks for another type"
    return None
