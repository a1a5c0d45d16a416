"""Compare the answers that two versions gave to the same request."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import msgspec

from backends.execution.comparing import difference
from backends.messages import Outcome
from backends.metrics.outputs import best_text, is_number, is_scored_labels
from backends.runtimes.torchserve.protocol import render
from backends.tensors import datatypes
from serving.errors import ModelbayError
from serving.pool.request import Answer, Result

MIN_COSINE = 0.99
"""Embeddings agree above this similarity."""

_TOLERANCE = 0.01
_PREDICTED = "predict"  # The tensor of a table model's classes.
_MAX_COMPARED_BYTES = 256 << 10  # For one output. Parsing it holds the server's GIL.


def fault_of(new: Result, old: Answer | None) -> str | None:
    """What is wrong with a new version's result, for a request that the old version has answered."""
    if new is None:
        return "its workers were ended"
    if isinstance(new, ModelbayError):
        return f"{new.code}: {new.message[:500]}"
    if old and any(
        a.non_finite and not b.non_finite for a, b in zip(new.outcomes, old.outcomes, strict=True)
    ):
        return "it gave NaN or an infinity"
    return None


def votes(old: Answer, new: Answer, task: str | None) -> list[bool]:
    """Whether the outputs agree, for each pair that can be compared."""
    pairs = zip(old.outcomes, new.outcomes, strict=True)
    verdicts = (outcomes_agree(first, second, task) for first, second in pairs)
    return [verdict for verdict in verdicts if verdict is not None]


def as_json(outcome: Outcome) -> bytes:
    """Tensors as flat lists: by name, if there are several. Null if they are too large to look into."""
    if not (outcome.tensors or outcome.is_raw):
        return outcome.output
    if len(outcome.output) > _MAX_COMPARED_BYTES:
        return b"null"
    if outcome.is_raw:
        return _raw_as_json(bytes(outcome.output))
    parts = datatypes.split(outcome.tensors, outcome.output)
    lists = {tensor.name: datatypes.read(tensor, content) for tensor, content in parts}
    return msgspec.json.encode(lists if len(lists) > 1 else lists.popitem()[1])


def _raw_as_json(content: bytes) -> bytes:
    """The JSON that a handler would give for the same body: itself, a string, or {"b64"}."""
    try:
        text = content.decode()
    except UnicodeError:
        return msgspec.json.encode({"b64": content})
    try:
        value = msgspec.json.decode(content)
    except (msgspec.DecodeError, RecursionError):
        value = text
    # A string is sent without quotes, so any in the body are part of the text.
    return msgspec.json.encode(text) if isinstance(value, str) else content


def outcomes_agree(old: Outcome, new: Outcome, task: str | None) -> bool | None:
    if _layout(old) != _layout(new):
        return False
    is_binary = old.tensors or old.is_raw or new.is_raw
    if is_binary and max(len(old.output), len(new.output)) > _MAX_COMPARED_BYTES:
        return old.output == new.output or None
    if old.is_raw or new.is_raw:
        return agree(_raw_as_json(_body(old)), _raw_as_json(_body(new)), task)
    if task == "classification" and _has_classes(old):
        return _predicted(old) == _predicted(new)
    if task == "classification" and len(old.tensors) == 1 and math.prod(old.tensors[0].shape[-1:]) > 1:
        return _top_classes(old) == _top_classes(new)
    return agree(as_json(old), as_json(new), task)


def _body(outcome: Outcome) -> bytes:
    """What a client of /predictions gets, to whom the text "42" and the number 42 are the same."""
    output = bytes(outcome.output)
    return output if outcome.is_raw else render(output)[1]


def _layout(outcome: Outcome) -> dict[str, Any]:
    return {tensor.name: (tensor.datatype, tensor.shape) for tensor in outcome.tensors}


def _has_classes(outcome: Outcome) -> bool:
    """Whether it has a table model's classes. A tensor model may give its scores the same name."""
    return any(
        tensor.name == _PREDICTED and (len(tensor.shape) < 2 or not tensor.datatype.startswith(("FP", "BF")))
        for tensor in outcome.tensors
    )


def _predicted(outcome: Outcome) -> list[Any]:
    parts = datatypes.split(outcome.tensors, outcome.output)
    return next(datatypes.read(tensor, content) for tensor, content in parts if tensor.name == _PREDICTED)


def _top_classes(outcome: Outcome) -> list[int]:
    [tensor] = outcome.tensors
    scores, width = datatypes.read(tensor, outcome.output), tensor.shape[-1]
    return [
        max(range(start, start + width), key=scores.__getitem__) for start in range(0, len(scores), width)
    ]


def agree(old: bytes, new: bytes, task: str | None) -> bool | None:
    """Whether two JSON outputs say the same. None if they differ, and are too large to look into."""
    if old == new:
        return True
    if max(len(old), len(new)) > _MAX_COMPARED_BYTES:
        return None
    first, second = msgspec.json.decode(old), msgspec.json.decode(new)
    if task == "embedding" and is_vector(first) and is_vector(second):
        return len(first) == len(second) and cosine(first, second) > MIN_COSINE
    if task in ("question-answering", "fill-mask"):
        first, second = best_text(first), best_text(second)
    if is_scored_labels(first) and is_scored_labels(second):
        labels = [[str(score["label"]) for score in answer] for answer in (first, second)]
        is_detection = "box" in (first or second)[0] if first or second else False
        return sorted(labels[0]) == sorted(labels[1]) if is_detection else labels[0][:1] == labels[1][:1]
    if task == "classification" and _is_table(first) and _is_table(second):
        return [_top_label(row) for row in first] == [_top_label(row) for row in second]
    return difference(second, first, _TOLERANCE) is None


def _is_table(output: Any) -> bool:
    """Whether it is a classifier's answer for each row of a table."""
    return isinstance(output, list) and all(map(is_scored_labels, output))


def _top_label(answer: list[dict[str, Any]]) -> str | None:
    return str(answer[0]["label"]) if answer else None


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    lengths = math.hypot(*first) * math.hypot(*second)
    return float(sum(map(operator.mul, first, second)) / lengths) if lengths else 0.0


def is_vector(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_number, value))
