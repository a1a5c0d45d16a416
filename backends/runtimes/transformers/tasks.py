"""One runner for each pipeline task.

Pipelines only ever get decoded input, since they would open a string as a path or a URL.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import PIL.Image

from backends.engines.lanes import Lanes
from backends.errors import InputError
from backends.huggingface import models
from backends.language.parameters import as_text
from backends.media import pictures
from backends.plugins.context import Context
from backends.plugins.runner import Runner
from backends.runtimes.transformers import passes
from backends.tensors import scores
from backends.tensors.grouping import positions_by, run_grouped


class PipelineRunner(Runner):
    """Runs a transformers pipeline. One worker owns it."""

    architectures: ClassVar[dict[str, str]]
    """How an architecture's name ends, and the Auto class that loads it."""
    parts: ClassVar[tuple[str, ...]]
    """What the pipeline loads beside the model."""
    has_labels: ClassVar[bool] = True

    def __init__(self, pipeline: Any, context: Context) -> None:
        self._pipeline = pipeline
        self._applies_distro = self.has_labels
        self.model = pipeline.model
        self.batchable = self.batchable and context.options["batchable"] is not False

    @classmethod
    def auto_class(cls, architecture: str) -> str | None:
        return next(
            (auto for ending, auto in cls.architectures.items() if architecture.endswith(ending)), None
        )

    @abstractmethod
    def sample(self) -> Any:
        """Any valid item, to warm up with."""

    def _label_by_index(self, count: int) -> None:
        """Make the pipeline report labels by index, so that labels that share a name stay apart."""
        self._pipeline.model.config.id2label = {index: str(index) for index in range(count)}


