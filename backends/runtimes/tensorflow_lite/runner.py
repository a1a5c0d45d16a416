"""A LiteRT interpreter as a runner. Callers of a quantised model deal in real numbers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from backends.errors import BundleError, InputError
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.runtimes.tensorflow.signatures import chosen_signature
from backends.runtimes.tensorflow_lite.graphs import probability_outputs
from backends.tensors.conversion import Tensors, as_text, to_numpy
from backends.tensors.runner import KEEPS_STATE, TensorRunner

Details = dict[str, Any]


class LiteRunner(TensorRunner):
    """Runs a LiteRT interpreter, quantising its inputs and dequantising its outputs. One worker owns it."""

    ordered = False

    def __init__(self, file: Path, context: Context) -> None:
        self._interpreter = model = Interpreter(model_path=str(file), num_threads=context.threads)
        self._raw_integers = context.options["raw_integers"]
        self._keeps_state = context.options["allow_state"]
        signatures = model.get_signature_list()
        wanted = context.options["signature"]
        self._signature = chosen_signature(wanted, signatures) if signatures or wanted else None
        self._inputs, self._outputs = self._details("get_input_details"), self._details("get_output_details")
        self._check_operators(model._get_ops_details())
        probability_indices = probability_outputs(file, self._signature)
        self.probabilities = [
            name for name, details in self._outputs.items() if details["index"] in probability_indices
        ]
        inputs, outputs = (
            [self._spec(*pair) for pair in side.items()] for side in (self._inputs, self._outputs)
        )
        # Free axes are 1 until a request comes, which may be too small for the model.
        if not any(-1 in details["shape_signature"][1:] for details in model.get_input_details()):
            model.allocate_tensors()
        super().__init__(context, inputs, outputs, batchable=not self._keeps_state)

    def prepare(self, item: Any, context: Context) -> Tensors:
        """Convert a request to a feed. An array of the model's own integer type counts as quantised."""
        if isinstance(item, Mapping):
            item = {name: self._dequantised(self._inputs.get(name), value) for name, value in item.items()}
        elif len(self._inputs) == 1:
            item = self._dequantised(next(iter(self._inputs.values())), item)
        feed = super().prepare(item, context)
        return {name: self._quantised(name, array) for name, array in feed.items()}

    def run(self, feed: Tensors) -> dict[str, Any]:
        model = self._interpreter
        if not self._keeps_state:
            model.reset_all_variables()  # A recurrent layer would carry one request into the next.
        results = (
            model.get_signature_runner(self._signature)(**feed) if self._signature else self._invoke(feed)
        )
        return {
            name: as_text(name, self._dequantised(details, results[name]))
            for name, details in self._outputs.items()
        }

    def _check_operators(self, operators: list[Details]) -> None:
        """Raise if the main subgraph needs Flex operators, or keeps state without `allow_state`."""
        names = {operator["op_name"] for operator in operators}
        if flex := sorted(name for name in names if name.startswith("Flex")):
            raise BundleError(
                f"the model needs TensorFlow's own operators ({flex[0]}); serve its SavedModel instead"
            )
        if "ASSIGN_VARIABLE" in names and not self._keeps_state:
            raise BundleError(KEEPS_STATE)

    def _invoke(self, feed: Tensors) -> Tensors:
        model = self._interpreter
        for name, array in feed.items():
            model.resize_tensor_input(self._inputs[name]["index"], array.shape)
        model.allocate_tensors()
        for name, array in feed.items():
            model.set_tensor(self._inputs[name]["index"], array)
        model.invoke()
        return {name: model.get_tensor(details["index"]) for name, details in self._outputs.items()}

    def _details(self, method: str) -> dict[str, Details]:
        """Return the inputs' or outputs' details in the file's order, by the signature's names if any."""
        by_tensor_name = {details["name"]: details for details in getattr(self._interpreter, method)()}
        if not self._signature:
            return by_tensor_name
        named = getattr(self._interpreter.get_signature_runner(self._signature), method)()
        order = {name: position for position, name in enumerate(by_tensor_name)}
        return dict(sorted(named.items(), key=lambda pair: order.get(pair[1]["name"], 0)))

    def _spec(self, name: str, details: Details) -> TensorSpec:
        dtype = np.dtype(np.float32 if self._scale(details) else details["dtype"])
        return TensorSpec.of(name, "bytes" if dtype.kind in "SO" else dtype.name, details["shape_signature"])

    def _scale(self, details: Details) -> float:
        """Return a tensor's quantisation scale, or 0 if it is passed unchanged."""
        if self._raw_integers or np.dtype(details["dtype"]).kind not in "iu":
            return 0
        return float(details["quantization"][0])

    def _dequantised(self, details: Details | None, value: Any) -> Any:
        value = to_numpy(value)
        if not details or not self._scale(details) or getattr(value, "dtype", None) != details["dtype"]:
            return value
        return (value.astype(np.float32) - details["quantization"][1]) * np.float32(self._scale(details))

    def _quantised(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        details = self._inputs[name]
        if array.dtype.kind == "O":
            encoded = [value.encode() if isinstance(value, str) else value for value in array.flat]
            return np.array(encoded, dtype=object).reshape(array.shape)
        if not (scale := self._scale(details)):
            return array
        limits = np.iinfo(details["dtype"])
        zero = details["quantization"][1]
        steps = np.round(array / scale + zero)
        width = limits.max - limits.min
        # Calibration leaves some values a little outside. Far outside, they are on another scale.
        if not np.all((limits.min - width <= steps) & (steps <= limits.max + width)):
            raise InputError(
                f'input "{name}" takes numbers from {(limits.min - zero) * scale:.4g} to '
                f"{(limits.max - zero) * scale:.4g}; to send {limits.dtype} values as they are, set "
                "options.raw_integers"
            )
        quantised: NDArray[Any] = np.clip(steps, limits.min, limits.max).astype(details["dtype"])
        return quantised
