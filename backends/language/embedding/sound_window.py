"""Find how much of a sound a model hears. Feature extractors cut the rest off without saying so."""

import inspect
from collections.abc import Mapping
from typing import Any

_DEFAULT_SECONDS = 120
"""For a model that would take any length, with memory to match."""
_AST_FRAME, _AST_HOP = 400, 160


def max_samples(extractor: Any, arguments: Mapping[str, Any]) -> int:
    """The longest sound for this feature extractor, which sentence-transformers calls with `arguments`."""
    if type(extractor).__name__ == "ASTFeatureExtractor":  # Its length is in frames.
        return int(_AST_FRAME + _AST_HOP * (extractor.max_length - 1))
    parameter = inspect.signature(extractor.__call__).parameters.get("max_length")
    limits = (
        arguments.get("max_length"),
        getattr(extractor, "n_samples", None),  # Whisper and its kin
        getattr(extractor, "nb_max_samples", None),  # CLAP
        parameter and parameter.default,  # Gemma
    )
    default = int(_DEFAULT_SECONDS * extractor.sampling_rate)
    return next((limit for limit in limits if isinstance(limit, int)), default)