def in_groups(items: list[tuple[Hashable, Any]], run: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Run (group, value) pairs one group at a time."""
    return run_grouped([value for _, value in items], positions_by(group for group, _ in items), run)


def parameter(context: Context, name: str, kind: Any, wanted: str, default: Any = None) -> Any:
    value = context.parameters.get(name)
    if value is not None and not isinstance(value, kind):
        raise InputError(f"parameters.{name} must be {wanted}, not {value!r}")
    return default if value is None else value


class TextRunner(PipelineRunner):
    """A pipeline that takes text."""

    parts = ("tokenizer",)

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        self.tokenizer = pipeline.tokenizer
        self.tokenizer.model_max_length = models.text_limit(self.model, self.tokenizer.model_max_length)
        self.batchable = self.batchable and passes.can_pad(self.model, self.tokenizer)
        self._bucket_size = passes.bucket_size(self.model, self.tokenizer)

    def sample(self) -> str:
        return "Hello."

    def _length_bucket(self, texts: dict[str, str], context: Context) -> int:
        """Check the text's length, and return its bucket.

        Only texts in one bucket share a batch, as padding costs more than batching gains.
        """
        length = len(self.tokenizer(**texts, verbose=False)["input_ids"])
        limit = self.tokenizer.model_max_length
        if length > limit:
            may_cut = bool(parameter(context, "truncate", bool, "true or false"))
        else:  # Its value is of no account, so a wrong one is not refused.
            may_cut = context.parameters.get("truncate") is True
        passes.needs_cutting(length, limit, may_cut, context)
        if length == 0:
            raise InputError("the text is empty")
        return math.ceil(min(length, limit) / self._bucket_size)


class Classifier(PipelineRunner):
    """A classifier whose `predict` returns every label with its score, in the labels' order."""

    def _classify(self, batch: list[Any], context: Context, **arguments: Any) -> list[Any]:
        self._label_by_index(len(context.labels))
        results = self._pipeline(
            batch,
            top_k=len(context.labels),
            function_to_apply=context.options["activation"],
            batch_size=len(batch),
            **arguments,
        )
        by_index = ({int(entry["label"]): entry["score"] for entry in result} for result in results)
        return [
            [{"label": label, "score": found[index]} for index, label in enumerate(context.labels)]
            for found in by_index
        ]

    def finish(self, output: Any, context: Context) -> Any:
        return scores.classify((entry["score"] for entry in output), context)


class TextClassifier(TextRunner, Classifier):
    task = "text-classification"
    architectures: ClassVar = {"ForSequenceClassification": "AutoModelForSequenceClassification"}
    parameters: tuple[str, ...] = ("top_k", "truncate")

    def prepare(self, item: Any, context: Context) -> tuple[int, dict[str, str]]:
        is_pair = isinstance(item, dict) and item.keys() in ({"text"}, {"text", "text_pair"})
        usage = 'a string, or {"text": ..., "text_pair": ...}'
        texts = {key: as_text(value, usage) for key, value in (item if is_pair else {"text": item}).items()}
        return self._length_bucket(texts, context), texts

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return in_groups(items, lambda batch: self._classify(batch, contexts[0], truncation=True))


class TokenClassifier(TextRunner):
    task = "token-classification"
    architectures: ClassVar = {"ForTokenClassification": "AutoModelForTokenClassification"}
    parameters = ("truncate",)

    def prepare(self, item: Any, context: Context) -> tuple[int, str]:
        text = as_text(item)
        return self._length_bucket({"text": text}, context), text

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        strategy = contexts[0].options["aggregation_strategy"]
        return in_groups(
            items, lambda batch: self._pipeline(batch, aggregation_strategy=strategy, batch_size=len(batch))
        )

    def finish(self, output: Any, context: Context) -> Any:
        kept = []
        for entity in output:
            key = "entity" if "entity" in entity else "entity_group"
            index = _label_index(entity[key], context.labels)
            if not entity["score"] < scores.threshold_of(index, context):  # NaN stays, to be noticed.
                renamed = context.mapping[index] != context.labels[index]
                kept.append(entity | {key: context.mapping[index]} if renamed else entity)
        return kept


def _label_index(entity: str, labels: list[str]) -> int:
    """The label whose distro an entity follows. For a group such as PER, the one that begins it, B-PER."""
    for name in (entity, f"B-{entity}", f"I-{entity}"):
        if name in labels:
            return labels.index(name)
    # The pipeline names a group by what follows its label's first hyphen, whatever stands before that.
    return [label.partition("-")[2] for label in labels].index(entity)


class _PictureRunner(PipelineRunner):
    parts = ("image_processor",)

    def sample(self) -> PIL.Image.Image:
        return PIL.Image.new("RGB", (64, 64))

    def prepare(self, item: Any, context: Context) -> PIL.Image.Image:
        picture = context.image(item)
        picture.info.clear()  # Or the pipeline would apply what is left of the EXIF block again.
        small = pictures.reduced(picture)
        small.info["scale"] = picture.width / small.width, picture.height / small.height
        return small


class ImageClassifier(_PictureRunner, Classifier):
    task = "image-classification"
    architectures: ClassVar = dict.fromkeys(
        ("ForImageClassification", "ForImageClassificationWithTeacher"), "AutoModelForImageClassification"
    )
    parameters = ("top_k",)
    lanes: Lanes | None = None

    def pixels(self, picture: PIL.Image.Image) -> Any:
        """What the model gets for a picture, as a batch of one."""
        return self._pipeline.preprocess(picture)["pixel_values"]

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        if self.lanes is None:
            return self._classify(items, contexts[0])
        # The pictures that would leave some lanes idle are faster with all threads each.
        count = len(items) - len(items) % self.lanes.count
        if len(items) - count > self.lanes.count / 2:
            count = len(items)
        results = self.lanes.map(lambda picture: self._classify([picture], contexts[0])[0], items[:count])
        return results + (self._classify(items[count:], contexts[0]) if items[count:] else [])


class Detector(_PictureRunner):
    task = "object-detection"
    architectures: ClassVar = {"ForObjectDetection": "AutoModelForObjectDetection"}
    parameters = ("top_k", "threshold")
    batchable = False  # Pictures would be padded to one size, which moves the boxes.

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        labels = contexts[0].labels
        self._label_by_index(len(labels))
        return [self._detect(picture, labels) for picture in items]

    def _detect(self, picture: PIL.Image.Image, labels: list[str]) -> list[dict[str, Any]]:
        scale = dict(zip("xy", picture.info.get("scale", (1, 1)), strict=True))
        found = self._pipeline(picture, threshold=0.0)
        for detection in found:
            detection["index"] = int(detection["label"])
            detection["label"] = labels[detection["index"]]
            detection["box"] = {
                side: round(value * scale[side[0]]) for side, value in detection["box"].items()
            }
        return list(found)

    def finish(self, output: Any, context: Context) -> Any:
        default_threshold = parameter(context, "threshold", int | float, "a number", default=0.5)
        kept = [
            {
                "label": scores.name_of(detection["index"], context),
                "score": detection["score"],
                "box": detection["box"],
            }
            for detection in output
            if not detection["score"]
            < (scores.threshold_of(detection["index"], context) or default_threshold)
        ]
        return sorted(kept, key=lambda detection: -detection["score"])[: scores.top_k(context, None)]
