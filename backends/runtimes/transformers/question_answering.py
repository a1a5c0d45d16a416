"""Extractive question answering: find the span of a context that answers a question.

transformers 5 has no pipeline for it. The parameters and their defaults are those of its former one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct

from backends.errors import BundleError, InputError
from backends.huggingface import models
from backends.language.parameters import checked, checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner
from backends.runtimes.transformers import passes

_USUAL_WINDOW = 384
_USUAL_OVERLAP = 128
_MAX_WINDOW = 4096  # For a model that states no limit.


class _Input(Struct, forbid_unknown_fields=True):
    question: str
    context: str


class _Parameters(Struct):
    top_k: Annotated[int, Meta(ge=1, le=100)] | None = None
    max_answer_len: Annotated[int, Meta(ge=1, le=512)] = 15
    max_seq_len: Annotated[int, Meta(ge=1)] | None = None
    doc_stride: Annotated[int, Meta(ge=0)] | None = None
    handle_impossible_answer: bool = False
    align_to_words: bool = True


@dataclass(kw_only=True, eq=False)
class _Windows(passes.Work):
    """A question, paired with each of the overlapping parts of its context."""

    text: str
    parameters: _Parameters
    spans: list[tuple[int, int]]
    """Where in the text an answer starts and ends if it does so at this token, for each of its tokens."""
    parts: list[range]
    """Which of the text's tokens each row holds."""
    position: int
    """Where in a row they begin."""


class QuestionAnswerer(StreamingRunner):
    """It works in steps, so that a long context holds up no short one. One worker owns it."""

    task = "question-answering"
    parameters = _Parameters.__struct_fields__

    def __init__(self, context: Context) -> None:
        self.model, _ = models.load("AutoModelForQuestionAnswering", context)
        self.tokenizer = models.load_tokenizer(context)
        if not self.tokenizer.is_fast:
            raise BundleError(
                f"{type(self.tokenizer).__name__} cannot say where in a text its tokens are, so no answer "
                "can be cut out; wrap the model with `impl: python`"
            )
        self.batchable = context.options["batchable"] is not False
        limit = models.text_limit(self.model, self.tokenizer.model_max_length)
        self._limit = limit if limit < models.UNLIMITED else _MAX_WINDOW
        # For a tokenizer such as Llama's, a whole text is one word.
        self._knows_words = len({*self.tokenizer("a b", add_special_tokens=False).word_ids()}) > 1
        self._passes = passes.Passes(self.model, self.tokenizer, _start_and_end_logits, context)

    def sample(self) -> dict[str, str]:
        return {"question": "Who?", "context": "It is me."}

    def prepare(self, item: Any, context: Context) -> _Windows:
        if not isinstance(item, dict):
            raise InputError('this model takes {"question": ..., "context": ...}')
        pair = checked(item, _Input)
        given = checked_parameters(context.parameters, _Parameters)
        window = given.max_seq_len or min(self._limit, _USUAL_WINDOW)
        if window > self._limit:
            raise InputError(f"max_seq_len may be up to {self._limit} for this model", param="max_seq_len")
        max_windows = context.options["max_windows"]
        if len(pair.question) + len(pair.context) > max_windows * window * passes.MAX_CHARACTERS_PER_TOKEN:
            raise _too_many_windows(max_windows)  # Without the time to tokenize it.
        encoded, in_text = self._encode(pair)
        around = len(encoded["input_ids"]) - len(in_text)
        parts = _parts(len(in_text), window, around, given.doc_stride, max_windows)
        spans = [tuple(span) for span in encoded.pop("offset_mapping")[in_text.start : in_text.stop]]
        if given.align_to_words and self._knows_words:
            spans = _whole_words(spans, encoded.word_ids()[in_text.start : in_text.stop])

        def with_part(values: list[int], part: range) -> list[int]:
            kept = values[in_text.start + part.start : in_text.start + part.stop]
            return values[: in_text.start] + kept + values[in_text.stop :]

        rows = [{name: with_part(values, part) for name, values in encoded.items()} for part in parts]
        return _Windows(
            rows=rows, text=pair.context, parameters=given, spans=spans, parts=parts, position=in_text.start
        )

    def _encode(self, pair: _Input) -> tuple[Any, range]:
        """Tokenize the whole pair. Also return the positions of the context's tokens."""
        names = ["question", "context"]
        if self.tokenizer.padding_side == "left":  # XLNet reads the context first.
            names.reverse()
        texts = [getattr(pair, name) for name in names]
        encoded = self.tokenizer(*texts, return_offsets_mapping=True, verbose=False)
        owners = encoded.sequence_ids()
        for index, name in enumerate(names):
            if index not in owners:
                raise InputError(f"the {name} is empty")
        index = names.index("context")
        return encoded, range(owners.index(index), len(owners) - owners[::-1].index(index))

    def step(self, items: list[_Windows], contexts: list[Context]) -> list[Step]:
        self._passes.advance(items, contexts)
        return [
            Step(done=True, output=self._answer(item, context)) if item.is_done else Step()
            for item, context in zip(items, contexts, strict=True)
        ]

    def _answer(self, item: _Windows, context: Context) -> Any:
        best: dict[tuple[int, int], float] = {}
        scores_of_none = []
        for row, part, logits in zip(item.rows, item.parts, item.results, strict=True):
            # The model points at its class token to say that the window has no answer.
            ids = row["input_ids"]
            cls = [ids.index(self.tokenizer.cls_token_id)] if self.tokenizer.cls_token_id in ids else []
            starts, ends = logits[[*range(item.position, item.position + len(part)), *cls]].softmax(0).T
            scores_of_none.append(float(starts[-1] * ends[-1]) if cls else 0.0)
            for span, score in _best_spans(starts[: len(part)], ends[: len(part)], part, item):
                best[span] = max(score, best.get(span, 0.0))
        if item.parameters.handle_impossible_answer:
            best[0, 0] = min(scores_of_none)
        context.usage["input_tokens"] = item.tokens
        answers = [
            {"answer": item.text[start:end], "score": score, "start": start, "end": end}
            for (start, end), score in sorted(best.items(), key=lambda scored: -scored[1])
        ]
        return answers[0] if item.parameters.top_k is None else answers[: item.parameters.top_k]


