"""Run an image classifier on ONNX Runtime, whose convolutions are faster than torch's on a CPU."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import PIL.Image
import torch
from transformers.modeling_outputs import ImageClassifierOutput

from backends.engines.lanes import Lanes
from backends.huggingface import onnx_engine
from backends.huggingface.onnx_engine import Unsupported
from backends.plugins.context import Context
from backends.runtimes.transformers.tasks import ImageClassifier

# These do the same for every picture of one size, so one trace stands for all.
_FAMILIES = ("convnext", "convnextv2", "efficientnet", "mobilenet_v1", "mobilenet_v2", "regnet", "resnet")


class _Traced:
    """Takes the place of the model's `forward`, for pictures of the size that it was traced with."""

    def __init__(self, model: Any, pixels: torch.Tensor, threads: int, lanes: Lanes | None) -> None:
        from backends.engines.onnx_sessions import LaneSession

        self._shape = pixels.shape[1:]
        self._torch_forward = model.forward
        graph: Any = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):  # About tracing, which the trial checks.
            # The newer exporter takes far longer, and needs another package.
            torch.onnx.export(_Logits(model).eval(), (pixels,), graph, input_names=["pixels"], dynamo=False)
        self._session = LaneSession(graph.getvalue(), threads, lanes)

    def __call__(self, pixel_values: torch.Tensor, **others: Any) -> Any:
        if pixel_values.shape[1:] != self._shape:
            return self._torch_forward(pixel_values, **others)
        rows = [self._session.run({"pixels": row[None].contiguous().numpy()})[0] for row in pixel_values]
        return ImageClassifierOutput(logits=torch.cat([*map(torch.from_numpy, rows)]))


class _Logits(torch.nn.Module):
    """Wraps a classifier while it is traced, so that its output is a plain tensor."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model(pixels).logits


def install(runner: ImageClassifier, context: Context, changed: Callable[[], str | None]) -> dict[str, Any]:
    """Move the runner's model, for `onnx_engine.choose`."""
    model = runner.model
    if context.options["precision"] != "full":
        raise Unsupported("it is for text encoders")
    if model.config.model_type not in _FAMILIES or not type(model).__module__.startswith("transformers."):
        raise Unsupported(f"the onnx engine is for image classifiers of these types: {', '.join(_FAMILIES)}")
    onnx_engine.check_available(model, context)
    wide, tall = (
        runner.pixels(PIL.Image.linear_gradient("L").resize(size).convert("RGB"))
        for size in ((96, 64), (64, 96))
    )
    if wide.shape != tall.shape:
        raise Unsupported("its pictures do not all have one size")
    noise = torch.randn(wide.shape, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        expected = model(torch.cat([wide, noise])).logits
    torch_seconds = onnx_engine.best_seconds(lambda: model(wide))
    lanes = onnx_engine.lanes_for(model, context)
    torch_forward = model.forward
    try:
        model.forward = _Traced(model, wide, context.threads, lanes)
        torch.set_num_threads(1)  # Little is left for torch.
        onnx_engine.check_outputs(model(torch.cat([wide, noise])).logits, expected, changed)
        seconds = onnx_engine.best_seconds(lambda: model(wide))
        onnx_engine.check_speed(seconds, torch_seconds, context)
    except Exception:
        model.forward = torch_forward
        raise
    runner.lanes = lanes
    return {"engine_reason": f"{torch_seconds / seconds:.1f} times as fast as torch"}
