"""Prometheus metrics."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import inf

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from serving import schemas
from serving.schemas import State

_LABELS = ("backend", "model", "version")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, inf)
_HISTOGRAMS = {
    "request_duration_seconds": ("Time to answer a request.", _SECONDS),
    "queue_duration_seconds": ("Time that a request waited.", _SECONDS),
    "inference_duration_seconds": ("Time in the model, per request.", _SECONDS),
    "batch_size": ("Items that a worker took at once.", (1, 2, 4, 8, 16, 32, 64, 128, 256, inf)),
}
_MAX_PENDING = 256


class _Histogram:
    """Cumulative bucket counts. Owned by a meter."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.counts = dict.fromkeys(bounds, 0)
        self.total = 0.0

    def add(self, values: Iterable[float]) -> None:
        ordered = sorted(values)
        self.total += sum(ordered)
        for bound in self.counts:
            self.counts[bound] += bisect_right(ordered, bound)


class Meter:
    """The series of one version under one backend. Used on the event loop.

    Observations are collected in lists and added to the histograms many at a time, which is far cheaper.
    """

    def __init__(self) -> None:
        self.codes: Counter[str] = Counter()
        self.restarts = 0
        self.histograms = [_Histogram(bounds) for _, bounds in _HISTOGRAMS.values()]
        self._answers: list[tuple[float, float, float]] = []
        self._batches: list[int] = []

    def answered(self, total: float, queued: float, inference: float) -> None:
        self._answers.append((total, queued, inference))
        if len(self._answers) > _MAX_PENDING:
            self.flush()

    def batch(self, size: int) -> None:
        self._batches.append(size)
        if len(self._batches) > _MAX_PENDING:
            self.flush()

    def failed(self, code: str) -> None:
        self.codes[code] += 1

    def restarted(self) -> None:
        self.restarts += 1

    def flush(self) -> None:
        """Bring `codes` and `histograms` up to date."""
        *durations, batch_sizes = self.histograms
        if self._answers:
            self.codes["ok"] += len(self._answers)
            for histogram, times in zip(durations, zip(*self._answers, strict=True), strict=True):
                histogram.add(times)
        batch_sizes.add(self._batches)
        self._answers.clear()
        self._batches.clear()


class Metrics(Collector):
    """All of a server's series. Owned by the service, on the event loop."""

    def __init__(self, backends: Callable[[], list[schemas.Backend]]) -> None:
        self._meters: dict[tuple[str, str, str], Meter] = {}
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(_Gauges(backends))
        registry.register(self)
        prometheus.ProcessCollector(namespace="modelbay", registry=registry)

    def register(self, collector: Collector) -> None:
        """Add series that their owner reads at each scrape, on the event loop."""
        self._registry.register(collector)

    def meter(self, backend: str, ref: str) -> Meter:
        model, _, version = ref.partition(":")
        return self._meters.setdefault((backend, model, version), Meter())

    def drop(self, **labels: str) -> None:
        """Forget the series of a stopped backend or a deleted version."""
        for key in [*self._meters]:
            if labels.items() <= dict(zip(_LABELS, key, strict=True)).items():
                self._meters.pop(key, None)

    def render(self, is_visible: Callable[[str], bool]) -> bytes:
        """Prometheus' text, with the series of only those backends whose ids pass."""
        return prometheus.generate_latest(_Visible(self._registry, is_visible))

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "modelbay_requests", "Predict requests, by error code or ok.", labels=(*_LABELS, "code")
        )
        restarts = CounterMetricFamily(
            "modelbay_worker_restarts", "Workers that died or hung, and were replaced.", labels=_LABELS
        )
        families = [
            HistogramMetricFamily(f"modelbay_{name}", meaning, labels=_LABELS)
            for name, (meaning, _) in _HISTOGRAMS.items()
        ]
        for labels, meter in self._meters.items():
            meter.flush()
            for code, count in meter.codes.items():
                requests.add_metric((*labels, code), count)
            if meter.restarts:
                restarts.add_metric(labels, meter.restarts)
            for family, histogram in zip(families, meter.histograms, strict=True):
                if histogram.counts[inf]:
                    buckets = [(floatToGoString(bound), count) for bound, count in histogram.counts.items()]  # type: ignore[no-untyped-call]
                    family.add_metric(labels, buckets, histogram.total)
        yield from (requests, restarts, *families)


class _Visible(Collector):
    """The series that one caller may see."""

    def __init__(self, everything: Collector, is_visible: Callable[[str], bool]) -> None:
        self._everything = everything
        self._is_visible = is_visible

    def collect(self) -> Iterator[Metric]:
        for family in self._everything.collect():
            family.samples = [
                sample
                for sample in family.samples
                if "backend" not in sample.labels or self._is_visible(sample.labels["backend"])
            ]
            yield family


class _Gauges(Collector):
    """Series that are read from the backends at each scrape, on the event loop."""

    def __init__(self, backends: Callable[[], list[schemas.Backend]]) -> None:
        self._backends = backends

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, meaning: str, *more: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"modelbay_{name}", meaning, labels=(*_LABELS, *more))

        ready = gauge("backend_ready", "1 if the backend can answer.")
        states = gauge("backend_state", "1 for the backend's state, 0 for the others.", "state")
        queue = gauge("queue_items", "Items that wait for a worker.")
        workers = gauge("workers", "Worker processes, by state.", "state")
        for backend in self._backends():
            model = backend.model
            labels = [backend.id, model.name if model else "", model.version if model else ""]
            ready.add_metric(labels, backend.ready)
            queue.add_metric(labels, backend.queue)
            for state in State:
                states.add_metric([*labels, state.value], state == backend.state)
            counts = Counter((worker.model, worker.state) for worker in backend.workers)
            for (ref, phase), count in counts.items():
                workers.add_metric([backend.id, *ref.split(":"), phase], count)
        yield from (ready, states, queue, workers)
