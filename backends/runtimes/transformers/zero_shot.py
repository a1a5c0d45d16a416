"""Zero-shot classification: an NLI model scores labels that come with the request.

Such a model is served as a text classifier or for decisions, so this is a way to call those two tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct

from backends.errors import InputError
from backends.huggingface import models
from backends.language.decision.runner import Decider
from backends.language.parameters import as_text, checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Step
from backends.runtimes.transformers import passes
from backends.runtimes.transformers.tasks import TextClassifier
from backends.tensors import scores

_MAX_HYPOTHESIS_CHARACTERS = 2000


class _Parameters(Struct):
    candidate_labels: list[Annotated[str, Meta(min_length=1)]] | str = []
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False
    truncate: bool = False


_OWN_PARAMETERS = ("candidate_labels", "hypothesis_template", "multi_label")


def entailment_index(labels: Sequence[str]) -> int | None:
    """Which label says that the text entails the hypothesis. None unless the labels are an NLI model's."""
    found = (index for index, label in enumerate(labels) if label.lower().startswith("entail"))
    return next(found, None) if len(labels) > 1 else None


@dataclass(kw_only=True, eq=False)
class _Hypotheses(passes.Work):
    """One text, paired with a hypothesis for each candidate label."""

    labels: list[str]
    multi_label: bool
    top_k: int | None


class _Scorer:
    """Scores candidate labels as transformers' zero-shot pipeline does. A runner owns it."""

    def __init__(self, model: Any, tokenizer: Any, context: Context) -> None:
        self._tokenizer = tokenizer
        self._limit = models.text_limit(model, tokenizer.model_max_length)
        self._entailment = entailment_index(context.labels)
        self._contradiction = -1 if self._entailment == 0 else 0
        self.passes = passes.Passes(model, tokenizer, attrgetter("logits"), context)

    def prepare(self, item: Any, context: Context) -> _Hypotheses:
        text = as_text(item)
        given = checked_parameters(context.parameters, _Parameters)
        labels = _checked_labels(given.candidate_labels, context.options["max_labels"])
        hypotheses = [_hypothesis(given.hypothesis_template, label) for label in labels]
        if not text:
            raise InputError("the text is empty")
        beside_text = max(map(self._count, hypotheses)) + self._tokenizer.num_special_tokens_to_add(pair=True)
        if beside_text >= self._limit:
            raise InputError(
                f"a label with its template has {beside_text} tokens, which leaves the text none of this "
                f"model's {self._limit}; shorten them",
                param="candidate_labels",
            )
        length = self._count(text) + beside_text
        if passes.needs_cutting(length, self._limit, given.truncate, context):
            # It is tokenized again for each label.
            text = text[: self._limit * passes.MAX_CHARACTERS_PER_TOKEN]
        cut = {"truncation": "only_first", "max_length": self._limit} if length > self._limit else {}
        # Special tokens are split: an EOS token in the text would shift the position that is classified.
        rows = [dict(self._tokenizer(text, other, split_special_tokens=True, **cut)) for other in hypotheses]
        top_k = scores.top_k(context, None)
        return _Hypotheses(rows=rows, labels=labels, multi_label=given.multi_label, top_k=top_k)

    def _count(self, text: str) -> int:
        encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return len(encoded["input_ids"])

    def answer(self, item: _Hypotheses, context: Context) -> list[dict[str, Any]]:
        logits = torch.stack(item.results)
        if item.multi_label or len(item.labels) == 1:
            found = logits[:, [self._contradiction, self._entailment]].softmax(1)[:, 1]
        else:
            found = logits[:, self._entailment].softmax(0)
        context.usage["input_tokens"] = item.tokens
        ranked = sorted(zip(item.labels, found.tolist(), strict=True), key=lambda pair: -pair[1])
        return [{"label": label, "score": score} for label, score in ranked[: item.top_k]]


def _checked_labels(labels: list[str] | str, limit: int) -> list[str]:
    if isinstance(labels, str):  # As a query gives them.
        labels = [label.strip() for label in labels.split(",") if label.strip()]
    if not labels:
        fault = 'give the labels to choose from in parameters.candidate_labels, such as ["urgent", "spam"]'
    elif len(labels) > limit:
        fault = f"there are {len(labels)} candidate_labels, and this backend's options.max_labels is {limit}"
    elif len(set(labels)) < len(labels):
        fault = "candidate_labels names a label twice, which would split its score; name each once"
    else:
        return labels
    raise InputError(fault, param="candidate_labels")


def _hypothesis(template: str, label: str) -> str:
    """Put the label into the template. `str.format` would let a request run any format specification."""
    if template.count("{}") != 1:
        raise InputError(
            'hypothesis_template needs one {} where the label goes, as in "This example is {}."',
            param="hypothesis_template",
        )
    if len(template) + len(label) > _MAX_HYPOTHESIS_CHARACTERS:
        raise InputError(
            f"a label with its template may have {_MAX_HYPOTHESIS_CHARACTERS:,} characters; shorten them",
            param="candidate_labels",
        )
    return template.replace("{}", label)


class NliClassifier(TextClassifier):
    """A text classifier that scores a request's `candidate_labels`, if it has any, in place of its own."""

    parameters = (*TextClassifier.parameters, *_OWN_PARAMETERS)

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        self._zero_shot = _Scorer(self.model, self.tokenizer, context)

    def prepare(self, item: Any, context: Context) -> Any:
        if _asks_for_zero_shot(context):
            return self._zero_shot.prepare(item, context)
        return super().prepare(item, context)

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        plain = iter(super().predict([item for item in items if not isinstance(item, _Hypotheses)], contexts))
        while unfinished := [item for item in items if isinstance(item, _Hypotheses) and not item.is_done]:
            self._zero_shot.passes.advance(unfinished, contexts)
        return [
            self._zero_shot.answer(item, context) if isinstance(item, _Hypotheses) else next(plain)
            for item, context in zip(items, contexts, strict=True)
        ]

    def finish(self, output: Any, context: Context) -> Any:
        return output if _asks_for_zero_shot(context) else super().finish(output, context)


def _asks_for_zero_shot(context: Context) -> bool:
    return any(context.parameters.get(name) is not None for name in _OWN_PARAMETERS)


class NliDecider(Decider):
    """Decides with an NLI model, and takes a text with `candidate_labels` too."""

    parameters = NliClassifier.parameters

    def __init__(self, context: Context) -> None:
        super().__init__("nli", context)
        self._zero_shot = _Scorer(self.model, self._scorer.tokenizer, context)
        self._has_handler = (context.path / "handler.py").is_file()

    def prepare(self, item: Any, context: Context) -> Any:
        if isinstance(item, str | bytes):
            return self._zero_shot.prepare(item, context)
        if context.parameters and not self._has_handler:  # A handler may have its own use for them.
            raise InputError("parameters are for a text with candidate_labels; a decision takes none")
        return super().prepare(item, context)

    def _advance(self, scoring: Any, context: Context) -> Step | Exception:
        if not isinstance(scoring, _Hypotheses):
            return super()._advance(scoring, context)
        try:
            self._zero_shot.passes.advance([scoring], [context])
        except Exception as error:
            return error
        return Step(done=True, output=self._zero_shot.answer(scoring, context)) if scoring.is_done else Step()
