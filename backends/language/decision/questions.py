"""Typed questions about a state, and their answers from probabilities."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

Content = str | dict[str, Any] | list[Any]


def text_of(content: Content | None) -> str:
    if isinstance(content, str | None):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def _option(name: str, meaning: Content | None) -> str:
    return f"{name}: {text_of(meaning)}" if meaning else name


class _Question(Struct, tag_field="type", forbid_unknown_fields=True, kw_only=True):
    instructions: Content | None = None


class Choice(_Question, tag="choice"):
    """A question that picks one of several named options."""

    criteria: Annotated[dict[str, Content | None], Meta(min_length=1)]

    def options(self) -> list[str]:
        return [_option(name, meaning) for name, meaning in self.criteria.items()]

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        by_name = dict(zip(self.criteria, probabilities, strict=True))
        uniform = 1 / len(probabilities)
        confidence = (max(probabilities) - uniform) / (1 - uniform) if uniform < 1 else 1.0
        best = max(by_name, key=by_name.__getitem__)
        return {"type": "choice", "choice": best, "probabilities": by_name, "confidence": confidence}

    def probabilities_in(self, answer: dict[str, Any]) -> list[float]:
        return [answer["probabilities"][name] for name in self.criteria]


class NoulCriteria(Struct, forbid_unknown_fields=True):
    true: Content | None = None
    false: Content | None = None


class Noul(_Question, tag="noul"):
    """A yes-or-no question. Its answer is the probability of yes."""

    criteria: NoulCriteria | None = None

    def __post_init__(self) -> None:
        if not self.instructions and not (self.criteria and (self.criteria.true or self.criteria.false)):
            raise ValueError("a noul question needs instructions or criteria")

    def options(self) -> list[str]:
        criteria = self.criteria or NoulCriteria()
        return [_option("Yes", criteria.true), _option("No", criteria.false)]

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        return {"type": "noul", "noul": probabilities[0]}

    def probabilities_in(self, answer: dict[str, Any]) -> list[float]:
        return [answer["noul"], 1 - answer["noul"]]


class Score(_Question, tag="score"):
    """A question that rates on ordered levels. Its answer is the expected level."""

    criteria: Annotated[list[Content], Meta(min_length=1)]

    def options(self) -> list[str]:
        return [*map(text_of, self.criteria)]

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        levels = range(len(probabilities))
        mode = max(levels, key=probabilities.__getitem__)
        spread = sum(probabilities[level] * abs(level - mode) for level in levels)
        uniform_spread = sum(abs(level - levels[-1] / 2) for level in levels) / len(levels)
        return {
            "type": "score",
            "score": sum(level * probabilities[level] for level in levels),
            "probabilities": {str(level): probabilities[level] for level in levels},
            "legend": {str(level): self.criteria[level] for level in levels},
            "confidence": max(0.0, 1 - spread / uniform_spread) if uniform_spread else 1.0,
        }

    def probabilities_in(self, answer: dict[str, Any]) -> list[float]:
        by_level = {str(level): probability for level, probability in answer["probabilities"].items()}
        return [by_level[str(level)] for level in range(len(self.criteria))]


Question = Choice | Noul | Score


def calibrated(probabilities: Sequence[float], temperature: float) -> list[float]:
    """Apply temperature scaling: softmax(log p / T)."""
    powers = [(probability / max(probabilities)) ** (1 / temperature) for probability in probabilities]
    return [power / sum(powers) for power in powers]
