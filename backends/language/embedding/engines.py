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
"""Where each keeps its layers, and in a layer the parts of a `fused_graph.Layer`."""

PADDING = 0.02
"""What a padding token still costs, beside a real one: it is embedded and pooled."""

_TOLERANCE = 1e-4
_TOKENS_PER_RUN = 256  # More gain nothing, and leave the processor's cache.
_TEXTS = (
    "Hello.",
    "where is the nearest railway station",
    "The parcel came two days late, and the lid of the teapot was cracked.",
    "Rain is likely in the north by Thursday; the coast stays dry, with highs of 18 to 21 degrees.",
    "def mean(values): return sum(values) / len(values)",
    "Wir treffen uns morgen um halb neun vor dem Rathaus.",
    "A river slows where its valley widens, and drops the sand that it has carried from the hills. Over the "
    "centuries the sand builds a plain, on which people farm, since each flood renews the soil.",
)


class _FusedLayers(torch.nn.Module):
    """Stands where all the layers stood."""

    def __init__(self, layers: Any, parts: str, heads: int, threads: int, *, int8: bool) -> None:
        from backends.language.embedding.fused_graph import FusedGraph, Layer
        from backends.onnx_sessions import open_session

        super().__init__()
        graph = FusedGraph(
            [Layer(*map(each.get_submodule, parts.split())) for each in layers], heads, int8=int8
        )
        self._session = open_session(graph.model, [], threads, graph.weights)
        # int8 takes its scale from all that runs together, so batch mates would change an answer.
        self._tokens_per_run = 1 if int8 else _TOKENS_PER_RUN

    def forward(self, hidden: torch.Tensor, attention_mask: Any = None, *_: Any, **__: Any) -> torch.Tensor:
        real = np.ones(hidden.shape[:2], bool)
        if attention_mask is not None:  # [batch, 1, queries, keys], as booleans or to be added.
            keys = attention_mask[:, 0, 0].numpy()
            real = keys if keys.dtype == bool else keys == 0
        tokens, start = hidden.detach().numpy()[real], 0
        for lengths in self._runs(real.sum(axis=1).tolist()):
            part, start = tokens[start : start + sum(lengths)], start + sum(lengths)
            [part[:]] = self._session.run(None, {"hidden": part, "lengths": np.array(lengths)})
        result = np.zeros(hidden.shape, np.float32)
        result[real] = tokens
        return torch.from_numpy(result)

    def _runs(self, lengths: list[int]) -> Iterator[list[int]]:
        run: list[int] = []
        for length in filter(None, lengths):
            if sum(run := [*run, length]) >= self._tokens_per_run:
                yield run
                run = []
        if run:
            yield run


class _Unfit(Exception):
    pass


def choose(model: Any, tokenizer: Any, context: Context, changed: Callable[[], str | None]) -> dict[str, Any]:
    """Swaps the model's layers, or leaves them. Gives the facts to show of that.

    `changed` says how the whole model's answer differs from what it was at first, if it does.
    """
    engine, int8 = context.options["engine"], context.options["precision"] == "int8"
    if engine == "torch" and int8:
        raise BundleError("`precision: int8` runs on the onnx engine; leave options.engine out")
    insist = engine == "onnx" or int8
    if tokenizer is None and not insist:
        return {}
    if engine == "torch":
        return {"engine": "torch", "engine_reason": "options.engine says so"}
    try:
        facts = _swap(_body(model, tokenizer, context), tokenizer, context, changed, insist=insist)
    except _Unfit as error:
        if insist:
            raise BundleError(
                f"`{'precision: int8' if int8 else 'engine: onnx'}` cannot be used: {error}"
            ) from None
        return {"engine": "torch", "engine_reason": str(error)}
    print(f"The layers run on ONNX Runtime, {facts['engine_reason']}.", file=sys.stderr)
    return facts


def _body(model: Any, tokenizer: Any, context: Context) -> Any:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    bodies = {each.base_model for each in modules if isinstance(each, transformers.PreTrainedModel)}
    body = bodies.pop() if len(bodies) == 1 and tokenizer else None
    if not (
        body and type(body).__module__.startswith("transformers.") and body.config.model_type in _FAMILIES
    ):
        raise _Unfit(f"the onnx engine is for text encoders of these types: {', '.join(sorted(_FAMILIES))}")
    if context.device != "cpu":
        raise _Unfit("the onnx engine is for the CPU")
    if body.dtype != torch.float32 or context.options["int8"]:
        raise _Unfit("the weights are not float32")
    if getattr(body.config, "is_decoder", False) or body.config.output_hidden_states:
        raise _Unfit("the model is set up as a decoder, or reads its inner layers")
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise _Unfit("the packages onnx and onnxruntime are not both installed")
    return body


def _swap(
    body: Any, tokenizer: Any, context: Context, changed: Callable[[], str | None], *, insist: bool
) -> dict[str, Any]:
    if context.memory_limit and not insist:
        raise _Unfit("memory_limit is set, and trying the onnx engine holds the weights twice")
    if context.options["trust_remote_code"] and not insist:
        raise _Unfit("the model's own code may look into its layers")
    place, parts = _FAMILIES[body.config.model_type]
    stack, facts = body.get_submodule(place), dict[str, Any](engine="onnx")
    own = stack.layer

    def fuse(*, int8: bool) -> tuple[torch.Tensor, float]:
        torch.set_num_threads(1)  # Little is left for torch, and its idle threads would spin.
        fused = _FusedLayers(own, parts, body.config.num_attention_heads, context.threads, int8=int8)
        stack.layer = torch.nn.ModuleList([fused])
        return _trial(body, tokenizer)

    try:
        expected, own_seconds = _trial(body, tokenizer)
        got, seconds = fuse(int8=False)
        if (
            not torch.allclose(got, expected, rtol=0, atol=_TOLERANCE * float(expected.abs().max()))
            or changed()
        ):
            raise _Unfit("the onnx engine does not give this model's outputs")
        if seconds >= own_seconds and not insist:
            raise _Unfit(f"the onnx engine took {seconds / own_seconds:.2f} times as long")
        if context.options["precision"] == "int8":
            got, seconds = fuse(int8=True)
            facts["int8_cosine"] = round(
                float(torch.cosine_similarity(got.sum(1), expected.sum(1)).mean()), 4
            )
    except Exception as error:
        stack.layer = own
        torch.set_num_threads(context.threads)
        raise error if isinstance(error, _Unfit) else _Unfit(f"its trial failed: {error!r}"[:300]) from None
    agreement = (
        f", in int8 with a mean cosine of {cosine} to it" if (cosine := facts.get("int8_cosine")) else ""
    )
    return facts | {"engine_reason": f"{own_seconds / seconds:.1f} times as fast as torch{agreement}"}


def _trial(body: Any, tokenizer: Any) -> tuple[torch.Tensor, float]:
    """The hidden states of some texts as a padded batch, and the best time for one of them alone."""
    longest = min(64, body.config.max_position_embeddings - 2)
    batch, one = (
        tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        for texts in ([*_TEXTS], [_TEXTS[-1]])
    )
    times = []
    with torch.inference_mode():
        for _ in range(4):
            started = time.perf_counter()
            body(**one)
            times.append(time.perf_counter() - started)
        return body(**batch)[0] * batch["attention_mask"][..., None], min(times)
