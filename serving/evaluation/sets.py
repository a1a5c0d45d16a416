"""A backend's labelled set: take one in, and check that it suits a metric and a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from backends.metrics.labels import as_label
from backends.plugins.catalog import Catalog
from backends.plugins.metric import Metric
from serving import schemas
from serving.datasets.rows import Row, decode_row, encode_row
from serving.errors import ModelbayError
from serving.previews import preview
from storage.evaluations import EvaluationStore, StoredSet
from storage.names import nearest
from storage.records import Version

DEFAULT_METRIC = "accuracy"

_MAX_LABELS = 25_000
# Their config.json often names labels that mean nothing, as BART's and Marian's do.
_ANSWER_WITH_TEXT = ("text2text-generation", "image-to-text", "question-answering", "fill-mask")
_LABELS_NAMED = 8


@dataclass(frozen=True)
class LabelledSet:
    """A stored set, with what it takes to read and score it."""

    stored: StoredSet
    store: EvaluationStore
    catalog: Catalog

    @property
    def metric(self) -> Metric:
        """Raises if its plugin has been uninstalled."""
        return find_metric(self.catalog, self.stored.metric)

    def status(self) -> schemas.EvaluationSet:
        stored = self.stored
        labels = len(stored.labels) or None
        return schemas.EvaluationSet(
            stored.metric,
            stored.higher_is_better,
            stored.rows,
            labels,
            stored.size,
            stored.digest,
            stored.created,
        )

    def first_rows(self, count: int) -> list[Row]:
        """This blocks."""
        with self.store.open_rows(self.stored) as file:
            return [decode_row(line) for line in file.readlines(4 << 20)[:count]]


def find_metric(catalog: Catalog, name: str) -> Metric:
    metrics = catalog.metrics()
    if name not in metrics:
        message = f"there is no metric {name[:200]!r}; {nearest(name[:200], sorted(metrics))}"
        raise ModelbayError("invalid_input", message, "metric")
    return metrics[name]


def store_rows(store: EvaluationStore, rows: Iterable[Row], metric: Metric, max_size: int) -> StoredSet:
    """Write a set that no backend has yet. This blocks."""
    validator = _RowValidator(metric)
    folder, digest, size = store.add(map(encode_row, validator.checked(rows)), max_size)
    return StoredSet(
        folder,
        digest,
        validator.rows,
        size,
        metric.name,
        metric.higher_is_better,
        validator.labels(),
        schemas.now(),
    )


def with_metric(labelled: LabelledSet, metric: Metric) -> StoredSet:
    """The same rows under another metric, if they suit it. This blocks."""
    validator = _RowValidator(metric)
    with labelled.store.open_rows(labelled.stored) as file:
        for _ in validator.checked(map(decode_row, file)):
            pass
    return replace(
        labelled.stored,
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        labels=validator.labels(),
    )


def unknown_labels(stored: StoredSet, version: Version, task: str | None) -> str | None:
    """What is wrong, if the set expects labels that the version does not have."""
    if task in _ANSWER_WITH_TEXT:
        return None
    known = [as_label(label) for label in version.manifest.declared.labels]
    unknown = sorted(set(stored.labels) - {"", *known})  # "" expects no label to pass its threshold.
    if not (known and unknown):
        return None
    fault = (
        f"the set expects {_listed(unknown)}, but the labels of {version.manifest.ref} are {_listed(known)}"
    )
    if set(unknown) <= set(map(as_label, version.distro.mapping or ())):
        return f"{fault}. Labels are compared before the mapping renames them, so write the model's own"
    if all(label.isdecimal() for label in unknown):
        return f"{fault}. Write each label's name, not its number"
    return fault


def _listed(labels: Sequence[str]) -> str:
    named = ", ".join(f'"{label}"' for label in labels[:_LABELS_NAMED])
    more = len(labels) - _LABELS_NAMED
    return f"{named} and {more:,} more" if more > 0 else named


class _RowValidator:
    """Checks that a metric can score each row, and counts rows and labels. One thread uses it, once."""

    def __init__(self, metric: Metric) -> None:
        self.rows = 0
        self._metric = metric
        self._labels: set[str] = set()

    def checked(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            try:
                self._metric.read_expected(row.expected)
            except (ValueError, TypeError) as error:
                expected = preview(msgspec.json.encode(row.expected))
                message = f"{row.name}: {self._metric.name} cannot score the expected {expected}: {error}"
                raise ModelbayError(
                    "invalid_input", f"{message}; correct it, or give another metric"
                ) from None
            self.rows += 1
            if self._metric.uses_labels and len(self._labels) <= _MAX_LABELS:
                self._labels.update(_labels_in(row))
            yield row

    def labels(self) -> tuple[str, ...]:
        return tuple(sorted(self._labels)) if len(self._labels) <= _MAX_LABELS else ()


def _labels_in(row: Row) -> list[str]:
    """A list of names is several labels. Any other list or record is an exact answer, and no label."""
    if b'"candidate_labels"' in bytes(row.parameters):  # It chooses among its own, not the model's.
        return []
    if isinstance(row.expected, list):
        return [as_label(label) for label in row.expected if isinstance(label, str)]
    return [] if isinstance(row.expected, dict) else [as_label(row.expected)]
