"""The layers of a BERT-like encoder in bfloat16, on OpenVINO. ONNX Runtime has no such products on a CPU."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backends.engines.lanes import Lanes
from backends.engines.openvino_graphs import (
    Node,
    compile_for_cpu,
    floats,
    integers,
    openvino,
    ops,
    parameter,
    reshaped,
    swap_heads_and_tokens,
)
from backends.language.embedding.fused_graph import Layer

_TILE_ROWS = 16  # AMX multiplies so many rows at a time anyway.


def is_supported() -> bool:
    """Whether the processor has instructions for bfloat16."""
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Bfloat16Session:
    """Stands in for the `LaneSession` of a `FusedGraph`. Each thread that runs it has its own request."""

    def __init__(self, layers: Sequence[Layer], heads: int, threads: int, lanes: Lanes | None) -> None:
        graph = _graph(layers, heads)
        precision = {"INFERENCE_PRECISION_HINT": "bf16"}
        self._lanes = lanes
        self._for_one = self._for_lanes = compile_for_cpu(graph, threads, precision)
        if lanes:
            self._for_lanes = compile_for_cpu(graph, lanes.count, precision | {"NUM_STREAMS": lanes.count})
        self._own = threading.local()

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self._lanes is None or not self._lanes.in_lane:
            return self._infer(self._for_one, inputs)
        with self._lanes.in_parallel():
            return self._infer(self._for_lanes, inputs)

    def _infer(self, compiled: Any, inputs: Mapping[str, Any]) -> list[Any]:
        if not hasattr(self._own, "request"):
            self._own.request = compiled.create_infer_request()
        tokens = len(inputs["hidden"])
        padding = -tokens % _bucket_step(tokens)
        hidden = np.pad(inputs["hidden"], [(0, padding), (0, 0)])
        mask = _block_diagonal_mask(inputs["lengths"], padding)
        return [self._own.request.infer([hidden[None], mask[None, None]])[0][0, :tokens]]


def _bucket_step(tokens: int) -> int:
    """Return the multiple to pad a run to. OpenVINO keeps megabytes of kernels for each length it sees."""
    return max(_TILE_ROWS, 1 << max(tokens.bit_length() - 4, 0))


def _block_diagonal_mask(lengths: Any, padding: int) -> Any:
    """The mask to add to attention's scores, as [queries, keys]. The padding is a sequence of its own."""
    keys = np.repeat(np.arange(len(lengths) + 1), [*lengths, padding])
    queries = keys if len(lengths) > 1 else keys[:1]  # A lone text may be long, and one row serves for all.
    return np.where(queries[:, None] == keys, np.float32(0), np.float32(-np.inf))


def _graph(layers: Sequence[Layer], heads: int) -> Any:
    width = layers[0].query.in_features
    first = hidden = parameter("hidden", [1, -1, width], np.float32)
    mask = parameter("mask", [1, 1, -1, -1], np.float32)
    for layer in layers:
        projections = (_linear(hidden, part) for part in (layer.query, layer.key, layer.value))
        in_heads = [
            swap_heads_and_tokens(reshaped(values, [0, 0, heads, width // heads])) for values in projections
        ]
        attended = ops.scaled_dot_product_attention(*in_heads, attention_mask=mask)
        attended = reshaped(swap_heads_and_tokens(attended), [0, 0, width])
        hidden = _norm(hidden + _linear(attended, layer.attention_output), layer.attention_norm)
        intermediate = ops.gelu(_linear(hidden, layer.up), "erf")
        hidden = _norm(hidden + _linear(intermediate, layer.down), layer.output_norm)
    return openvino.Model([hidden], [first, mask])


def _linear(values: Node, layer: Any) -> Node:
    return ops.matmul(values, floats(layer.weight), transpose_a=False, transpose_b=True) + floats(layer.bias)


def _norm(values: Node, norm: Any) -> Node:
    normalised = ops.mvn(
        values, integers([-1]), normalize_variance=True, eps=norm.eps, eps_mode="inside_sqrt"
    )
    return normalised * floats(norm.weight) + floats(norm.bias)
