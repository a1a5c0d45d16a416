"""Run an encoder's layers on ONNX Runtime where that is faster than torch, or in bfloat16 on OpenVINO.

Only the stack of layers is swapped. Tokenizer, embeddings, pooling and heads stay the model's own.
"""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from backends.engines.lanes import Lanes
from backends.huggingface import models, onnx_engine
from backends.huggingface.onnx_engine import Unsupported
from backends.language.trial_texts import TEXTS
from backends.plugins.context import Context

_BERT = (
    "encoder",
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
)
_DISTILBERT = (
    "transformer",
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 "
    "output_layer_norm",
)
_FAMILIES = dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), _BERT)
_FAMILIES["distilbert"] = _DISTILBERT
"""By model type: the module that holds the layers, and a layer's submodules in `fused_graph.Layer` order."""

_PADDING_COST = 0.02
"""The cost of a padding token relative to a real one. It skips the layers, but is embedded and pooled."""

# Larger runs are no faster. bfloat16's attention grows with the square of a run. int8 takes its scale from
# all that runs together, so there a batch would change an answer.
_TOKENS_PER_RUN = {"full": 512, "bfloat16": 256, "int8": 1}
_MIN_BFLOAT16_COSINE = 0.99


class _FusedLayers(torch.nn.Module):
    """Replaces an encoder's whole stack of layers with one session. The model owns it."""

    def __init__(
        self, modules: Any, parts: str, heads: int, threads: int, lanes: Lanes | None, precision: str
    ) -> None:
        from backends.engines.onnx_sessions import LaneSession
        from backends.language.embedding.fused_graph import FusedGraph, Layer

        super().__init__()
        layers = [Layer(*map(module.get_submodule, parts.split())) for module in modules]
        self._tokens_per_run = _TOKENS_PER_RUN[precision]
        self._session: Any
        if precision == "bfloat16":
            from backends.language.embedding.bfloat16_session import Bfloat16Session

            self._session = Bfloat16Session(layers, heads, threads, lanes)
        else:
            graph = FusedGraph(layers, heads, int8=precision == "int8")
            self._session = LaneSession(graph.model, threads, lanes, graph.weights)

    def forward(self, hidden: torch.Tensor, attention_mask: Any = None, *_: Any, **__: Any) -> torch.Tensor:
        is_token = np.ones(hidden.shape[:2], bool)
        if attention_mask is not None:  # [batch, 1, queries, keys], as booleans or to be added.
            keys = attention_mask[:, 0, 0].numpy()
            is_token = keys if keys.dtype == bool else keys == 0
        tokens = hidden.detach().numpy()[is_token]
        start = 0
        for lengths in self._runs(is_token.sum(axis=1).tolist()):
            part = tokens[start : start + sum(lengths)]
            start += sum(lengths)
            [part[:]] = self._session.run({"hidden": part, "lengths": np.array(lengths)})
        result = np.zeros(hidden.shape, np.float32)
        result[is_token] = tokens
        return torch.from_numpy(result)

    def _runs(self, lengths: list[int]) -> Iterator[list[int]]:
        """Group the non-empty sequences' lengths into runs of one, or of up to `_tokens_per_run` tokens."""
        run: list[int] = []
        for length in filter(None, lengths):
            if run and sum(run) + length > self._tokens_per_run:
                yield run
                run = []
            run.append(length)
        if run:
            yield run


