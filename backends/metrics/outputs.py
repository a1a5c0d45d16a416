"""Find the answer in what a model gives: classifiers, tensors and handlers each wrap it in their own way."""

from collections.abc import Sequence
from typing import Any

_ANSWER_KEYS = ("label", "output_label", "text", "prediction", "logits", "probabilities", "scores")


def unwrapped(output: Any, keys: Sequence[str] = _ANSWER_KEYS) -> Any:
    """The value inside lists of one, and inside records that have one key or one of `keys`."""
    while True:
        if isinstance(output, list) and len(output) == 1:
            output = output[0]
        elif isinstance(output, dict) and len(output) == 1:
            [output] = output.values()
        elif isinstance(output, dict) and (key := next((key for key in keys if key in output), None)):
            output = output[key]
        else:
            return output


def best_text(output: Any) -> Any:
    """The best answer to a question, or the best token for a mask or for each of several. Else all of it."""
    match output:
        case {"answer": str(text), "score": _, "start": _, "end": _}:
            return text
        case [{"answer": str(text), "score": _, "start": _, "end": _}, *_]:
            return text
        case [{"token_str": str(text), "score": _, "sequence": _}, *_]:
            return text
        case [[{"token_str": _, "score": _, "sequence": _}, *_], *_]:
            return [best_text(tokens) for tokens in output]
    return output


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_scored_labels(output: Any) -> bool:
    """Whether it is a classifier's answer: labels with their scores, the best first."""
    return isinstance(output, list) and all(isinstance(entry, dict) and "label" in entry for entry in output)


def flattened(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    return [leaf for part in value for leaf in flattened(part)]
