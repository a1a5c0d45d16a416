"""Run a bundle's examples, and compare the answers with those that it expects."""

import json
from typing import Any

import msgspec

from backends.errors import BundleError
from backends.messages import Call, Item
from backends.pipeline import Pipeline

_USUAL_TOLERANCE = 1e-4


def run_examples(pipeline: Pipeline, examples: list[dict[str, Any]], tolerance: float | None) -> None:
    usual = max(_USUAL_TOLERANCE, pipeline.context.rounding) if tolerance is None else tolerance
    hint = "; on this device, strict_math may help" if pipeline.context.rounding else ""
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
            if wrong := difference(answer, example["output"], example.get("tolerance", usual)):
                raise BundleError(f"example {number} gave the wrong output: {wrong}{hint}")


def difference(got: Any, expected: Any, tolerance: float, place: str = "output") -> str | None:
    """Where two JSON values first differ. Floats may be off by `tolerance` times the larger of 1 and the
    expected value; integers must be equal.
    """
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        parts = (difference(got[key], expected[key], tolerance, f"{place}.{key}") for key in expected)
        return next(filter(None, parts), None)
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        parts = (difference(got[i], expected[i], tolerance, f"{place}[{i}]") for i in range(len(got)))
        return next(filter(None, parts), None)
    kinds = {type(got), type(expected)}
    if kinds in ({float}, {int, float}):
        same = abs(got - expected) <= tolerance * max(1, abs(expected))
    else:
        same = len(kinds) == 1 and got == expected
    return None if same else f"{place} is {json.dumps(got)[:200]}, expected {json.dumps(expected)[:200]}"
