"""Scorers, which assign probabilities to a question's options. Each yields between forward passes."""

import os
import string
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from backends.errors import BundleError, InputError
from backends.huggingface import models
from backends.language import padding
from backends.language.decision.questions import Content, NoulCriteria, Question, text_of
from backends.language.generation.chat.messages import text_part
from backends.language.generation.chat.template import ChatTemplate
from backends.language.generation.decoder import Chunk, PrefixCacheLimit
from backends.language.generation.kv_cache import KVCache
from backends.language.generation.prompts import Vocabulary
from backends.language.generation.runner import PROMPT_TOKENS_PER_STEP
from backends.language.generation.torch_engine.trials import choose_decoder
from backends.plugins.context import Context


@dataclass(frozen=True)
class Case:
    """A validated decision request."""

    state: Content
    questions: dict[str, Question]
    orderings: int
    as_sent: dict[str, Any]
    """The questions as the request wrote them."""


@dataclass(frozen=True)
class Scored:
    """A case's result: each question's probabilities, in the order of its options."""

    case: Case
    probabilities: dict[str, list[float]]
    texts: list[str]
    """The prompts that the model was given."""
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
    """Labels the options with letters, and compares those letters' logits. A `Decider` owns it."""

    def __init__(self, context: Context) -> None:
        self.model, self.tokenizer, self.max_length = models.load_causal(context)
        self._vocabulary = Vocabulary(self.tokenizer, len(self.tokenizer))
        self._template = ChatTemplate(self.tokenizer)
        # With blocks of one token, the questions share all of their state.
        self._decoder = choose_decoder(self.model, block_size=1, prefix_limit=PrefixCacheLimit())
        # A chat model starts its turn with the letter. A plain one continues "Answer:", and the space
        # between them belongs to the letter's token or stands by itself, depending on the tokenizer.
        leads = [("\n", "")] if self._template.exists else [("Answer:", " "), ("Answer: ", "")]
        for lead, space in leads:
            self._lead = lead
            before = self._vocabulary.encode_plain(lead)
            encoded = {
                letter: self._vocabulary.encode_plain(lead + space + letter)
                for letter in string.ascii_uppercase
            }
            self._letters = {letter: ids[-1] for letter, ids in encoded.items() if ids[:-1] == before}
            if self._letters:
                break
        if len(set(self._letters.values())) < max(len(self._letters), 2):
            raise BundleError(
                "this model's tokenizer has no single tokens for the letters that label options"
            )

    def score(self, case: Case) -> Scoring:
        variants = [
            (name, order)
            for name, question in case.questions.items()
            for order in self._orderings(name, question, case)
        ]
        texts = [self._prompt(case.state, case.questions[name], order) for name, order in variants]
        prompts = [self._vocabulary.encode_plain(text) for text in texts]
        for (name, _), prompt in zip(variants, prompts, strict=True):
            _check_length(name, len(prompt), self.max_length)
        prefix = os.path.commonprefix([prompt[:-1] for prompt in prompts])  # noqa: RUF071
        rows = yield from self._letter_logits(prefix, prompts)
        votes: dict[str, list[torch.Tensor]] = {name: [] for name in case.questions}
        for (name, order), row in zip(variants, rows, strict=True):
            votes[name].append(row[: len(order)].double().softmax(0)[torch.tensor(order).argsort()])
        probabilities = {
            name: torch.stack(per_ordering).mean(0).tolist() for name, per_ordering in votes.items()
        }
        return Scored(
            case, probabilities, texts, len(prefix) + sum(len(prompt) - len(prefix) for prompt in prompts)
        )

    def _letter_logits(
        self, prefix: Sequence[int], prompts: list[list[int]]
    ) -> Generator[None, None, list[torch.Tensor]]:
        """Run the prefix once, then continue it with each prompt. Yields between passes."""
        shared = KVCache()
        rows: list[torch.Tensor] = []
        try:
            for start in range(0, len(prefix), PROMPT_TOKENS_PER_STEP):
                tokens = prefix[start : start + PROMPT_TOKENS_PER_STEP]
                self._decoder.run([Chunk(tokens, shared, logits_to_keep=0)])
                yield
            batch_size = max(1, PROMPT_TOKENS_PER_STEP // (max(map(len, prompts)) - len(prefix)))
            for start in range(0, len(prompts), batch_size):
                rows += self._continue(shared, prompts[start : start + batch_size])
                yield
        finally:
            self._decoder.release(shared)
            self._decoder.trim()
        return rows

    def _continue(self, shared: KVCache, prompts: list[list[int]]) -> list[torch.Tensor]:
        rows: list[torch.Tensor] = []
        batches = [prompts]
        if not self._decoder.packed:  # A fork is then a whole copy of the cache, so hold one at a time.
            batches = [[prompt] for prompt in prompts]
        for batch in batches:
            forks = [self._decoder.fork(shared) for _ in batch]
            try:
                chunks = [
                    Chunk(prompt[fork.length :], fork) for prompt, fork in zip(batch, forks, strict=True)
                ]
                rows += torch.cat(self._decoder.run(chunks))[:, [*self._letters.values()]].cpu()
            finally:
                for fork in forks:
                    self._decoder.release(fork)
        return rows

    def _orderings(self, name: str, question: Question, case: Case) -> list[list[int]]:
        """Return evenly spaced rotations of the options, to average out the model's position bias."""
        count = len(question.options())
        if count > len(self._letters):
            raise InputError(
                f'the question "{name}" has {count} options, and this model takes {len(self._letters)}',
                param="questions",
            )
        rotations = min(case.orderings, count)
        return [
            [(rotation * count // rotations + place) % count for place in range(count)]
            for rotation in range(rotations)
        ]

    def _prompt(self, state: Content, question: Question, order: list[int]) -> str:
        options = question.options()
        listed = "\n".join(
            f"{letter}. {options[index]}" for letter, index in zip(self._letters, order, strict=False)
        )
        instructions = text_of(question.instructions) or "Which option fits best?"
        text = f"{text_of(state)}\n\nQuestion: {instructions}\n{listed}"
        if self._template.exists:
            content = [text_part(f"{text}\nAnswer with one letter.")]
            return self._template.render([{"role": "user", "content": content}])
        bos = self.tokenizer.bos_token if self.tokenizer.encode("") else None
        return f"{bos or ''}{text}\n{self._lead}"


def _hypotheses(question: Question) -> list[str]:
    criteria = question.criteria
    if isinstance(criteria, NoulCriteria) and criteria.true and criteria.false:
        # These are statements already, as NLI models know them.
        return [text_of(criteria.true), text_of(criteria.false)]
    lead = text_of(question.instructions) or "This example is"
    return [f"{lead} {option}." for option in question.options()]


class NliScorer:
    """Scores each option by whether the state entails it, with an NLI classifier. A `Decider` owns it."""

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
            lambda hypotheses: self._entailment_logits(self._encode_pairs("a", hypotheses)), context.rounding
        )

    def score(self, case: Case) -> Scoring:
        state = text_of(case.state)
        rows = []
        for name, question in case.questions.items():
            pairs = self._encode_pairs(state, _hypotheses(question))
            _check_length(name, max(len(row["input_ids"]) for row in pairs), self.max_length)
            rows += pairs
        logits: list[float] = []
        longest = max(len(row["input_ids"]) for row in rows)
        batch_size = max(1, 2 * PROMPT_TOKENS_PER_STEP // longest) if self._can_pad else 1
        for start in range(0, len(rows), batch_size):
            logits += self._entailment_logits(rows[start : start + batch_size])
            yield
        parts = (
            torch.tensor(logits)
            .double()
            .split([len(question.options()) for question in case.questions.values()])
        )
        probabilities = {
            name: part.softmax(0).tolist() for name, part in zip(case.questions, parts, strict=True)
        }
        texts = [self.tokenizer.decode(row["input_ids"], clean_up_tokenization_spaces=False) for row in rows]
        return Scored(case, probabilities, texts, sum(len(row["input_ids"]) for row in rows))

    def _encode_pairs(self, state: str, hypotheses: list[str]) -> list[dict[str, Any]]:
        # Special tokens are split: an EOS token in the state would shift the position that is classified.
        encoded = self.tokenizer(
            [state] * len(hypotheses), hypotheses, split_special_tokens=True, verbose=False
        )
        return [{key: values[index] for key, values in encoded.items()} for index in range(len(hypotheses))]

    def _entailment_logits(self, rows: list[dict[str, Any]]) -> list[float]:
        batch = self.tokenizer.pad(rows, return_tensors="pt").to(self.model.device)
        with torch.inference_mode():
            return list(self.model(**batch).logits[:, self._entailment].tolist())
