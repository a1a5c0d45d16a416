"""The metrics about memory."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serving.lifecycle.backend import Backend
from serving.lifecycle.memory.budget import MemoryBudget


class MemorySeries(Collector):
    """Reads the service's backends and its budget at each scrape, on the event loop."""

    def __init__(self, backends: Mapping[str, Backend], budget: MemoryBudget | None) -> None:
        self._backends = backends
        self._budget = budget

    def collect(self) -> Iterator[Metric]:
        workers = GaugeMetricFamily(
            "modelbay_worker_memory_bytes",
            "A worker's resident memory.",
            labels=("backend", "model", "version", "worker"),
        )
        for id, backend in self._backends.items():
            # Not by pid, which would make new series at every wake.
            for number, worker in enumerate(backend.workers()):
                if worker.memory is not None:
                    workers.add_metric([id, *worker.model.split(":"), str(number)], worker.memory)
        yield workers
        if not self._budget:
            return

        yield GaugeMetricFamily("modelbay_memory_budget_bytes", "The memory_budget.", self._budget.limit)
        yield GaugeMetricFamily(
            "modelbay_memory_used_bytes", "What workers have or have reserved of it.", self._budget.used()
        )
        evictions = CounterMetricFamily(
            "modelbay_evictions", "Times that a backend was put to sleep for its memory.", labels=("backend",)
        )
        for id, backend in self._backends.items():
            evictions.add_metric([id], backend.evictions)
        yield evictions
