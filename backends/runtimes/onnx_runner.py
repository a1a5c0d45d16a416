"""An ONNX Runtime session as a runner."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from backends.context import Context
from backends.errors import BundleError
from backends.memory import is_out_of_memory
from backends.onnx_sessions import open_session
from backends.runner import TensorSpec
from backends.runtimes import onnx_graph
from backends.tensor_runner import TensorRunner
from backends.tensors import Tensors, from_bfloat16, to_bfloat16

_DTYPES = {"float": "float32", "double": "float64"}
_WITH_ARENA = ("CUDAExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")
_BFLOAT16 = 16  # TensorProto.BFLOAT16


class OnnxRunner(TensorRunner):
    def __init__(self, file: Path, context: Context) -> None:
        if context.device != "cpu" and not context.onnx_providers:
            raise BundleError(f'the onnx runtime cannot use the device "{context.device}"; use "cpu"')
        self._session = open_session(file, context.onnx_providers, context.threads)
        self._arena = "gpu:0" if self._session.get_providers()[0] in _WITH_ARENA else None
        self._run_options: Any = None
        inputs = [*map(_spec, self._session.get_inputs())]
        outputs = [*map(_spec, self._session.get_outputs())]
        self._has_bfloat16 = any(spec.dtype == "bfloat16" for spec in (*inputs, *outputs))
        graph = onnx_graph.scan(file)
        self.probabilities = graph.probabilities
        # Dynamic quantisation takes its scale from the whole batch.
        quantised = any(name.startswith("DynamicQuantize") for name in graph.operators)
        only_tensors = all(spec.dtype for spec in outputs)
        super().__init__(context, inputs, outputs, batchable=only_tensors and not quantised)

    def run(self, feed: Tensors) -> dict[str, Any]:
        """The arena keeps blocks of every size asked for. Once it has filled, each run frees them."""
        try:
            return self._run(feed)
        except Exception as error:
            if self._run_options or not (self._arena and is_out_of_memory(error)):
                raise
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arena)
        return self._run(feed)

    def _run(self, feed: Tensors) -> dict[str, Any]:
        if self._has_bfloat16:  # NumPy has no such type, so these go around the usual conversion.
            values = {spec.name: _to_value(feed[spec.name], spec) for spec in self.inputs}
            results = [*map(_from_value, self._session.run_with_ort_values(None, values, self._run_options))]
        else:
            results = self._session.run(None, feed, self._run_options)
        return {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}


def _spec(node: Any) -> TensorSpec:
    if not node.type.startswith("tensor("):
        return TensorSpec(node.name)
    element = node.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple("any" if size is None else size for size in node.shape)
    # ONNX Runtime reports a scalar and an unknown rank alike.
    return TensorSpec(node.name, _DTYPES.get(element, element), shape or None)


def _to_value(array: NDArray[Any], spec: TensorSpec) -> Any:
    if spec.dtype != "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy(array.copy(order="C"))
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(to_bfloat16(array), _BFLOAT16)


def _from_value(value: Any) -> Any:
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint16)
    return from_bfloat16(bits).reshape(value.shape())
