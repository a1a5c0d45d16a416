"""Write a Llama-like model as an OpenVINO graph.

The graph has the shape of an exported stateful model, as OpenVINO's own transformation to paged attention
expects, and spells out each operation in the way that its CPU plugin fuses.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from backends.engines.openvino_graphs import (
    Node,
    floats,
    integers,
    openvino,
    ops,
    paged_attention_transformation,
    parameter,
    reshaped,
    swap_heads_and_tokens,
)
from backends.language.generation.openvino_engine.weights import Matrix, Quantised, stacked

_TO_THE_END = 2**63 - 1


def build(model: Any, matrix_of: Callable[[Any], Matrix]) -> Any:
    """Return a graph that takes a packed row with its blocks, and gives the logits at the places `kept`.

    `model` is the transformers model, and `matrix_of` gives the matrix of its linear layers and embedding.
    """
    graph = _Writer(model, matrix_of).write()
    paged_attention_transformation(graph)
    graph.validate_nodes_and_infer_types()
    return graph


class _Writer:
    """Holds the nodes that all layers share, while `build` writes one graph."""

    def __init__(self, model: Any, matrix_of: Callable[[Any], Matrix]) -> None:
        self._model = model
        self._matrix_of = matrix_of
        self._heads = model.config.num_attention_heads
        self._key_heads = model.config.num_key_value_heads
        self._head_size = model.model.layers[0].self_attn.head_dim
        self._inputs = {
            "input_ids": parameter("input_ids", [-1, -1], np.int64),
            "position_ids": parameter("position_ids", [-1, -1], np.int64),
            "kept": parameter("kept", [-1], np.int64),
            # The transformation removes these two.
            "attention_mask": parameter("attention_mask", [-1, -1], np.int64),
            "beam_idx": parameter("beam_idx", [-1], np.int32),
        }
        self._state_writes: list[Node] = []
        rotary = model.model.rotary_emb
        positions = ops.unsqueeze(ops.convert(self._inputs["position_ids"], np.float32), integers([1, 3]))
        angles = positions * floats(rotary.inv_freq.repeat(2))
        self._cos = ops.cos(angles) * floats(rotary.attention_scaling)
        self._sin = ops.sin(angles) * floats(rotary.attention_scaling)

    def write(self) -> Any:
        body = self._model.model
        table = _matrix(self._matrix_of(body.embed_tokens))
        hidden = ops.gather(table, self._inputs["input_ids"], integers(0))
        for layer in body.layers:
            hidden = hidden + self._attention(_norm(hidden, layer.input_layernorm), layer.self_attn)
            hidden = hidden + self._feed_forward(_norm(hidden, layer.post_attention_layernorm), layer.mlp)
        # After the transformation, the tokens lie along the first axis.
        hidden = ops.gather(hidden, self._inputs["kept"], integers(0))
        logits = self._linear(_norm(hidden, body.norm), self._model.lm_head)
        return openvino.Model([ops.result(logits)], self._state_writes, [*self._inputs.values()])

    def _linear(self, values: Node, layer: Any) -> Node:
        [product] = self._linears(values, layer)
        return product

    def _linears(self, values: Node, *layers: Any) -> list[Node]:
        """Apply several layers to the same values: as one product, unless their matrices differ in type."""
        matrices = [*map(self._matrix_of, layers)]
        if len(layers) > 1 and (whole := stacked(matrices)) is not None:
            sizes = integers([layer.out_features for layer in layers])
            products = ops.variadic_split(_product(values, whole), integers(-1), sizes).outputs()
        else:
            products = [_product(values, matrix) for matrix in matrices]
        return [
            product if layer.bias is None else ops.add(product, floats(layer.bias))
            for product, layer in zip(products, layers, strict=True)
        ]

    def _feed_forward(self, hidden: Node, mlp: Any) -> Node:
        gate, up = self._linears(hidden, mlp.gate_proj, mlp.up_proj)
        return self._linear(ops.multiply(ops.swish(gate), up), mlp.down_proj)

    def _attention(self, hidden: Node, attention: Any) -> Node:
        query, key, value = self._linears(hidden, attention.q_proj, attention.k_proj, attention.v_proj)
        query = self._in_heads(query, self._heads, getattr(attention, "q_norm", None))
        key = self._in_heads(key, self._key_heads, getattr(attention, "k_norm", None))
        value = self._in_heads(value, self._key_heads, None)
        result = ops.scaled_dot_product_attention(
            self._rotated(query),
            self._with_cached(self._rotated(key)),
            self._with_cached(value),
            attention_mask=floats(0),
            scale=floats(attention.scaling),
            causal=True,
        )
        result = swap_heads_and_tokens(result)
        return self._linear(reshaped(result, [0, 0, self._heads * self._head_size]), attention.o_proj)

    def _in_heads(self, projected: Node, heads: int, norm: Any) -> Node:
        """Reshape to [batch, heads, tokens, size]."""
        values = reshaped(projected, [0, 0, heads, self._head_size])
        if norm is not None:
            values = _norm(values, norm)
        return swap_heads_and_tokens(values)

    def _rotated(self, values: Node) -> Node:
        half = self._head_size // 2
        first, second = (
            ops.slice(values, integers([start]), integers([stop]), integers([1]), integers([3]))
            for start, stop in ((0, half), (half, _TO_THE_END))
        )
        return values * self._cos + ops.concat([second * floats(-1), first], axis=-1) * self._sin

    def _with_cached(self, new: Node) -> Node:
        """Append keys or values to a state variable, and repeat the whole for the heads that share them."""
        info = openvino.op.util.VariableInfo()
        info.variable_id = f"past.{len(self._state_writes)}"
        info.data_shape = openvino.PartialShape([-1, self._key_heads, -1, self._head_size])
        info.data_type = openvino.Type.f32
        variable = openvino.op.util.Variable(info)
        past = ops.read_value(floats(torch.zeros(1, self._key_heads, 0, self._head_size)), variable)
        whole = ops.concat([ops.gather(past, self._inputs["beam_idx"], integers(0)), new], axis=2)
        self._state_writes.append(ops.assign(whole, variable))
        repeats = integers([1, 1, self._heads // self._key_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(whole, integers(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return reshaped(repeated, [0, self._heads, -1, self._head_size])


def _norm(values: Node, norm: Any) -> Node:
    mean_square = ops.reduce_mean(ops.power(values, floats(2)), integers([-1]), keep_dims=True)
    factor = ops.power(ops.sqrt(mean_square + floats(norm.variance_epsilon)), floats(-1))
    return values * factor * floats(norm.weight)


def _product(values: Node, matrix: Matrix) -> Node:
    return ops.matmul(values, _matrix(matrix), transpose_a=False, transpose_b=True)


def _matrix(matrix: Matrix) -> Node:
    """A constant, and the steps that make it float32. OpenVINO does those inside the product if it can."""
    if not isinstance(matrix, Quantised):
        kind = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}[matrix.dtype]
        return ops.convert(_constant(matrix, matrix.shape, kind), np.float32)
    rows, groups, size = matrix.values.shape
    shape = [rows, size] if groups == 1 else [rows, groups, size]
    if matrix.bits == 4:
        pairs = matrix.values.reshape(-1, 2).view(torch.uint8)
        values = _constant(pairs[:, 0] | pairs[:, 1] << 4, shape, "u4")
    else:
        values = _constant(matrix.values, shape, "i8")
    values = ops.convert(values, np.float32)
    if matrix.zero_points is not None:
        values = values - floats(matrix.zero_points.reshape(*shape[:-1], 1))
    values = values * floats(matrix.scales.reshape(*shape[:-1], 1))
    return values if groups == 1 else reshaped(values, [rows, groups * size])


def _constant(data: torch.Tensor, shape: Any, kind: str) -> Node:
    """Copy a tensor's bytes. NumPy, through which they go, has no type for bfloat16 or for 4 bits."""
    raw = data.detach().contiguous().view(torch.uint8).numpy()
    tensor = openvino.Tensor(raw, openvino.Shape([*shape]), getattr(openvino.Type, kind))
    return openvino.op.Constant(tensor, shared_memory=False)
