"""Prometheus metrics.

A counter is shown at 0 before it first counts, as `increase()` cannot see a series' first value.
"""

import typing
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import Literal

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from serving import schemas
from serving.access.callers import Caller
from serving.concurrency import compute
from serving.schemas import State

RolloutOutcome = Literal["succeeded", "refused", "failed", "rolled_back"]

_LABELS = ("backend", "model", "version")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, inf)
_HISTOGRAMS = {
    "request_duration_seconds": ("Time to answer a request.", _SECONDS),
    "queue_duration_seconds": ("Time that a request waited.", _SECONDS),
    "inference_duration_seconds": ("Time in the model, per request.", _SECONDS),
    "batch_size": ("Items that a worker took at once.", (1, 2, 4, 8, 16, 32, 64, 128, 256, inf)),
    "time_to_first_token_seconds": ("Time until a generation's first output, streamed or not.", _SECONDS),
}
_USUAL_CODES = (
    *("ok", "cancelled", "invalid_input", "too_large", "queue_full"),
    *("model_error", "worker_crashed", "not_ready", "out_of_memory", "deadline_exceeded"),
)
_TOKEN_KINDS = {"prompt": "input_tokens", "completion": "output_tokens", "cached": "cached_tokens"}
"""Each label's key in an outcome's `usage`."""
_DENIALS_WITHOUT_A_KEY = (("anonymous", "unauthorized"), ("anonymous", "forbidden"), ("predict", "forbidden"))
_MAX_PENDING = 256
_BYTES_PER_SAMPLE = 100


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
        self.codes = Counter(dict.fromkeys(_USUAL_CODES, 0))
        self.fallbacks: Counter[str] = Counter()
        self.tokens = dict.fromkeys(_TOKEN_KINDS, 0)
        self.restarts = 0
        self.histograms = [_Histogram(bounds) for _, bounds in _HISTOGRAMS.values()]
        self._answers: list[tuple[float, float, float]] = []
        self._batches: list[int] = []
        self._first_tokens: list[float] = []

    def answered(self, total: float, queued: float, inference: float) -> None:
        self._answers.append((total, queued, inference))
        if len(self._answers) > _MAX_PENDING:
            self.flush()

    def batch(self, size: int) -> None:
        self._batches.append(size)
        if len(self._batches) > _MAX_PENDING:
            self.flush()

    def first_token(self, seconds: float) -> None:
        self._first_tokens.append(seconds)
        if len(self._first_tokens) > _MAX_PENDING:
            self.flush()

    def used(self, usage: Mapping[str, int]) -> None:
        for kind, key in _TOKEN_KINDS.items():
            count = usage.get(key, 0)
            if count > 0:  # A handler may give any number, and a counter must not fall.
                self.tokens[kind] += count

    def failed(self, code: str) -> None:
        self.codes[code] += 1

    def fell_back(self, code: str) -> None:
        self.fallbacks[code] += 1

    def restarted(self) -> None:
        self.restarts += 1

    def flush(self) -> None:
        """Bring `codes` and `histograms` up to date."""
        *durations, batch_sizes, first_tokens = self.histograms
        if self._answers:
            self.codes["ok"] += len(self._answers)
            for histogram, times in zip(durations, zip(*self._answers, strict=True), strict=True):
                histogram.add(times)
        batch_sizes.add(self._batches)
        first_tokens.add(self._first_tokens)
        self._answers.clear()
        self._batches.clear()
        self._first_tokens.clear()


