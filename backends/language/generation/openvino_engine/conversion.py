"""Move a model to OpenVINO, and check the result against the model's own logits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from backends.errors import BundleError
from backends.language.generation.decoder import Chunk, Decoder, PrefixCacheLimit
from backends.language.generation.kv_cache import KVCache
from backends.language.generation.openvino_engine import graph
from backends.language.generation.openvino_engine.decoder import OpenVinoDecoder
from backends.language.generation.openvino_engine.weights import Matrix, Weight, in_int8
from backends.plugins.context import Context

# Of the logits' spread. Rounded weights move them by a few hundredths, and a wrong graph by about all of it.
_EXACT_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 0.3
_DECODED_IN_TRIAL = 2


def convert(
    model: Any,
    weights: Mapping[Any, Weight],
    trial_tokens: list[int],
    context: Context,
    prefix_limit: PrefixCacheLimit,
) -> tuple[Decoder, float]:
    """Return the decoder, and the share of `trial_tokens` after which its likeliest token is the model's own.

    `weights` has the matrix of each linear layer and of the embedding, by module.
    """
    int8 = context.options["precision"] == "int8"

    def matrix_of(module: Any) -> Matrix:
        matrix = weights[module].compact()
        return in_int8(matrix) if int8 else matrix

    expected = _own_logits(model, weights, trial_tokens)
    try:
        decoder = OpenVinoDecoder(graph.build(model, matrix_of), context.threads, prefix_limit, int8=int8)
        actual = _logits(decoder, trial_tokens)
    except RuntimeError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise BundleError(f"OpenVINO cannot run this model ({cause}); set `engine: torch`") from error
    is_exact = not int8 and all(weight.is_exact for weight in weights.values())
    deviation = float(((actual - expected).std(dim=1) / expected.std(dim=1)).mean())
    if not deviation <= (_EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE):
        way_out = "leave options.precision out" if int8 else "set `engine: torch`"
        raise BundleError(
            f"the openvino engine does not give this model's logits: they differ by {deviation:.2g} of their "
            f"spread; {way_out}"
        )
    return decoder, float((actual.argmax(dim=1) == expected.argmax(dim=1)).float().mean())


def _own_logits(model: Any, weights: Mapping[Any, Weight], tokens: list[int]) -> torch.Tensor:
    """Run transformers' own code in float32, with only one matrix in that type at a time."""

    def embed(weight: Weight, ids: torch.Tensor) -> torch.Tensor:
        return weight.dense()[ids]

    def project(weight: Weight, bias: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(values, weight.dense(), None if bias is None else bias.float())

    for module, weight in weights.items():
        forward: Callable[..., torch.Tensor]
        if isinstance(module, torch.nn.Embedding):
            forward = partial(embed, weight)
        else:
            forward = partial(project, weight, module.bias)
        module.forward = forward
    with torch.inference_mode():
        logits: torch.Tensor = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return logits


def _logits(decoder: Decoder, tokens: list[int]) -> torch.Tensor:
    """Read most of the tokens as a prompt, and the last ones through the cache."""
    cache = KVCache()
    prompt_length = max(1, len(tokens) - _DECODED_IN_TRIAL)
    pieces = [tokens[:prompt_length], *([token] for token in tokens[prompt_length:])]
    logits = [decoder.run([Chunk(piece, cache, len(piece))])[0] for piece in pieces]
    decoder.release(cache, reusable=False)
    return torch.cat(logits)
