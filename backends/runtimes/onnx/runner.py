"""An ONNX Runtime session as a runner."""

import ctypes
import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from backends.engines.onnx_sessions import open_session
from backends.errors import BundleError, is_out_of_memory
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.runtimes.onnx import graph as onnx_graph
from backends.runtimes.onnx import nodes, scores, types
from backends.tensors import containers
from backends.tensors.conversion import Outputs, Tensors, from_bfloat16, to_bfloat16
from backends.tensors.runner import TensorRunner

_WITH_ARENA = ("CUDAExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")
_BFLOAT16 = 16  # TensorProto.BFLOAT16


class OnnxRunner(TensorRunner):
    """Runs an ONNX Runtime session. One worker owns it."""

    def __init__(self, file: Path, context: Context) -> None:
        if context.device != "cpu" and not context.onnx_providers:
            raise BundleError(f'the onnx runtime cannot use the device "{context.device}"; use "cpu"')
        self._session = open_session(file, context.onnx_providers, context.threads)
        self._arena = "gpu:0" if self._session.get_providers()[0] in _WITH_ARENA else None
        self._run_options: Any = None
        graph = nodes.Graph(file)
        inputs, outputs = self._read_signature(graph)
        # Dynamic quantisation takes its scale from the whole batch.
        quantised = any(name.startswith("DynamicQuantize") for name in onnx_graph.scan(file).operators)
        shared = [
            spec.name
            for spec in (*self._overridable_weights, *inputs)
            if spec in self._overridable_weights or spec.shape == ()
        ]
        super().__init__(
            context, inputs, outputs, batchable=self._only_tensors and not quantised, shared=shared
        )
        # ONNX Runtime takes any shape for a scalar, and models that are declared carelessly rely on that.
        accepted = [
            spec if spec.dtype == "string" else dataclasses.replace(spec, shape=spec.shape or None)
            for spec in self.inputs
        ]
        self._accepted_inputs = [*accepted, *self._overridable_weights]
        if self._scores:
            self._columns = scores.Columns(graph, self._scores, outputs, context)
            if not context.options.get("activation") and self._gives_probabilities(graph, self._scores):
                self.probabilities = [self._scores]

    def run(self, feed: Tensors) -> dict[str, Any]:
        """Run the session, retrying once if the GPU's memory arena is full.

        The arena keeps blocks of every size asked for. Once it has filled up, every later run shrinks it.
        """
        try:
            return self._run(feed)
        except Exception as error:
            if self._run_options or not (self._arena and is_out_of_memory(error)):
                raise
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arena)
        return self._run(feed)

    def _read_signature(self, graph: nodes.Graph) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """The inputs and the outputs. Initialisers that a request may replace are not listed among them."""
        session = self._session
        scalars = graph.scalars()
        input_nodes, results = session.get_inputs(), session.get_outputs()
        inputs = [types.spec_of(node, "input", scalars) for node in input_nodes]
        self._overridable_weights = [
            dataclasses.replace(types.spec_of(node, "input", scalars), required=False)
            for node in session.get_overridable_initializers()
            if types.is_supported(node.type, "input")
        ]
        self._input_readers = {
            node.name: types.reader_of(node.type)
            for node, spec in zip(input_nodes, inputs, strict=True)
            if spec.dtype == containers.JSON
        }
        zipmaps = {
            node.name: graph.classes(node.name) for node in results if node.type.startswith("seq(map(")
        }
        self._zipmap_classes = {name: classes for name, classes in zipmaps.items() if classes}
        outputs = [
            TensorSpec(node.name, "float32", ("batch", len(self._zipmap_classes[node.name])))
            if node.name in self._zipmap_classes
            else types.spec_of(node, "output", scalars)
            for node in results
        ]
        self._only_tensors = all(node.type.startswith("tensor(") for node in results)
        self._has_bfloat16 = any(spec.dtype == "bfloat16" for spec in (*inputs, *outputs))
        if self._has_bfloat16:
            types.refuse_beside_bfloat16(input_nodes, results)
        return inputs, outputs

    def _run(self, feed: Tensors) -> dict[str, Any]:
        feed = {name: value for name, value in feed.items() if value is not None}
        if self._has_bfloat16:  # NumPy has no such type, so these go around the usual conversion.
            specs = (spec for spec in (*self.inputs, *self._overridable_weights) if spec.name in feed)
            values = {spec.name: _to_value(feed[spec.name], spec) for spec in specs}
            results = [*map(_from_value, self._session.run_with_ort_values(None, values, self._run_options))]
        else:
            results = self._session.run(None, feed, self._run_options)
        named = {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}
        if self._only_tensors or self._postprocessed:
            return named
        outputs = Outputs(named)
        tensors = {name: result for name, result in named.items() if result is not None}
        for name, classes in self._zipmap_classes.items():
            rows = [[row[key] for key in classes] for row in named[name]]
            tensors[name] = np.array(rows, np.float32).reshape(-1, len(classes))
        outputs.tensors = tensors
        return outputs

    def _gives_probabilities(self, graph: nodes.Graph, name: str) -> bool:
        """Whether an output holds probabilities. If the operators do not tell, synthetic inputs decide."""
        if graph.is_probability(name, strict=True):
            return True
        if graph.ends_in_a_linear_layer(name):
            return False
        rows = scores.sample_rows(self, name)
        if graph.is_probability(name, strict=False):
            return rows is None or scores.lie_between_0_and_1(rows)
        return rows is not None and scores.are_distributions(rows)

    def _score_rows(self, output: dict[str, Any], context: Context) -> tuple[str, NDArray[Any]]:
        if not self._columns.outputs:
            return super()._score_rows(output, context)
        return str(self._scores), np.column_stack([output[name] for name in self._columns.outputs])

    def _classify(self, row: list[float], context: Context) -> list[dict[str, Any]]:
        return self._columns.classify(row, context)


def _to_value(array: NDArray[Any], spec: TensorSpec) -> Any:
    if spec.dtype != "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy(array.copy(order="C"))
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(to_bfloat16(array), _BFLOAT16)


def _from_value(value: Any) -> Any:
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    size = 2 * math.prod(value.shape())  # Older releases have no `tensor_size_in_bytes`.
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), size), np.uint16)
    return from_bfloat16(bits).reshape(value.shape())
