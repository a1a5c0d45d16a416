"""Custom metrics. A model can read them back, but they are not exported."""

import threading
from collections.abc import Mapping, Sequence
from enum import IntEnum

from backends.runtimes.triton.api.errors import TritonModelException


class MetricKind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class _Metric:
    """The value for one set of labels. Its family owns it, and any thread may change it."""

    def __init__(self, name: str, kind: MetricKind) -> None:
        self._name = name
        self._kind = kind
        self._value = 0.0
        self._lock = threading.Lock()

    def increment(self, value: float) -> None:
        self._require("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if value < 0 and self._kind == MetricKind.COUNTER:
            raise TritonModelException(f'the counter "{self._name}" cannot go down; make it a GAUGE')
        with self._lock:
            self._value += float(value)

    def set(self, value: float) -> None:
        self._require("set", MetricKind.GAUGE)
        with self._lock:
            self._value = float(value)

    def observe(self, value: float) -> None:
        self._require("observe", MetricKind.HISTOGRAM)

    def value(self) -> float:
        self._require("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return self._value

    def _require(self, method: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(
                f'the metric "{self._name}" is a {self._kind.name}, which has no {method}'
            )


class MetricFamily:
    """The metrics of one name, by their labels. The model owns it."""

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: int) -> None:
        self._name = name
        self._kind = MetricKind(kind)
        self._metrics: dict[frozenset[tuple[str, str]], _Metric] = {}

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> _Metric:
        return self._metrics.setdefault(frozenset((labels or {}).items()), _Metric(self._name, self._kind))