class Metrics(Collector):
    """All of a server's series. Owned by the service, on the event loop."""

    def __init__(
        self, backends: Callable[[], list[schemas.Backend]], keys: Callable[[], list[schemas.Key]]
    ) -> None:
        self._backends = backends
        self._keys = keys
        self._meters: dict[tuple[str, str, str], Meter] = {}
        self._rollouts: dict[str, Counter[RolloutOutcome]] = {}
        """By the backend's id."""
        self._denials: Counter[tuple[str, str]] = Counter()
        """By the key's name and the error's code."""
        self._shed_requests = 0
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(namespace="modelbay", registry=registry)

    def register(self, collector: Collector) -> None:
        """Add series that their owner reads at each scrape, on the event loop."""
        self._registry.register(collector)

    def meter(self, backend: str, ref: str) -> Meter:
        model, _, version = ref.partition(":")
        return self._meters.setdefault((backend, model, version), Meter())

    def rollout_ended(self, backend: str, outcome: RolloutOutcome) -> None:
        self._rollouts.setdefault(backend, Counter())[outcome] += 1

    def denied(self, key: str, code: str) -> None:
        self._denials[key, code] += 1

    def shed(self) -> None:
        """A request got `queue_full` from a limit of the whole server."""
        self._shed_requests += 1

    def drop(self, **labels: str) -> None:
        """Forget the series of a stopped backend or a deleted version."""
        for key in [*self._meters]:
            if labels.items() <= dict(zip(_LABELS, key, strict=True)).items():
                self._meters.pop(key, None)
        if "backend" in labels:
            self._rollouts.pop(labels["backend"], None)

    async def render(self, caller: Caller) -> bytes:
        """Prometheus' text. It takes longer than reading the values, so a long one is made in a thread."""
        families = list(self._registry.collect())
        size = _BYTES_PER_SAMPLE * sum(len(family.samples) for family in families)
        return await compute(size, prometheus.generate_latest, _Scrape(families, caller))

    def collect(self) -> Iterator[Metric]:
        backends = self._backends()
        yield from _state_series(backends)
        yield from _meter_series(self._meters, backends)
        yield from _trial_series(backends)
        yield self._rollout_series(backends)
        yield self._denial_series()
        meaning = "Requests that got queue_full from a limit of the whole server, such as max_requests."
        yield CounterMetricFamily("modelbay_shed_requests", meaning, self._shed_requests)

    def _rollout_series(self, backends: list[schemas.Backend]) -> Metric:
        family = CounterMetricFamily(
            "modelbay_rollouts", "Rollouts that have ended, by outcome.", labels=("backend", "outcome")
        )
        for backend in backends:
            counts = self._rollouts.get(backend.id, Counter())
            for outcome in typing.get_args(RolloutOutcome):
                family.add_metric((backend.id, outcome), counts[outcome])
        return family

    def _denial_series(self) -> Metric:
        """It also forgets the keys that have been revoked."""
        keys = self._keys()
        names = {"anonymous", "predict", "admin", *(key.name for key in keys)}
        counts = dict.fromkeys(_DENIALS_WITHOUT_A_KEY, 0)
        for key in keys:
            counts[key.name, "forbidden"] = 0
            if key.rate:
                counts[key.name, "rate_limited"] = 0
        counts |= {(name, code): count for (name, code), count in self._denials.items() if name in names}
        self._denials = +Counter(counts)

        family = CounterMetricFamily(
            "modelbay_denied_requests", "Requests that were denied or rate-limited.", labels=("key", "code")
        )
        for labels, count in counts.items():
            family.add_metric(labels, count)
        return family


class _Scrape(Collector):
    """The values of one moment, for one caller. Nothing else refers to them, so any thread may take it."""

    def __init__(self, families: list[Metric], caller: Caller) -> None:
        self._families = families
        self._caller = caller

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            family.samples = [sample for sample in family.samples if self._may_see(sample.labels)]
            yield family

    def _may_see(self, labels: Mapping[str, str]) -> bool:
        if "key" in labels:
            return self._caller.patterns is None
        return "backend" not in labels or self._caller.sees(labels["backend"])


def _counter(name: str, meaning: str, *more_labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"modelbay_{name}", meaning, labels=(*_LABELS, *more_labels))


def _gauge(name: str, meaning: str, *more_labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"modelbay_{name}", meaning, labels=(*_LABELS, *more_labels))


