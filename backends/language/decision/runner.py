"""The decision task: answer typed questions about a state with probabilities, generating no text."""

import hashlib
import sys
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct

from backends.errors import BundleError, InputError
from backends.language.decision.engine_scorer import EngineScorer
from backends.language.decision.questions import Content, Question, calibrated
from backends.language.decision.scorers import Case, CausalScorer, NliScorer, Scored, Scorer, Scoring
from backends.language.parameters import checked, checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner

_SCORERS: dict[str, Callable[[Context], Scorer]] = {
    "causal": CausalScorer,
    "nli": NliScorer,
    "checkpoint": EngineScorer,
}


class _Request(Struct, forbid_unknown_fields=True):
    state: Content
    questions: Annotated[dict[str, Any], Meta(min_length=1, max_length=1024)]


class Decider(StreamingRunner):
    """The decision runner. One worker owns it.

    It works in steps, so that a long list of questions shows progress and can be cancelled.
    """

    task = "decision"
    most_at_once = 4  # They take turns, so a long one holds up no other. Each keeps its state in memory.
    parameters: tuple[str, ...] = ()

    def __init__(self, scorer: str, context: Context) -> None:
        self._scorer: Scorer = _SCORERS[scorer](context)
        self.model = self._scorer.model
        self.facts = {"max_model_len": self._scorer.max_length, "modalities": ["text"], "scorer": scorer}
        self._can_hash_prompts = self._prompts_match_token_count()
        if not self._can_hash_prompts and scorer != "checkpoint":
            raise BundleError("the tokenizer does not round-trip its own text, so prompts cannot be hashed")
        if not self._can_hash_prompts:
            print(
                "prompt_sha256 is null: the recorded prompts do not match the engine's token count.",
                file=sys.stderr,
            )

    def sample(self) -> Any:
        return {
            "state": "The sky is blue.",
            "questions": {"q": {"type": "noul", "instructions": "Is it blue?"}},
        }

    def prepare(self, item: Any, context: Context) -> Scoring:
        return self._scorer.score(_parse_case(item, context.options["orderings"]))

    def step(self, items: list[Any], contexts: list[Context]) -> list[Step | Exception]:
        return [*map(self._advance, items, contexts)]

    def _advance(self, scoring: Scoring, context: Context) -> Step | Exception:
        try:
            next(scoring)
        except StopIteration as end:
            return Step(done=True, output=self._output(end.value, context))
        except Exception as error:
            return error
        return Step()

    def _output(self, scored: Scored, context: Context) -> dict[str, Any]:
        temperature = context.options["calibration_temperature"]
        context.usage |= {"input_tokens": scored.tokens, "output_tokens": 0}
        digest = hashlib.sha256("\0".join(scored.texts).encode()).hexdigest()
        return {
            "answers": {
                name: question.answer(calibrated(scored.probabilities[name], temperature))
                for name, question in scored.case.questions.items()
            },
            "calibration": {"temperature": temperature},
            "prompt_sha256": digest if self._can_hash_prompts else None,
        }

    def _prompts_match_token_count(self) -> bool:
        """Whether the text that gets hashed is the text that the model read."""
        scoring = self._scorer.score(_parse_case(self.sample(), orderings=1))
        try:
            while True:
                next(scoring)
        except StopIteration as end:
            scored = end.value
        tokenizer = self._scorer.tokenizer
        counts = [len(tokenizer.encode(text, add_special_tokens=False)) for text in scored.texts]
        return bool(counts) and sum(counts) == scored.tokens


def _parse_case(item: Any, orderings: int) -> Case:
    request = checked_parameters(item, _Request) if isinstance(item, dict) else checked(item, _Request)
    questions: dict[str, Question] = {}
    for name, question in request.questions.items():
        try:
            questions[name] = checked(question, Question)  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f'the question "{name}": {error}', param="questions") from None
    return Case(request.state, questions, orderings, request.questions)
