"""Run an encoder's layers on ONNX Runtime, where that gives torch's outputs in less time.

Only the stack of layers is swapped. Tokenizer, embeddings, pooling and heads stay the model's own.
"""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from backends.errors import BundleError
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

PADDING_COST = 0.02
"""The cost of a padding token relative to a real one. It skips the layers, but is embedded and pooled."""

_TOLERANCE = 1e-4
_TOKENS_PER_RUN = 256  # Larger runs are no faster, and overflow the CPU's cache.


class _FusedLayers(torch.nn.Module):
    """Replaces an encoder's whole stack of layers with one ONNX Runtime session. The model owns it."""

    def __init__(self, layers: Any, parts: str, heads: int, threads: int, *, int8: bool) -> None:
        from backends.language.embedding.fused_graph import FusedGraph, Layer
        from backends.onnx_sessions import open_session

        super().__init__()
        graph = FusedGraph(
            [Layer(*map(layer.get_submodule, parts.split())) for layer in layers], heads, int8=int8
        )
        self._session = open_session(graph.model, [], threads, graph.weights)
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
            [part[:]] = self._session.run(None, {"hidden": part, "lengths": np.array(lengths)})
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


class _Unsupported(Exception):
    """The onnx engine is not used for this model. The message says why."""


def choose(model: Any, tokenizer: Any, context: Context, changed: Callable[[], str | None]) -> dict[str, Any]:
    """Move the model's layers to ONNX Runtime if options and a trial allow. Return the `facts` to report.

    `changed` says how the whole model's answer differs from what it was at first, if it does.
    """
    engine = context.options["engine"]
    int8 = context.options["precision"] == "int8"
    if engine == "openvino":
        raise BundleError("`engine: openvino` is for text generation; leave options.engine out")
    if engine == "torch" and int8:
        raise BundleError("`precision: int8` runs on the onnx engine; leave options.engine out")
    forced = engine == "onnx" or int8
    if tokenizer is None and not forced:
        return {}
    if engine == "torch":
        return {"engine": "torch", "engine_reason": "options.engine says so"}
    try:
        facts = _swap(
            _supported_encoder(model, tokenizer, context), tokenizer, context, changed, forced=forced
        )
    except _Unsupported as error:
        if forced:
            option = "precision: int8" if int8 else "engine: onnx"
            raise BundleError(f"`{option}` cannot be used: {error}") from None
        return {"engine": "torch", "engine_reason": str(error)}
    print(f"The layers run on ONNX Runtime, {facts['engine_reason']}.", file=sys.stderr)
    return facts


def _supported_encoder(model: Any, tokenizer: Any, context: Context) -> Any:
    """Return the model's base encoder, or raise `_Unsupported` if the onnx engine cannot run it."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    encoders = {module.base_model for module in modules if isinstance(module, transformers.PreTrainedModel)}
    encoder = encoders.pop() if len(encoders) == 1 and tokenizer else None
    if not (
        encoder
        and type(encoder).__module__.startswith("transformers.")
        and encoder.config.model_type in _FAMILIES
    ):
        raise _Unsupported(
            f"the onnx engine is for text encoders of these types: {', '.join(sorted(_FAMILIES))}"
        )
    if context.device != "cpu":
        raise _Unsupported("the onnx engine is for the CPU")
    if encoder.dtype != torch.float32 or context.options["int8"]:
        raise _Unsupported("the weights are not float32")
    if getattr(encoder.config, "is_decoder", False) or encoder.config.output_hidden_states:
        raise _Unsupported("the model is set up as a decoder, or reads its inner layers")
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise _Unsupported("the packages onnx and onnxruntime are not both installed")
    return encoder


def _swap(
    encoder: Any, tokenizer: Any, context: Context, changed: Callable[[], str | None], *, forced: bool
) -> dict[str, Any]:
    """Install the fused layers and check them against torch. On any failure, restore torch's layers."""
    if context.memory_limit and not forced:
        raise _Unsupported("memory_limit is set, and trying the onnx engine holds the weights twice")
    if context.options["trust_remote_code"] and not forced:
        raise _Unsupported("the model's own code may look into its layers")
    stack_name, parts = _FAMILIES[encoder.config.model_type]
    stack = encoder.get_submodule(stack_name)
    facts: dict[str, Any] = {"engine": "onnx"}
    torch_layers = stack.layer

    def fuse(*, int8: bool) -> tuple[torch.Tensor, float]:
        torch.set_num_threads(1)  # Little is left for torch, and its idle threads would spin.
        fused = _FusedLayers(
            torch_layers, parts, encoder.config.num_attention_heads, context.threads, int8=int8
        )
        stack.layer = torch.nn.ModuleList([fused])
        return _trial(encoder, tokenizer)

    try:
        expected, torch_seconds = _trial(encoder, tokenizer)
        actual, seconds = fuse(int8=False)
        if (
            not torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * float(expected.abs().max()))
            or changed()
        ):
            raise _Unsupported("the onnx engine does not give this model's outputs")
        if seconds >= torch_seconds and not forced:
            raise _Unsupported(f"the onnx engine took {seconds / torch_seconds:.2f} times as long")
        if context.options["precision"] == "int8":
            actual, seconds = fuse(int8=True)
            facts["int8_cosine"] = round(
                float(torch.cosine_similarity(actual.sum(1), expected.sum(1)).mean()), 4
            )
    except Exception as error:
        stack.layer = torch_layers
        torch.set_num_threads(context.threads)
        if isinstance(error, _Unsupported):
            raise error from None
        raise _Unsupported(f"its trial failed: {error!r}"[:300]) from None
    agreement = ""
    if cosine := facts.get("int8_cosine"):
        agreement = f", in int8 with a mean cosine of {cosine} to it"
    return facts | {"engine_reason": f"{torch_seconds / seconds:.1f} times as fast as torch{agreement}"}


def _trial(encoder: Any, tokenizer: Any) -> tuple[torch.Tensor, float]:
    """The hidden states of some texts as a padded batch, and the best time for one of them alone."""
    max_length = min(64, encoder.config.max_position_embeddings - 2)
    batch, single = (
        tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        for texts in ([*TEXTS], [TEXTS[-1]])
    )
    times = []
    with torch.inference_mode():
        for _ in range(4):
            started = time.perf_counter()
            encoder(**single)
            times.append(time.perf_counter() - started)
        return encoder(**batch)[0] * batch["attention_mask"][..., None], min(times)
