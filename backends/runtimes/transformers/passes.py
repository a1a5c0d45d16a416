"""Share forward passes between tokenized texts, without letting padding change an answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from backends.errors import InputError
from backends.plugins.context import Context
from backends.tensors.grouping import positions_by, run_grouped

Row = dict[str, list[int]]
"""One sequence, as a tokenizer gives it."""

TOKENS_PER_PASS = 2048
MAX_CHARACTERS_PER_TOKEN = 32  # Far above any text's average.
# Padding is known not to change these models' answers. Others share a batch only at equal lengths.
_PADDING_IS_SAFE = {"albert", "bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta"}
_PADDING_STEP = 16


def can_pad(model: Any, tokenizer: Any) -> bool:
    return tokenizer.pad_token_id is not None and getattr(model.config, "pad_token_id", None) is not None


def bucket_size(model: Any, tokenizer: Any) -> int:
    """How many lengths may share a pass."""
    is_safe = model.config.model_type in _PADDING_IS_SAFE and tokenizer.padding_side == "right"
    return _PADDING_STEP if is_safe else 1


def needs_cutting(length: int, limit: int, may_cut: bool, context: Context) -> bool:
    """Refuse a text that is too long, unless it may be cut. Then the usage says whether it is."""
    if may_cut:
        context.usage["truncated_inputs"] = int(length > limit)
    elif length > limit:
        raise InputError(
            f"the text has {length} tokens and this model takes {limit}; shorten it, or set "
            "parameters.truncate to true"
        )
    return length > limit


def as_batch(rows: Sequence[Row], tokenizer: Any) -> dict[str, torch.Tensor]:
    if len(rows) == 1:  # This needs no pad token.
        return {name: torch.tensor([values]) for name, values in rows[0].items()}
    return dict(tokenizer.pad([*rows], return_tensors="pt", verbose=False))


@dataclass(kw_only=True, eq=False)
class Work:
    """The rows that one item needs, and the model's results for those that have run."""

    rows: list[Row]
    results: list[torch.Tensor] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return len(self.results) == len(self.rows)

    @property
    def tokens(self) -> int:
        return sum(len(row["input_ids"]) for row in self.rows)


class Passes:
    """Runs items that need many rows each, such as a row for each label or window. A runner owns it."""

    def __init__(self, model: Any, tokenizer: Any, read: Callable[[Any], torch.Tensor], context: Context):
        """`read` takes the model's output, and gives a result for each row."""
        self._model = model
        self._tokenizer = tokenizer
        self._read = read
        self._bucket_size = bucket_size(model, tokenizer)
        self._shares = can_pad(model, tokenizer) and context.options["batchable"] is not False

    def advance(self, items: Sequence[Work], contexts: Sequence[Context]) -> None:
        """Run about one pass's worth of each item's rows, so that a long item holds up no short one."""
        taken = [(item, row) for item in items for row in _next_rows(item)]
        rows = [row for _, row in taken]
        results = run_grouped(rows, self._plan(rows), lambda batch: self._run(batch, contexts))
        for (item, _), result in zip(taken, results, strict=True):
            item.results.append(result)

    def _plan(self, rows: Sequence[Row]) -> list[list[int]]:
        buckets = [math.ceil(len(row["input_ids"]) / self._bucket_size) for row in rows]
        plan = []
        for positions in positions_by(buckets):
            length = buckets[positions[0]] * self._bucket_size
            count = max(1, TOKENS_PER_PASS // length) if self._shares else 1
            plan += [positions[start : start + count] for start in range(0, len(positions), count)]
        return plan

    def _run(self, rows: list[Row], contexts: Sequence[Context]) -> list[torch.Tensor]:
        batch = as_batch(rows, self._tokenizer)
        with torch.inference_mode():
            output = self._model(**{name: values.to(self._model.device) for name, values in batch.items()})
        for context in contexts:
            context.report_progress()
        return [*self._read(output).float().cpu()]


def _next_rows(item: Work) -> list[Row]:
    left = item.rows[len(item.results) :]
    return left[: max(1, TOKENS_PER_PASS // len(left[0]["input_ids"]))] if left else []
