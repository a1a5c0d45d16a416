"""One runner for each pipeline task.

Pipelines only ever get decoded input, since they would open a string as a path or a URL.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import PIL.Image

from backends.errors import InputError
from backends.huggingface import models
from backends.lanes import Lanes
from backends.language.parameters import as_text
from backends.media import pictures
from backends.plugins.context import Context
from backends.plugins.runner import Runner
from backends.tensors import scores
from backends.tensors.grouping import positions_by, run_grouped

# Padding is known not to change these models' answers. Others share a batch only at equal lengths.
_PADDING_IS_SAFE = {"albert", "bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta"}
_PADDING_STEP = 16


class PipelineRunner(Runner):
    """Runs a transformers pipeline. One worker owns it."""

    architectures: ClassVar[dict[str, str]]
    """How an architecture's name ends, and the Auto class that loads it."""
    parts: ClassVar[tuple[str, ...]]
    """What the pipeline loads beside the model."""

    def __init__(self, pipeline: Any, context: Context) -> None:
        self._pipeline = pipeline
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


def _in_groups(items: list[tuple[Hashable, Any]], run: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Run (group, value) pairs one group at a time."""
    return run_grouped([value for _, value in items], positions_by(group for group, _ in items), run)


def _parameter(context: Context, name: str, kind: Any, wanted: str, default: Any = None) -> Any:
    value = context.parameters.get(name)
    if value is not None and not isinstance(value, kind):
        raise InputError(f"parameters.{name} must be {wanted}, not {value!r}")
    return default if value is None else value


class _TextRunner(PipelineRunner):
    parts = ("tokenizer",)

    def __init__(self, pipeline: Any, context: Context) -> None:
        super().__init__(pipeline, context)
        config = pipeline.model.config
        self.tokenizer = pipeline.tokenizer
        self.tokenizer.model_max_length = models.text_limit(self.model, self.tokenizer.model_max_length)
        can_pad = (
            self.tokenizer.pad_token_id is not None and getattr(config, "pad_token_id", None) is not None
        )
        self.batchable = self.batchable and can_pad
        pads_safely = config.model_type in _PADDING_IS_SAFE and self.tokenizer.padding_side == "right"
        self._bucket_size = _PADDING_STEP if pads_safely else 1

    def sample(self) -> str:
        return "Hello."

    def _length_bucket(self, texts: dict[str, str], context: Context) -> int:
        """Check the text's length, and return its bucket.

        Only texts in one bucket share a batch, as padding costs more than batching gains.
        """
        length = len(self.tokenizer(**texts, verbose=False)["input_ids"])
        limit = self.tokenizer.model_max_length
        if length > limit and not _parameter(context, "truncate", bool, "true or false"):
            raise InputError(
                f"the text has {length} tokens and this model takes {limit}; shorten it, or set "
                "parameters.truncate to true"
            )
        if length == 0:
            raise InputError("the text is empty")
        return math.ceil(min(length, limit) / self._bucket_size)


class _Classifier(PipelineRunner):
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


class TextClassifier(_TextRunner, _Classifier):
    task = "text-classification"
    architectures: ClassVar = {"ForSequenceClassification": "AutoModelForSequenceClassification"}
    parameters = ("top_k", "truncate")

    def prepare(self, item: Any, context: Context) -> tuple[int, dict[str, str]]:
        is_pair = isinstance(item, dict) and item.keys() in ({"text"}, {"text", "text_pair"})
        usage = 'a string, or {"text": ..., "text_pair": ...}'
        texts = {key: as_text(value, usage) for key, value in (item if is_pair else {"text": item}).items()}
        return self._length_bucket(texts, context), texts

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return _in_groups(items, lambda batch: self._classify(batch, contexts[0], truncation=True))


class TokenClassifier(_TextRunner):
    task = "token-classification"
    architectures: ClassVar = {"ForTokenClassification": "AutoModelForTokenClassification"}
    parameters = ("truncate",)

    def prepare(self, item: Any, context: Context) -> tuple[int, str]:
        text = as_text(item)
        return self._length_bucket({"text": text}, context), text

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        strategy = contexts[0].options["aggregation_strategy"]
        return _in_groups(
            items, lambda batch: self._pipeline(batch, aggregation_strategy=strategy, batch_size=len(batch))
        )

    def finish(self, output: Any, context: Context) -> Any:
        kept = []
        for entity in output:
            key = "entity" if "entity" in entity else "entity_group"
            # A group such as PER follows the distro of the label that begins it, B-PER.
            names = (entity[key], f"B-{entity[key]}", f"I-{entity[key]}")
            index = next(context.labels.index(name) for name in names if name in context.labels)
            if not entity["score"] < scores.threshold_of(index, context):  # NaN stays, to be noticed.
                renamed = context.mapping[index] != context.labels[index]
                kept.append(entity | {key: context.mapping[index]} if renamed else entity)
        return kept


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


class ImageClassifier(_PictureRunner, _Classifier):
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
        default_threshold = _parameter(context, "threshold", int | float, "a number", default=0.5)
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
