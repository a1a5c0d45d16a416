"""The layers of a BERT-like encoder as an ONNX graph with ONNX Runtime's fused operators.

It is written from the weights, not traced: that takes under a second, so there is nothing to cache, and no
fusion can silently fail to match. Sequences lie end to end without padding; attention takes each alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

_MICROSOFT = "com.microsoft"
_INT8_LIMIT = 63  # Without VNNI, a CPU adds pairs of products in 16 bits, and full weights would overflow.


class Layer(NamedTuple):
    """One encoder layer's torch modules: six `Linear` and two `LayerNorm`."""

    query: Any
    key: Any
    value: Any
    attention_output: Any
    attention_norm: Any
    up: Any
    down: Any
    output_norm: Any


class FusedGraph:
    """Builds the serialised ONNX `model` and its external `weights`, from which a session is opened.

    The graph takes `hidden` [tokens, width] and `lengths` [sequences], and returns the new hidden states.
    With `int8`, a run must be one sequence.
    """

    def __init__(self, layers: Sequence[Layer], heads: int, *, int8: bool) -> None:
        self.weights: dict[str, NDArray[Any]] = {}
        """Kept out of the model, which cannot hold more than 2 GB."""
        self._nodes: list[Any] = []
        self._heads = heads
        self._int8 = int8
        hidden = "hidden"
        for layer in layers:
            attended = self._attend(*(self._linear(hidden, projection) for projection in layer[:3]))
            hidden = self._add_and_norm(
                hidden, self._linear(attended, layer.attention_output), layer.attention_norm
            )
            intermediate = self._node("Gelu", self._linear(hidden, layer.up), domain=_MICROSOFT)
            hidden = self._add_and_norm(hidden, self._linear(intermediate, layer.down), layer.output_norm)
        inputs = [_floats("hidden"), helper.make_tensor_value_info("lengths", TensorProto.INT64, None)]
        initializers = [_external_tensor(name, array) for name, array in self.weights.items()]
        graph = helper.make_graph(self._nodes, "encoder", inputs, [_floats(hidden)], initializers)
        operators = [helper.make_opsetid("", 17), helper.make_opsetid(_MICROSOFT, 1)]
        self.model: bytes = helper.make_model(
            graph, opset_imports=operators, ir_version=9
        ).SerializeToString()

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [f"value{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])

    def _weight(self, values: Any) -> str:
        name = f"weight{len(self.weights)}"
        self.weights[name] = np.ascontiguousarray(values.detach() if hasattr(values, "detach") else values)
        return name

    def _linear(self, source: str, layer: Any) -> str:
        bias = self._weight(layer.bias)
        if not self._int8:
            return self._node("Gemm", source, self._weight(layer.weight), bias, transB=1)
        weight = layer.weight.detach().numpy().T
        scale = np.abs(weight).max(axis=0).clip(min=1e-12) / _INT8_LIMIT
        quantised = self._weight((weight / scale).round().astype(np.int8))
        return self._node(
            "DynamicQuantizeMatMul", source, quantised, self._weight(scale), "", bias, domain=_MICROSOFT
        )

    def _add_and_norm(self, residual: str, source: str, norm: Any) -> str:
        """Add the residual and normalise. The fused SkipLayerNormalization is 3 times slower on a CPU."""
        weights = (self._weight(norm.weight), self._weight(norm.bias))
        return self._node(
            "LayerNormalization", self._node("Add", residual, source), *weights, epsilon=norm.eps
        )

    def _attend(self, *projections: str) -> str:
        axis_0 = self._node("Constant", value_ints=[0])
        rows = [self._node("Unsqueeze", projection, axis_0) for projection in projections]
        if self._int8:
            attended = self._node("MultiHeadAttention", *rows, num_heads=self._heads, domain=_MICROSOFT)
        else:
            attended = self._attend_by_sequence(rows)
        return self._node("Squeeze", attended, axis_0)

    def _attend_by_sequence(self, rows: Sequence[str]) -> str:
        names = ["query", "key", "value"]
        attention = helper.make_node(
            "MultiHeadAttention", names, ["attended"], num_heads=self._heads, domain=_MICROSOFT
        )
        body = helper.make_graph([attention], "attention", [*map(_floats, names)], [_floats("attended")])
        split = [self._node("SplitToSequence", row, "lengths", axis=1) for row in rows]
        return self._node("ConcatFromSequence", self._node("SequenceMap", *split, body=body), axis=1)


def _floats(name: str) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def _external_tensor(name: str, array: NDArray[Any]) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=name)
    return tensor
