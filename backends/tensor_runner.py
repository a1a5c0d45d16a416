"""What all runtimes that map tensors to tensors share: casting, merging and classification."""

import re
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from backends import merging, scores
from backends.context import Context
from backends.errors import BundleError, InputError
from backends.options import unknown
from backends.runner import Activation, Runner, TensorSpec
from backends.tensors import Tensors, to_feed

_TASKS = {
    "tensors": "tensors",
    "classification": "classification",
    "image-classification": "classification",
    "text-classification": "classification",
    "detection": "detection",
    "object-detection": "detection",
}
# How ML libraries word a complaint about an input that the declared shapes could not rule out.
_BAD_INPUT = re.compile(
    r"shape|dimension|size mismatch|must match|broadcast|out of (data )?(range|bounds)|Guard failed|"
    r"[Ee]xpected (input|\dD)|INVALID_ARGUMENT"
)


class TensorRunner(Runner):
    probabilities: Collection[str] = ()
    """Outputs that the model has already put through a softmax or a sigmoid."""

    def __init__(
        self,
        context: Context,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec] = (),
        *,
        batchable: bool = True,
    ) -> None:
        """Pass `batchable=False` if the model's answers are known to depend on the other rows."""
        self.inputs, self.outputs = inputs, outputs
        handler = context.module("handler")
        self._preprocessed = hasattr(handler, "preprocess")
        self._postprocessed = hasattr(handler, "postprocess")
        self.task = self._task(context)
        self.parameters = {"top_k"} if self.task == "classification" else ()
        declared = [spec for spec in (*inputs, *outputs) if spec.shape is not None]
        # Where the model declares no shapes, only `preprocess` promises a batch axis.
        guess = batchable and (merging.has_batch_axis(declared) if declared else self._preprocessed)
        chosen = context.options.get("batchable")
        self.batchable = guess if chosen is None else chosen
        self._merger = merging.Merger(self.run, enabled=self.batchable, vouched=bool(chosen))

    @abstractmethod
    def run(self, feed: Tensors) -> dict[str, Any]:
        """Run the model once: named arrays in, named arrays out."""

    def prepare(self, item: Any, context: Context) -> Tensors:
        try:
            return to_feed(item, self.inputs)
        except InputError as error:
            raise InputError(f"after preprocess, {error}") if self._preprocessed else error from None

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        results: dict[int, Any] = {}
        try:
            for group in merging.groups(items):
                results.update(zip(group, self._merger.run([items[i] for i in group]), strict=True))
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            is_empty = any(array.size == 0 for feed in items for array in feed.values())
            if not is_empty and (self._preprocessed or not _BAD_INPUT.search(last_line)):
                raise
            raise InputError(f"the model cannot take this input: {last_line}") from error
        return [results[position] for position in range(len(items))]

    def finish(self, output: dict[str, Any], context: Context) -> Any:
        if self.task != "classification":
            return output
        name = "logits" if "logits" in output else next(iter(output))
        logits = np.asarray(output[name])
        rows = logits.reshape(len(logits) if logits.ndim > 1 else 1, -1)
        _check_width(rows.shape[1], context)
        usual: Activation = (
            "none" if name in self.probabilities else "softmax" if rows.shape[1] > 1 else "sigmoid"
        )
        activated = [
            scores.activate(row, context.options.get("activation") or usual).tolist() for row in rows
        ]
        if rows.shape[1] == 1 and len(context.labels) == 2:  # The one score is the second label's.
            activated = [[1 - score, score] for [score] in activated]
        answers = [scores.classify(row, context) for row in activated]
        return answers[0] if len(answers) == 1 else answers

    def _task(self, context: Context) -> str:
        if self._postprocessed:
            return _TASKS.get(context.task or "", context.task) or "custom"
        if context.task is not None and context.task not in _TASKS:
            raise BundleError(unknown("task", context.task, _TASKS))
        task = _TASKS[context.task or ("classification" if context.labels else "tensors")]
        if task == "detection":
            raise BundleError("detectors differ in how they give boxes; add a `postprocess` to handler.py")
        logits = next((spec for spec in self.outputs if spec.name == "logits"), None)
        shape = (logits or self.outputs[0]).shape if self.outputs else None
        if task == "classification" and shape and len(shape) == 2:
            _check_width(shape[1], context)
        return task


def _check_width(width: int | str, context: Context) -> None:
    is_binary = (width, len(context.labels)) == (1, 2)
    if context.labels and isinstance(width, int) and width != len(context.labels) and not is_binary:
        raise BundleError(
            f"the model gives {width} scores but has {len(context.labels)} labels; "
            "mend `labels`, or set `task: tensors`"
        )
