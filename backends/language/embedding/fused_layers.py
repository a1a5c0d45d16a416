"""Run an encoder's layers on ONNX Runtime, where that gives torch's outputs in less time.

Only the stack of layers is swapped. Tokenizer, embeddings, pooling and heads stay the model's own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from backends.huggingface import onnx_engine
from backends.huggingface.onnx_engine import Unsupported
from backends.lanes import Lanes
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

_TOKENS_PER_RUN = 256  # Larger runs are no faster, and overflow the CPU's cache.


class _FusedLayers(torch.nn.Module):
    """Replaces an encoder's whole stack of layers with an ONNX Runtime session. The model owns it."""

    def __init__(
        self, layers: Any, parts: str, heads: int, threads: int, lanes: Lanes | None, *, int8: bool
    ) -> None:
        from backends.language.embedding.fused_graph import FusedGraph, Layer
        from backends.onnx_sessions import LaneSession

        super().__init__()
        graph = FusedGraph(
            [Layer(*map(layer.get_submodule, parts.split())) for layer in layers], heads, int8=int8
        )
        self._session = LaneSession(graph.model, threads, lanes, graph.weights)
        # int8 takes its scale from all that runs together, so batching would change an answer.
        self._tokens_per_run = 1 if int8 else _TOKENS_PER_RUN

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
        """Group the non-empty sequences' lengths into session runs of about `_tokens_per_run` tokens."""
        run: list[int] = []
        for length in filter(None, lengths):
            run.append(length)
            if sum(run) >= self._tokens_per_run:
                yield run
                run = []
        if run:
            yield run


def install(runner: Any, context: Context, changed: Callable[[], str | None]) -> dict[str, Any]:
    """Replace the layers of the runner's encoder, for `onnx_engine.choose`."""
    tokenizer = getattr(runner, "tokenizer", None)
    encoder = _supported_encoder(runner.model, tokenizer)
    onnx_engine.check_setting(encoder, context)
    stack_name, parts = _FAMILIES[encoder.config.model_type]
    stack = encoder.get_submodule(stack_name)
    torch_layers = stack.layer
    plans_passes = hasattr(runner, "preheat")
    lanes = onnx_engine.lanes_for(stack, context) if plans_passes else None
    facts: dict[str, Any] = {}

    def fuse(*, int8: bool) -> tuple[torch.Tensor, float]:
        torch.set_num_threads(1)  # Little is left for torch.
        fused = _FusedLayers(
            torch_layers, parts, encoder.config.num_attention_heads, context.threads, lanes, int8=int8
        )
        stack.layer = torch.nn.ModuleList([fused])
        return _trial(encoder, tokenizer)

    try:
        expected, torch_seconds = _trial(encoder, tokenizer)
        actual, seconds = fuse(int8=False)
        onnx_engine.check_outputs(actual, expected, changed)
        onnx_engine.check_speed(seconds, torch_seconds, context)
        if context.options["precision"] == "int8":
            actual, seconds = fuse(int8=True)
            facts["int8_cosine"] = round(
                float(torch.cosine_similarity(actual.sum(1), expected.sum(1)).mean()), 4
            )
        if plans_passes:
            runner.preheat(padding_cost=_PADDING_COST)
            runner.lanes = lanes
    except Exception:
        stack.layer = torch_layers
        raise
    agreement = ""
    if cosine := facts.get("int8_cosine"):
        agreement = f", in int8 with a mean cosine of {cosine} to it"
    return facts | {"engine_reason": f"{torch_seconds / seconds:.1f} times as fast as torch{agreement}"}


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
