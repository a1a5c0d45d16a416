"""What all runtimes that map tensors to tensors share: casting, merging and classification."""

import dataclasses
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError, InputError, is_out_of_memory
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.plugins.runner import Activation, Runner, TensorSpec
from backends.tensors import batching, containers, pictures, scores
from backends.tensors.conversion import Outputs, Tensors, to_feed
from backends.tensors.grouping import run_grouped
from backends.tensors.shapes import compiles_each_shape
from backends.tensors.token_inputs import TokenInputs

KEEPS_STATE = (
    "the model keeps state between calls, so one request would change the next one's answer; export it "
    "without, or set `options.allow_state: true`"
)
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
_UNWRITABLE = re.compile("complex|variant|resource")


class TensorRunner(Runner):
    """The base for a model that maps named tensors to named tensors. A subclass implements `run`.

    It validates and casts inputs, turns pictures into tensors, merges requests into batches, and turns a
    classifier's scores into labels. Like any runner, it is called only on the worker's main thread.
    """

    probabilities: Collection[str] = ()
    """Outputs that the model has already put through a softmax or a sigmoid."""
    opaque: bool = False
    """True where the graph cannot be seen. Scores that add up to 1 then get no second softmax."""
    ordered: bool = True
    """False where the order of the outputs is not the author's, so that the first is nothing special."""
    _predicts_tensors = True
    _accepted_inputs: Sequence[TensorSpec] | None = None
    """What requests are checked against, where that is more lenient than `inputs`."""
    _input_readers: Mapping[str, containers.Reader] = {}
    """Readers for the inputs that are not tensors."""
    _picture_input: pictures.PictureInput | None = None

    def __init__(
        self,
        context: Context,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec] = (),
        *,
        batchable: bool = True,
        shared: Collection[str] = (),
    ) -> None:
        """Work out the task, and whether requests can be merged, from the declared inputs and outputs.

        Pass `batchable=False` if the model's answers are known to depend on the other rows. `shared` names
        the inputs that have no batch axis: requests are merged only where these are equal.
        """
        self._token_inputs = TokenInputs(inputs, context)
        self.inputs = [
            dataclasses.replace(spec, required=False) if spec.name in self._token_inputs.names else spec
            for spec in inputs
        ]
        self.outputs = outputs
        self._shared = shared
        self._picture_input = pictures.PictureInput.of(context, self.inputs)
        if self._picture_input:
            self.facts = {**self.facts, **self._picture_input.facts()}
        handler = context.module("handler")
        self._preprocessed = hasattr(handler, "preprocess")
        self._postprocessed = hasattr(handler, "postprocess")
        self.task = self._task(context)
        classifies = self.task == "classification" and not self._postprocessed
        self._scores = self._scores_output(context) if classifies else None
        self._applies_distro = classifies
        self._refuse_unwritable_outputs()
        self.parameters = {"top_k"} if self.task == "classification" else ()
        declared = [
            spec for spec in (*inputs, *outputs) if spec.shape is not None and spec.name not in shared
        ]
        # Where the model declares no shapes, only `preprocess` or a picture's layout promises a batch axis.
        is_promised = self._preprocessed or bool(self._picture_input)
        guess = batchable and (batching.has_batch_axis(declared) if declared else is_promised)
        if self._picture_input and "n" not in self._picture_input.layout:
            guess = False
        chosen = context.options.get("batchable")
        self.batchable = guess if chosen is None else chosen
        self._merger = batching.Merger(
            self.run,
            enabled=self.batchable,
            trusted=bool(chosen),
            shared=shared,
            rounding=context.rounding,
            pad_to_power_of_two=compiles_each_shape(context.onnx_providers),
        )

    @abstractmethod
    def run(self, feed: Tensors) -> dict[str, Any]:
        """Run the model once: named arrays in, named arrays out."""

    def prepare(self, item: Any, context: Context) -> Tensors:
        if self._picture_input:
            item = self._picture_input.convert(item, context)
        try:
            return self._token_inputs.fill(self._to_feed(item))
        except InputError as error:
            if self._preprocessed:
                raise InputError(f"after preprocess, {error}") from None
            if advice := pictures.missing_option(item, self.inputs, context):
                raise InputError(advice) from None
            raise error from None

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        try:
            results = self.run_all(items)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            last_line = str(error).strip().rpartition("\n")[2]
            is_empty = any(map(self._is_empty, items))
            if not is_empty and (self._preprocessed or not _BAD_INPUT.search(last_line)):
                raise
            raise InputError(f"the model cannot take this input: {last_line}") from error
        return results if self._postprocessed else [*map(_with_rows, results, items)]

    def run_all(self, feeds: Sequence[Tensors]) -> list[dict[str, Any]]:
        """Run several feeds, merged into batches where possible. Returns their outputs in order."""
        return run_grouped(feeds, batching.groups(feeds, self._shared), self._merger.run)

    def finish(self, output: dict[str, Any], context: Context) -> Any:
        if self.task != "classification":
            return output
        name, rows = self._score_rows(output, context)
        if reason := _label_count_mismatch(rows.shape[1], context):
            raise BundleError(reason)
        self.opaque = self.opaque and scores.add_up_to_one(rows)  # Logits may do so now and then, by chance.
        activated_already = self.opaque or name in (
            *self.probabilities,
            *getattr(output, "probabilities", ()),
        )
        activation: Activation
        if chosen := context.options.get("activation"):
            activation = chosen
        elif activated_already:
            activation = "none"
        elif rows.shape[1] > 1:
            activation = "softmax"
        else:
            activation = "sigmoid"
        activated = [scores.activate(row, activation).tolist() for row in rows]
        if rows.shape[1] == 1 and len(context.labels) == 2:  # The one score is the second label's.
            activated = [[1 - score, score] for [score] in activated]
        answers = [self._classify(row, context) for row in activated]
        return answers[0] if len(answers) == 1 else answers

    def _to_feed(self, item: Any) -> Tensors:
        return to_feed(item, self._accepted_inputs or self.inputs, self._input_readers)

    def _is_empty(self, feed: Tensors) -> bool:
        """Whether the caller left everything out, or sent something empty other than a cache."""
        values = [value for name, value in feed.items() if name not in self._token_inputs.names]
        sizes = [
            len(value) if isinstance(value, list | dict) else getattr(value, "size", 1) for value in values
        ]
        return 0 in sizes or bool(self.inputs and not feed)

    def _score_rows(self, output: dict[str, Any], context: Context) -> tuple[str, NDArray[Any]]:
        """The name of the output that a classifier reads, and its values as [rows, classes]."""
        tensors = getattr(output, "tensors", None) or output
        name = self._scores or ("logits" if "logits" in tensors else _first_with_scores(tensors))
        if name not in tensors:
            raise BundleError(unknown("output in options.scores", name, tensors))
        logits = np.asarray(tensors[name])
        if logits.ndim > 1:
            return name, logits.reshape(len(logits), math.prod(logits.shape[1:]))
        # A binary classifier's one score for each row, or else the scores of a single row.
        declared = next((spec.shape for spec in self.outputs if spec.name == name), None)
        is_fixed = declared and isinstance(declared[0], int)
        if len(context.labels) in (1, 2) and logits.size == getattr(output, "rows", None) and not is_fixed:
            return name, logits.reshape(-1, 1)
        return name, logits.reshape(1, -1)

    def _classify(self, row: list[float], context: Context) -> list[dict[str, Any]]:
        return scores.classify(row, context)

    def _refuse_unwritable_outputs(self) -> None:
        for spec in self.outputs:
            is_returned = self.task == "tensors" or spec.name == self._scores
            if is_returned and not self._postprocessed and _UNWRITABLE.match(spec.dtype or ""):
                raise BundleError(
                    f'the output "{spec.name}" is {spec.dtype}, which JSON cannot hold; convert it in the '
                    "model, or in a `postprocess` in handler.py"
                )

    def _task(self, context: Context) -> str:
        if self._postprocessed:
            return _TASKS.get(context.task or "", context.task) or "custom"
        if context.task is not None and context.task not in _TASKS:
            raise BundleError(unknown("task", context.task, _TASKS))
        task = _TASKS[context.task or ("classification" if context.labels else "tensors")]
        if task == "detection":
            raise BundleError("detectors differ in how they give boxes; add a `postprocess` to handler.py")
        return task

    def _scores_output(self, context: Context) -> str | None:
        """Which output a classifier reads. None where the model declares none."""
        specs = {spec.name: spec for spec in self.outputs}
        chosen = context.options.get("scores")
        if not specs:
            return str(chosen) if chosen else None
        if chosen and chosen not in specs:
            raise BundleError(unknown("output in options.scores", chosen, specs))
        likely = self._likely_scores_outputs(specs, context)
        name = None
        if chosen:
            name = chosen
        elif "logits" in specs:
            name = "logits"
        elif len(likely) == 1:
            name = likely[0]
        if not name:
            raise BundleError(f"{' and '.join(likely)} could each be the scores; set options.scores to one")
        if reason := _why_not_scores(specs[name], context):
            raise BundleError(reason)
        return str(name)

    def _likely_scores_outputs(self, specs: Mapping[str, TensorSpec], context: Context) -> list[str]:
        """The best candidates for a classifier's scores. More than one means that the choice is ambiguous."""
        fitting = [name for name, spec in specs.items() if not _why_not_scores(spec, context)] or [*specs][:1]
        # Integers of unknown shape go last, as they may be a predicted label.
        fitting.sort(key=lambda name: specs[name].shape is None and "int" in str(specs[name].dtype))
        if self.ordered:
            return fitting[:1]
        return [name for name in fitting if name in self.probabilities] or fitting


