"""The metric for speech recognition."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from backends.metrics.outputs import best_text, is_number, unwrapped
from backends.plugins.metric import Metric


class WordErrorRate(Metric):
    """The words changed, left out or added, over the words expected. Case and punctuation do not count."""

    name = "wer"
    higher_is_better = False

    def read_expected(self, value: Any) -> str:
        if not (isinstance(value, str) or is_number(value)):
            raise ValueError("it is not text")
        return _plain(str(value))

    def read_answer(self, output: Any, expected: Any, labels: Sequence[str]) -> str:
        return self.read_expected(unwrapped(best_text(output), ["text"]))

    def count(self, expected: str, answer: str | None) -> Mapping[str, float]:
        from rapidfuzz.distance import Levenshtein  # Not at the top: every worker imports the plugins.

        words = expected.split()
        errors = max(1, len(words)) if answer is None else Levenshtein.distance(words, answer.split())
        return {"words": len(words), "errors": errors}

    def score(self, totals: Mapping[str, float]) -> float:
        return totals["errors"] / max(1, totals["words"])


def _plain(text: str) -> str:
    """In lower case, without apostrophes, and with spaces for other punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = text.replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")
    spaced = (" " if unicodedata.category(character).startswith("P") else character for character in text)
    return " ".join("".join(spaced).split())