def _start_and_end_logits(output: Any) -> torch.Tensor:
    return torch.stack([output.start_logits, output.end_logits], dim=-1)


def _parts(length: int, window: int, around: int, overlap: int | None, max_windows: int) -> list[range]:
    """Cut a context's tokens into parts that fit a window, beside the `around` other tokens of a row."""
    capacity = window - around
    if capacity < 1:
        raise InputError(
            f"the question takes {around} tokens, which leaves the context none of a window's {window}; "
            "shorten it, or raise parameters.max_seq_len"
        )
    if length <= capacity:
        return [range(length)]
    if overlap is None:
        overlap = min(_USUAL_OVERLAP, capacity // 2)
    if overlap >= capacity:
        raise InputError(
            f"doc_stride must be below the {capacity} tokens that a window has left beside this question",
            param="doc_stride",
        )
    starts = range(0, length - overlap, capacity - overlap)
    if len(starts) > max_windows:
        raise _too_many_windows(max_windows)
    return [range(start, min(start + capacity, length)) for start in starts]


def _too_many_windows(limit: int) -> InputError:
    return InputError(
        f"the context needs more windows than this backend's options.max_windows of {limit}; send it in parts"
    )


def _whole_words(spans: list[Any], words: list[int | None]) -> list[Any]:
    """Widen each token's span to that of its word."""
    starts: dict[int | None, int] = {}
    ends = {}
    for word, (start, end) in zip(words, spans, strict=True):
        starts.setdefault(word, start)
        ends[word] = end
    return [(starts[word], ends[word]) for word in words]


def _best_spans(
    starts: torch.Tensor, ends: torch.Tensor, part: range, item: _Windows
) -> Iterator[tuple[tuple[int, int], float]]:
    """Yield a window's `top_k` best answers as places in the text, given each token's two probabilities."""
    width = item.parameters.max_answer_len
    following = torch.cat([ends, torch.full([width - 1], -1.0)]).unfold(0, width, 1)
    scores = (starts[:, None] * following).masked_fill(following < 0, -1).flatten()  # Past the end, last.
    seen: set[tuple[int, int]] = set()
    for index in map(int, scores.argsort(descending=True, stable=True).numpy()):
        first, extra = divmod(index, width)
        if first + extra >= len(part) or len(seen) == (item.parameters.top_k or 1):
            return
        span = item.spans[part[first]][0], item.spans[part[first + extra]][1]
        if span not in seen:
            seen.add(span)
            yield span, float(scores[index])