def _meter_series(
    meters: Mapping[tuple[str, str, str], Meter], backends: list[schemas.Backend]
) -> list[Metric]:
    """Only a version with workers shows its empty histograms. Those of sleepers would be most of a scrape."""
    loaded = {(backend.id, *worker.model.split(":")) for backend in backends for worker in backend.workers}
    requests = _counter("requests", "Predict requests, by error code or ok.", "code")
    fallbacks = _counter("fallbacks", "Requests retried on a trial's old version, by code.", "code")
    restarts = _counter("worker_restarts", "Workers that died or hung, and were replaced.")
    tokens = _counter("tokens", "Tokens of answered requests and jobs, by kind.", "kind")
    families = [
        HistogramMetricFamily(f"modelbay_{name}", meaning, labels=_LABELS)
        for name, (meaning, _) in _HISTOGRAMS.items()
    ]
    for labels, meter in meters.items():
        meter.flush()
        for code, count in meter.codes.items():
            requests.add_metric((*labels, code), count)
        for code, count in meter.fallbacks.items():
            fallbacks.add_metric((*labels, code), count)
        restarts.add_metric(labels, meter.restarts)
        for kind, count in meter.tokens.items():
            tokens.add_metric((*labels, kind), count)
        for family, histogram in zip(families, meter.histograms, strict=True):
            if not histogram.counts[inf] and labels not in loaded:
                continue
            buckets = [(floatToGoString(bound), count) for bound, count in histogram.counts.items()]  # type: ignore[no-untyped-call]
            family.add_metric(labels, buckets, histogram.total)
    return [requests, fallbacks, restarts, tokens, *families]


def _state_series(backends: list[schemas.Backend]) -> list[Metric]:
    ready = _gauge("backend_ready", "1 if the backend can answer.")
    states = _gauge("backend_state", "1 for the backend's state, 0 for the others.", "state")
    queue = _gauge("queue_items", "Items that wait for a worker.")
    workers = _gauge("workers", "Worker processes, by state.", "state")
    for backend in backends:
        model = backend.model
        labels = [backend.id, model.name if model else "", model.version if model else ""]
        ready.add_metric(labels, backend.ready)
        queue.add_metric(labels, backend.queue)
        for state in State:
            states.add_metric([*labels, state.value], state == backend.state)
        counts = Counter((worker.model, worker.state) for worker in backend.workers)
        for (ref, phase), count in counts.items():
            workers.add_metric([backend.id, *ref.split(":"), phase], count)
    return [ready, states, queue, workers]


def _trial_series(backends: list[schemas.Backend]) -> list[Metric]:
    """They last as long as their trial. Those without a `side` have the new version's labels."""
    share = _gauge("trial_share", "The share of requests that the new version answers.", "mode")
    requests = _counter("trial_requests", "Requests that each side has had in the trial.", "side")
    errors = _counter("trial_errors", "Requests that each side has failed in the trial.", "side")
    failures = _counter("trial_failures", "The new version's failures where the old one did better.")
    compared = _counter("trial_compared", "Outputs of the two versions that were compared.")
    agreement = _gauge("trial_agreement", "The share of the compared outputs that agree.")
    for backend in backends:
        trial = backend.rollout.trial
        if not trial:
            continue
        for side, tally in (("old", trial.old), ("new", trial.new)):
            labels = [backend.id, *tally.model.split(":"), side]
            requests.add_metric(labels, tally.requests)
            errors.add_metric(labels, tally.errors)
        labels = [backend.id, *trial.new.model.split(":")]
        percent = 100 if trial.mode == "probation" else trial.percent or 0
        share.add_metric([*labels, trial.mode], percent / 100)
        failures.add_metric(labels, trial.failures)
        compared.add_metric(labels, trial.compared)
        if trial.agreement is not None:
            agreement.add_metric(labels, trial.agreement)
    return [share, requests, errors, failures, compared, agreement]
