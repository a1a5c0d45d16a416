"""Write and compile OpenVINO graphs. Other modules import OpenVINO from here, so that it sends nothing."""

import sys
from typing import Any

import numpy as np
import torch

# Importing openvino sends a usage event, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13 as ops  # noqa: E402
from openvino._offline_transformations import paged_attention_transformation  # noqa: E402

__all__ = ["openvino", "ops", "paged_attention_transformation"]

Node = Any


def compile_for_cpu(graph: Any, threads: int, properties: dict[str, Any]) -> Any:
    # With pinning, every worker would choose the same cores.
    sharing_cores = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return openvino.Core().compile_model(graph, "CPU", sharing_cores | properties)


def parameter(name: str, shape: list[int], dtype: Any) -> Node:
    node = ops.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


def reshaped(values: Node, shape: list[int]) -> Node:
    """A 0 in the shape keeps that axis's size."""
    return ops.reshape(values, integers(shape), special_zero=True)


def swap_heads_and_tokens(values: Node) -> Node:
    """Transpose between [batch, tokens, heads, size] and [batch, heads, tokens, size]."""
    return ops.transpose(values, integers([0, 2, 1, 3]))


def floats(values: torch.Tensor | float) -> Node:
    return ops.constant(torch.as_tensor(values).detach().float().contiguous().numpy())


def integers(values: list[int] | int) -> Node:
    return ops.constant(np.array(values, np.int64))
