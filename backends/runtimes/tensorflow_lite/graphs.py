"""Find a TFLite file's probability outputs. It is parsed here, as the interpreter shows only one subgraph."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from backends.runtimes import probabilities

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_NUMBERS = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")


def probability_outputs(file: Path, signature: str | None) -> set[int]:
    """The indices of the tensors that the signature gives, and that are probabilities already."""
    model = schema.Model.GetRootAs(np.memmap(file, mode="r").data, 0)
    signatures = map(model.SignatureDefs, range(model.SignatureDefsLength()))
    chosen = (entry.SubgraphIndex() for entry in signatures if entry.SignatureKey().decode() == signature)
    graph = model.Subgraphs(next(chosen, 0))
    producers = {}
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        codes = model.OperatorCodes(operator.OpcodeIndex())
        name = _OPERATORS.get(max(codes.BuiltinCode(), codes.DeprecatedBuiltinCode()), "")
        inputs = [*map(operator.Inputs, range(operator.InputsLength()))]
        for index in map(operator.Outputs, range(operator.OutputsLength())):
            producers[index] = probabilities.Node(name, inputs)

    def producer(index: int) -> probabilities.Node:
        if index < 0:  # An operand that is left out.
            return probabilities.UNKNOWN
        return producers.get(index) or _constant(model, graph.Tensors(index))

    outputs = map(graph.Outputs, range(graph.OutputsLength()))
    return {
        index for index in outputs if probabilities.is_probability(index, producer, probabilities.PERCENT)
    }


def _constant(model: Any, tensor: Any) -> probabilities.Node:
    """Return a constant tensor's node. Inputs and variables have no data, and are unknown."""
    buffer = model.Buffers(tensor.Buffer())
    dtype = _DTYPES.get(tensor.Type())
    if dtype not in _NUMBERS or not 0 < buffer.DataLength() <= probabilities.MAX_CONSTANT_SIZE:
        return probabilities.UNKNOWN
    values = np.frombuffer(buffer.DataAsNumpy().tobytes(), dtype).astype(np.float64)
    if (quantisation := tensor.Quantization()) and quantisation.ScaleLength():
        zero = quantisation.ZeroPoint(0) if quantisation.ZeroPointLength() else 0
        values = (values - zero) * quantisation.ScaleAsNumpy().max()
    return probabilities.constant(values)
