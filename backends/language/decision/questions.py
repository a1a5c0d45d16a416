"""Typed questions about a state, and their answers from probabilities."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

Content = str | dict[str, Any] | list[Any]


def text_of(content: Content | None) -> str:
    return content or "" if isinstance(content, str | None) else json.dumps(content, ensure_ascii=False)


def _option(name: str, meaning: Content | None) -> str:
    return f"{name}: {text_of(meaning)}" if meaning else name


class _Question(Struct, tag_field="type", forbid_unknown_fields=True, kw_only=True):
    instructions: Content | None = None


class Choice(_Question, tag="choice"):
    criteria: Annotated[dict[str, Content | None], Meta(min_length=1)]

    def options(self) -> list[str]:
        return [_option(name, meaning) for name, meaning in self.criteria.items()]

    def answer(self, chances: Sequence[float]) -> dict[str, Any]:
        by_name, even = dict(zip(self.criteria, chances, strict=True)), 1 / len(chances)
        confidence = (max(chances) - even) / (1 - even) if even < 1 else 1.0
        best = max(by_name, key=by_name.__getitem__)
        return {"type": "choice", "choice": best, "probabilities": by_name, "confidence": confidence}

    def chances_in(self, answer: dict[str, Any]) -> list[float]:
        return [answer["probabilities"][name] for name in self.criteria]


class NoulCriteria(Struct, forbid_unknown_fields=True):
    true: Content | None = None
    false: Content | None = None


class Noul(_Question, tag="noul"):
    criteria: NoulCriteria | None = None

    def __post_init__(self) -> None:
        if not self.instructions and not (self.criteria and (self.criteria.true or self.criteria.false)):
            raise ValueError("a noul question needs instructions or criteria")

    def options(self) -> list[str]:
        criteria = self.criteria or NoulCriteria()
        return [_option("Yes", criteria.true), _option("No", criteria.false)]

    def answer(self, chances: Sequence[float]) -> dict[str, Any]:
        return {"type": "noul", "noul": chances[0]}

    def chances_in(self, answer: dict[str, Any]) -> list[float]:
        return [answer["noul"], 1 - answer["noul"]]


class Score(_Question, tag="score"):
    criteria: Annotated[list[Content], Meta(min_length=1)]

    def options(self) -> list[str]:
        return [*map(text_of, self.criteria)]

    def answer(self, chances: Sequence[float]) -> dict[str, Any]:
        levels = range(len(chances))
        mode = max(levels, key=chances.__getitem__)
        spread = sum(chances[level] * abs(level - mode) for level in levels)
        widest = sum(abs(level - levels[-1] / 2) for level in levels) / len(levels)
        return {
            "type": "score",
            "score": sum(level * chances[level] for level in levels),
            "probabilities": {str(level): chances[level] for level in levels},
            "legend": {str(level): self.criteria[level] for level in levels},
            "confidence": max(0.0, 1 - spread / widest) if widest else 1.0,
        }

    def chances_in(self, answer: dict[str, Any]) -> list[float]:
        by_level = {str(level): chance for level, chance in answer["probabilities"].items()}
        return [by_level[str(level)] for level in range(len(self.criteria))]


Question = Choice | Noul | Score


def calibrated(chances: Sequence[float], temperature: float) -> list[float]:
    """softmax(log p / T)."""
    powers = [(chance / max(chances)) ** (1 / temperature) for chance in chances]
    return [power / sum(powers) for power in powers]