def _with_rows(result: Any, feed: Tensors) -> Any:
    """Record the request's number of rows on its result, for `_score_rows`."""
    if not isinstance(result, dict):
        return result
    outputs = result if isinstance(result, Outputs) else Outputs(result)
    outputs.rows = next((len(value) for value in feed.values() if getattr(value, "ndim", 0) > 1), None)
    return outputs


def _first_with_scores(tensors: Mapping[str, Any]) -> str:
    """The name of the first float output, or else of the first. A predicted label may precede the scores."""
    floats = (name for name, value in tensors.items() if np.asarray(value).dtype.kind == "f")
    return next(floats, next(iter(tensors), "output"))


def _why_not_scores(spec: TensorSpec, context: Context) -> str | None:
    """Why this output cannot be a classifier's scores, or None if it can."""
    if spec.dtype in ("string", "bytes", containers.JSON):
        return f'the output "{spec.name}" holds no scores; choose another, or `task: tensors`'
    if (
        spec.dtype in ("int32", "int64")
        and spec.shape
        and spec.shape[1:] in ((), (1,))
        and spec.shape[-1] != len(context.labels)
    ):
        return f'the output "{spec.name}" is a class index, not scores; choose another, or `task: tensors`'
    return _label_count_mismatch(spec.shape[1], context) if spec.shape and len(spec.shape) == 2 else None


def _label_count_mismatch(width: int | str, context: Context) -> str | None:
    is_binary = (width, len(context.labels)) == (1, 2)
    if context.labels and isinstance(width, int) and width != len(context.labels) and not is_binary:
        return (
            f"the model gives {width} scores but has {len(context.labels)} labels; "
            "correct `labels`, or set `task: tensors`"
        )
    return None
