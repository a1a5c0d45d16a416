"""Ways to put probabilities on a question's options. Each pauses between forward passes."""

import os
import string
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from backends.errors import BundleError, InputError
from backends.huggingface import models
from backends.language import padding
from backends.language.decision.questions import Content, NoulCriteria, Question, text_of
from backends.language.generation.decoder import Chunk, Decoder, KVCache
from backends.language.generation.prompts import Vocabulary
from backends.language.generation.runner import PROMPT_TOKENS_PER_STEP
from backends.plugins.context import Context


@dataclass(frozen=True)
class Case:
    state: Content
    questions: dict[str, Question]
    orderings: int
    as_sent: dict[str, Any]


@dataclass(frozen=True)
class Scored:
    case: Case
    chances: dict[str, list[float]]
    texts: list[str]
    """What the model read."""
    tokens: int


Scoring = Generator[None, None, Scored]


class Scorer(Protocol):
    model: Any
    tokenizer: Any
    max_length: int

    def score(self, case: Case) -> Scoring: ...


def _check_length(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(
            f'the state and the question "{name}" take {count} tokens, and this model holds {limit}',
            param="state",
        )


class CausalScorer:
    """Label the options with letters, and compare those letters' logits."""

    def __init__(self, context: Context) -> None:
        self.model, self.tokenizer, self.max_length = models.load_causal(context)
        self._words = Vocabulary(self.tokenizer, len(self.tokenizer))
        self._decoder = Decoder(self.model)
        # A chat model starts its turn with the letter. A plain one continues "Answer:", and the space
        # between them belongs to the letter's token or stands by itself, depending on the tokenizer.
        for lead, space in [("\n", "")] if self._words.can_chat else [("Answer:", " "), ("Answer: ", "")]:
            self._lead, before = lead, self._words.plain(lead)
            spelt = {letter: self._words.plain(lead + space + letter) for letter in string.ascii_uppercase}
            self._letters = {letter: ids[-1] for letter, ids in spelt.items() if ids[:-1] == before}
            if self._letters:
                break
        if len(set(self._letters.values())) < max(len(self._letters), 2):
            raise BundleError(
                "this model's tokenizer has no single tokens for the letters that label options"
            )

    def score(self, case: Case) -> Scoring:
        asked = [
            (name, order) for name, each in case.questions.items() for order in self._orders(name, each, case)
        ]
        texts = [self._text(case.state, case.questions[name], order) for name, order in asked]
        prompts = [self._words.plain(text) for text in texts]
        for (name, _), prompt in zip(asked, prompts, strict=True):
            _check_length(name, len(prompt), self.max_length)
        shared = os.path.commonprefix([prompt[:-1] for prompt in prompts])  # noqa: RUF071
        memory = KVCache(len(shared))
        for start in range(0, len(shared), PROMPT_TOKENS_PER_STEP):
            self._decoder.run([Chunk(shared[start : start + PROMPT_TOKENS_PER_STEP], memory, wanted=0)])
            yield
        spans = [Chunk(prompt[len(shared) :], memory, remember=False) for prompt in prompts]
        rows: list[torch.Tensor] = []
        at_once = max(1, PROMPT_TOKENS_PER_STEP // max(len(span.tokens) for span in spans))
        for start in range(0, len(spans), at_once):
            rows += [
                each[0, [*self._letters.values()]]
                for each in self._decoder.run(spans[start : start + at_once])
            ]
            yield
        votes: dict[str, list[torch.Tensor]] = {name: [] for name in case.questions}
        for (name, order), row in zip(asked, rows, strict=True):
            votes[name].append(row[: len(order)].double().softmax(0)[torch.tensor(order).argsort()])
        chances = {name: torch.stack(each).mean(0).tolist() for name, each in votes.items()}
        return Scored(case, chances, texts, len(shared) + sum(len(span.tokens) for span in spans))

    def _orders(self, name: str, question: Question, case: Case) -> list[list[int]]:
        """Rotations, evenly spaced, so that no option keeps a favoured place."""
        count = len(question.options())
        if count > len(self._letters):
            raise InputError(
                f'the question "{name}" has {count} options, and this model takes {len(self._letters)}',
                param="questions",
            )
        turns = min(case.orderings, count)
        return [[(turn * count // turns + place) % count for place in range(count)] for turn in range(turns)]

    def _text(self, state: Content, question: Question, order: list[int]) -> str:
        options = question.options()
        listed = "\n".join(
            f"{letter}. {options[index]}" for letter, index in zip(self._letters, order, strict=False)
        )
        asked = text_of(question.instructions) or "Which option fits best?"
        text = f"{text_of(state)}\n\nQuestion: {asked}\n{listed}"
        if self._words.can_chat:
            return self._words.chat([{"role": "user", "content": f"{text}\nAnswer with one letter."}])
        opening = self.tokenizer.bos_token if self.tokenizer.encode("") else None
        return f"{opening or ''}{text}\n{self._lead}"


def _claims(question: Question) -> list[str]:
    criteria = question.criteria
    if isinstance(criteria, NoulCriteria) and criteria.true and criteria.false:
        # These are statements already, as NLI models know them.
        return [text_of(criteria.true), text_of(criteria.false)]
    lead = text_of(question.instructions) or "This example is"
    return [f"{lead} {option}." for option in question.options()]


class NliScorer:
    """Ask of each option whether the state entails it."""

    def __init__(self, context: Context) -> None:
        self.model, _ = models.load("AutoModelForSequenceClassification", context)
        self.tokenizer = models.load_tokenizer(context)
        self.max_length = min(
            self.tokenizer.model_max_length, models.context_length(self.model) or models.UNLIMITED
        )
        labels = context.labels or [*self.model.config.id2label.values()]
        entailing = [index for index, label in enumerate(labels) if label.lower().startswith("entail")]
        if not entailing:
            raise BundleError(
                "a classifier can decide only if one of its labels is entailment; name them in `labels`"
            )
        self._entailment = entailing[0]
        models.ensure_pad_token(self.tokenizer)
        self._can_pad = padding.is_harmless(
            lambda claims: self._logits(self._rows("a", claims)), context.rounding
        )

    def score(self, case: Case) -> Scoring:
        state, rows = text_of(case.state), []
        for name, question in case.questions.items():
            own = self._rows(state, _claims(question))
            _check_length(name, max(len(row["input_ids"]) for row in own), self.max_length)
            rows += own
        logits: list[float] = []
        longest = max(len(row["input_ids"]) for row in rows)
        at_once = max(1, 2 * PROMPT_TOKENS_PER_STEP // longest) if self._can_pad else 1
        for start in range(0, len(rows), at_once):
            logits += self._logits(rows[start : start + at_once])
            yield
        parts = torch.tensor(logits).double().split([len(each.options()) for each in case.questions.values()])
        chances = {name: part.softmax(0).tolist() for name, part in zip(case.questions, parts, strict=True)}
        texts = [self.tokenizer.decode(row["input_ids"], clean_up_tokenization_spaces=False) for row in rows]
        return Scored(case, chances, texts, sum(len(row["input_ids"]) for row in rows))

    def _rows(self, state: str, claims: list[str]) -> list[dict[str, Any]]:
        # As text, or an end-of-text token in the state would shift the position that is classified.
        encoded = self.tokenizer([state] * len(claims), claims, split_special_tokens=True, verbose=False)
        return [{key: values[n] for key, values in encoded.items()} for n in range(len(claims))]

    def _logits(self, rows: list[dict[str, Any]]) -> list[float]:
        batch = self.tokenizer.pad(rows, return_tensors="pt").to(self.model.device)
        with torch.inference_mode():
            return list(self.model(**batch).logits[:, self._entailment].tolist())
