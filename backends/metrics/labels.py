"""Metrics for answers that are either right or wrong: labels, and exact answers of any shape."""

import hashlib
import json
import statistics
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from backends.metrics.outputs import best_text, is_number, is_scored_labels, unwrapped
from backends.plugins.metric import Metric

_MAX_KEPT_CHARACTERS = 200


def as_label(value: Any) -> str:
    """One spelling for each value, so that 1, 1.0 and "1" are one label, and so are true and "TRUE"."""
    value = _normalised(value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
    if len(text) <= _MAX_KEPT_CHARACTERS:
        return text
    return f"{text[:_MAX_KEPT_CHARACTERS]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _normalised(value: Any) -> Any:
    match value:
        case str():
            text = unicodedata.normalize("NFC", value.strip())
            return text.lower() if text.lower() in ("true", "false") else text
        case float() if value.is_integer():
            return int(value)
        case list():
            return [_normalised(part) for part in value]
        case dict():
            return {key: _normalised(part) for key, part in value.items()}
    return value


class _RightOrWrong(Metric):
    uses_labels = True

    def read_expected(self, value: Any) -> str:
        return as_label(value)

    def read_answer(self, output: Any, expected: Any, labels: Sequence[str]) -> str:
        if isinstance(expected, list) and not any(isinstance(label, list | dict) for label in expected):
            return as_label(_all_labels(best_text(output), expected))
        if isinstance(expected, list | dict):
            return as_label(output)
        return as_label(_top_label(best_text(output), labels))


def _all_labels(output: Any, expected: list[Any]) -> Any:
    """The labels that a classifier found. Their order means nothing, so it is made the expected one."""
    if not is_scored_labels(output):
        return output
    found = [as_label(entry["label"]) for entry in output]
    return expected if sorted(found) == sorted(map(as_label, expected)) else found


def _top_label(output: Any, labels: Sequence[str]) -> Any:
    output = unwrapped(output)
    if is_scored_labels(output):
        return output[0]["label"] if output else ""
    if isinstance(output, list) and all(map(is_number, output)):
        best = max(range(len(output)), key=output.__getitem__)
        return labels[best] if len(labels) == len(output) else best
    if isinstance(output, dict) and output and all(map(is_number, output.values())):
        return max(output, key=output.__getitem__)
    is_index = type(output) is int and 0 <= output < len(labels) and str(output) not in labels
    return labels[output] if is_index else output


class Accuracy(_RightOrWrong):
    """The share of rows whose answer is the expected one."""

    name = "accuracy"

    def count(self, expected: str, answer: str | None) -> Mapping[str, float]:
        return {"rows": 1, "right": answer == expected}

    def score(self, totals: Mapping[str, float]) -> float:
        return totals["right"] / totals["rows"]


class F1(_RightOrWrong):
    """The mean of the F1 scores of the set's labels, in which a rare label weighs as much as a common one."""

    name = "f1"

    def count(self, expected: str, answer: str | None) -> Mapping[str, float]:
        counts = {f"expected {expected}": 1, f"right {expected}": int(answer == expected)}
        if answer is not None:
            counts[f"answered {answer}"] = 1
        return counts

    def score(self, totals: Mapping[str, float]) -> float:
        scores = []
        for key, expected in totals.items():
            kind, _, label = key.partition(" ")
            if kind == "expected" and expected:
                scores.append(2 * totals[f"right {label}"] / (expected + totals.get(f"answered {label}", 0)))
        return statistics.fmean(scores)
