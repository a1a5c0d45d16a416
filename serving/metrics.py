"""Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from functools import cached_property

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from serving import views
from serving.states import State

_LABELS = ("backend", "model", "version")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self, backends: Callable[[], list[views.Backend]]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(_Gauges(backends))
        prometheus.ProcessCollector(namespace="modelbay", registry=registry)

        def counter(name: str, meaning: str, *more: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, (*_LABELS, *more), "modelbay", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> prometheus.Histogram:
            return prometheus.Histogram(
                name, meaning, _LABELS, "modelbay", registry=registry, buckets=buckets
            )

        self.requests = counter("requests_total", "Predict requests, by error code or ok.", "code")
        self.restarts = counter("worker_restarts_total", "Workers that died or hung, and were replaced.")
        self.duration = histogram("request_duration_seconds", "Time to answer a request.", _SECONDS)
        self.queued = histogram("queue_duration_seconds", "Time that a request waited.", _SECONDS)
        self.inference = histogram("inference_duration_seconds", "Time in the model, per request.", _SECONDS)
        self.batch_size = histogram("batch_size", "Items that a worker took at once.", _SIZES)

    def meter(self, backend: str, ref: str) -> "Meter":
        model, _, version = ref.partition(":")
        return Meter(self, (backend, model, version))

    def drop(self, **labels: str) -> None:
        """Forget the series of a stopped backend or a deleted version."""
        for metric in (
            self.requests,
            self.restarts,
            self.duration,
            self.queued,
            self.inference,
            self.batch_size,
        ):
            metric.remove_by_labels(labels)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class Meter:
    """The series of one version under one backend. Each appears when it is first used."""

    def __init__(self, metrics: Metrics, labels: tuple[str, str, str]) -> None:
        self._metrics, self._labels = metrics, labels

    @cached_property
    def batch_size(self) -> prometheus.Histogram:
        return self._metrics.batch_size.labels(*self._labels)

    @cached_property
    def restarts(self) -> prometheus.Counter:
        return self._metrics.restarts.labels(*self._labels)

    @cached_property
    def _timers(self) -> list[prometheus.Histogram]:
        metrics = self._metrics
        return [each.labels(*self._labels) for each in (metrics.duration, metrics.queued, metrics.inference)]

    def count(self, code: str) -> None:
        self._metrics.requests.labels(*self._labels, code).inc()

    def time(self, total: float, queued: float, inference: float) -> None:
        for timer, seconds in zip(self._timers, (total, queued, inference), strict=True):
            timer.observe(seconds)


class _Gauges(Collector):
    def __init__(self, backends: Callable[[], list[views.Backend]]) -> None:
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
            for (ref, phase), count in Tally((each.model, each.state) for each in backend.workers).items():
                workers.add_metric([backend.id, *ref.split(":"), phase], count)
        yield from (ready, states, queue, workers)