def install(runner: Any, context: Context, changed: Callable[[], str | None]) -> dict[str, Any]:
    """Replace the layers of the runner's encoder, for `onnx_engine.choose`."""
    tokenizer = getattr(runner, "tokenizer", None)
    encoder = _supported_encoder(runner.model, tokenizer)
    precision = _usable_precision(context)
    onnx_engine.check_available(encoder, context)
    stack_name, parts = _FAMILIES[encoder.config.model_type]
    stack = encoder.get_submodule(stack_name)
    torch_layers = stack.layer
    plans_passes = hasattr(runner, "preheat")
    lanes = onnx_engine.lanes_for(stack, context) if plans_passes else None
    cosine = 1.0

    def fuse(precision: str) -> tuple[torch.Tensor, float]:
        torch.set_num_threads(1)  # Little is left for torch.
        heads = encoder.config.num_attention_heads
        fused = _FusedLayers(torch_layers, parts, heads, context.threads, lanes, precision)
        stack.layer = torch.nn.ModuleList([fused])
        return _trial(encoder, tokenizer)

    try:
        expected, torch_seconds = _trial(encoder, tokenizer)
        actual, seconds = fuse("full")
        onnx_engine.check_outputs(actual, expected, changed)
        onnx_engine.check_speed(seconds, torch_seconds, context)
        if precision != "full":
            stack.layer = torch_layers  # This frees the first session.
            actual, seconds = fuse(precision)
            cosine = float(torch.cosine_similarity(actual.sum(1), expected.sum(1)).mean())
        if precision == "bfloat16" and not cosine >= _MIN_BFLOAT16_COSINE:
            raise Unsupported(f"the outputs would have a cosine of only {cosine:.4f} to the model's own")
        if plans_passes:
            runner.preheat(padding_cost=_PADDING_COST)
            runner.lanes = lanes
    except Exception:
        stack.layer = torch_layers
        raise
    if context.options["precision"] == "bfloat16":  # Its examples may be from another processor.
        models.allow_for_rounding(torch.bfloat16, context)
    return _facts(precision, context.options["precision"], torch_seconds / seconds, cosine)


def _usable_precision(context: Context) -> str:
    """Return the precision asked for, or `full` for bfloat16 on a processor that lacks it."""
    precision: str = context.options["precision"]
    if precision != "bfloat16":
        return precision
    if not all(map(importlib.util.find_spec, ("openvino", "onnx", "onnxruntime"))):
        raise Unsupported("it needs `pip install 'modelbay[cpu,openvino]'`")
    from backends.language.embedding import bfloat16_session

    return precision if bfloat16_session.is_supported() else "full"


def _facts(precision: str, asked: str, speedup: float, cosine: float) -> dict[str, Any]:
    reason = f"{speedup:.1f} times as fast as torch"
    if precision != asked:
        return {"engine_reason": f"{reason}, in float32, as this processor has no instructions for {asked}"}
    if precision == "full":
        return {"engine_reason": reason}
    cosine = round(cosine, 4 if precision == "int8" else 6)
    return {
        "engine": "openvino" if precision == "bfloat16" else "onnx",
        "engine_reason": f"{reason}, in {precision} with a mean cosine of {cosine} to it",
        f"{precision}_cosine": cosine,
    }


def _supported_encoder(model: Any, tokenizer: Any) -> Any:
    """Return the model's base encoder, or raise `Unsupported` if its layers cannot be fused."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    encoders = {module.base_model for module in modules if isinstance(module, transformers.PreTrainedModel)}
    encoder = encoders.pop() if len(encoders) == 1 and tokenizer else None
    if not (
        encoder
        and type(encoder).__module__.startswith("transformers.")
        and encoder.config.model_type in _FAMILIES
    ):
        raise Unsupported(
            f"the onnx engine is for text encoders of these types: {', '.join(sorted(_FAMILIES))}"
        )
    if getattr(encoder.config, "is_decoder", False) or encoder.config.output_hidden_states:
        raise Unsupported("the model is set up as a decoder, or reads its inner layers")
    return encoder


def _trial(encoder: Any, tokenizer: Any) -> tuple[torch.Tensor, float]:
    """The hidden states of some texts as a padded batch, and the best time for one of them alone."""
    max_length = min(64, encoder.config.max_position_embeddings - 2)
    batch, single = (
        tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        for texts in ([*TEXTS], [TEXTS[-1]])
    )
    seconds = onnx_engine.best_seconds(lambda: encoder(**single))
    with torch.inference_mode():
        return encoder(**batch)[0] * batch["attention_mask"][..., None], seconds
