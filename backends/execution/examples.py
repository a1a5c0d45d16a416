"""Run a bundle's examples, and compare the answers with those that it expects."""

import json
from typing import Any

import msgspec

from backends.errors import BundleError, is_out_of_memory
from backends.execution.comparing import difference
from backends.execution.failures import explain
from backends.execution.pipeline import Pipeline
from backends.messages import Call, Item
from backends.tensors.runner import TensorRunner

_DEFAULT_TOLERANCE = 1e-4
_ROUNDING_HINT = "; if that is rounding, set a `tolerance`, or compute in float32, on a GPU with strict_math"


def run_examples(pipeline: Pipeline, examples: list[dict[str, Any]], tolerance: float | None) -> None:
    """Raise `BundleError` for the first example that fails, or whose output is not the expected one."""
    _try_a_picture(pipeline)
    if tolerance is None:
        tolerance = max(_DEFAULT_TOLERANCE, pipeline.context.rounding)
    hint = _ROUNDING_HINT if pipeline.context.rounding else ""
    for number, example in enumerate(examples, start=1):
        if "file" in example:
            item = Item((pipeline.context.path / example["file"]).read_bytes(), is_json=False)
        else:
            item = Item(msgspec.json.encode(example["input"]), is_json=True)
        call = Call(number, f"example-{number}", item, msgspec.json.encode(example.get("parameters", {})))
        [[outcome]] = pipeline.run([call])
        if outcome.error is not None:
            raise BundleError(f"example {number} failed: {outcome.error}")
        if "output" in example:
            answer = json.loads(outcome.output)
            if wrong := difference(answer, example["output"], example.get("tolerance", tolerance)):
                raise BundleError(f"example {number} gave the wrong output: {wrong}{hint}")


def _try_a_picture(pipeline: Pipeline) -> None:
    """Run a model with `options.image` on a made-up picture, as few models declare all that they need."""
    runner = pipeline.runner._wrapped or pipeline.runner
    context = pipeline.context
    takes_pictures = "image" in runner.facts and runner.facts.get("modalities") == ["image"]
    if not (isinstance(runner, TensorRunner) and takes_pictures) or context.options.get("allow_state"):
        return
    import PIL.Image

    try:
        [output] = runner.predict([runner.prepare(PIL.Image.radial_gradient("L"), context)], [context])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BundleError(
            "the model fails on a picture as options.image prepares it; check its size, layout and "
            f"channels: {explain(error)}"
        ) from error
    if "postprocess" not in pipeline.hooks:
        runner.finish(output, context)  # Raises if the labels do not fit.
