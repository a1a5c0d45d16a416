"""The rules for moving a part of a transformers model to ONNX Runtime, whatever its kind."""

import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from backends.engines.lanes import Lanes
from backends.errors import BundleError
from backends.plugins.context import Context

_LIBRARIES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO"}
_TOLERANCE = 1e-4
# Lanes need another copy of the weights, and a larger model's products keep all cores busy anyway.
_MAX_WEIGHTS_FOR_LANES = 100_000_000


class Unsupported(Exception):
    """The onnx engine is not used for this model. The message says why."""


def is_forced(context: Context) -> bool:
    return bool(context.options["engine"] == "onnx" or context.options["precision"] != "full")


def choose(context: Context, install: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `install` if the options allow, and return the `facts` to report.

    It moves the model and returns its own facts, or else raises, and leaves the model as it was.
    """
    if context.options["engine"] == "torch":
        return {"engine": "torch", "engine_reason": "options.engine says so"}
    try:
        facts = install()
    except Exception as error:
        torch.set_num_threads(context.threads)
        reason = str(error) if isinstance(error, Unsupported) else f"its trial failed: {error!r}"[:300]
        if is_forced(context):
            key = "engine" if context.options["precision"] == "full" else "precision"
            raise BundleError(
                f"`{key}: {context.options[key]}` cannot be used: {reason}. Leave options.{key} out"
            ) from None
        return {"engine": "torch", "engine_reason": reason}
    facts = {"engine": "onnx", **facts}
    print(f"The layers run on {_LIBRARIES[facts['engine']]}, {facts['engine_reason']}.", file=sys.stderr)
    return facts


def check_available(model: Any, context: Context) -> None:
    """Raise `Unsupported` unless the device, the options and the packages let the engine be tried."""
    if context.device != "cpu":
        if context.options["precision"] == "bfloat16":
            raise Unsupported("it is for the CPU; on a GPU, set `dtype: bfloat16`")
        raise Unsupported("the onnx engine is for the CPU")
    if model.dtype != torch.float32 or context.options["int8"]:
        raise Unsupported("the weights are not float32")
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise Unsupported("the packages onnx and onnxruntime are not both installed")
    if context.memory_limit and not is_forced(context):
        raise Unsupported("memory_limit is set, and trying the onnx engine holds the weights twice")
    if context.options["trust_remote_code"] and not is_forced(context):
        raise Unsupported("the model's own code may look into its layers")


def lanes_for(module: Any, context: Context) -> Lanes | None:
    is_small = sum(weight.numel() for weight in module.parameters()) <= _MAX_WEIGHTS_FOR_LANES
    return Lanes(context.threads) if context.threads > 1 and is_small and not context.memory_limit else None


def check_outputs(actual: torch.Tensor, expected: torch.Tensor, changed: Callable[[], str | None]) -> None:
    """`changed` says how the whole model's answer differs from what it was at first, if it does."""
    if (
        not torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * float(expected.abs().max()))
        or changed()
    ):
        raise Unsupported("the onnx engine does not give this model's outputs")


def check_speed(seconds: float, torch_seconds: float, context: Context) -> None:
    if seconds >= torch_seconds and not is_forced(context):
        raise Unsupported(f"the onnx engine took {seconds / torch_seconds:.2f} times as long")


def best_seconds(run: Callable[[], Any]) -> float:
    times = []
    with torch.inference_mode():
        for _ in range(4):
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
    return min(times)
