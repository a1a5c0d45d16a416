"""The launcher that starts each worker in a Ray actor."""

import importlib.util
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from serving.errors import ModelbayError
from serving.launchers.base import Output, Process, WorkerSpec, interpreter_of
from serving.launchers.ray.host import Host
from serving.launchers.ray.remote import RemoteProcess, format_resources, summarize_error
from settings.backend import BackendSettings

_RECONNECT_INTERVAL_SECONDS = 8.0
_BUILTIN_RESOURCES = ("CPU", "GPU", "memory", "object_store_memory")


class RayLauncher:
    """Holds the server's connection to a Ray cluster. Any thread may use it; a lock guards reconnecting."""

    is_local = False

    def __init__(self, address: str, environments: Mapping[str, Path]) -> None:
        if not all(map(importlib.util.find_spec, ("ray", "grpc"))):
            raise ModelbayError("invalid_input", "a cluster needs Ray: pip install 'modelbay[ray]'")
        # Without the first, a call after a lost connection would start a new cluster on this machine.
        os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
        self._ray = importlib.import_module("ray")
        logging.captureWarnings(True)  # Ray's warnings belong in the server's log, in its format.
        ray_log = logging.getLogger("ray")
        ray_log.handlers = []
        ray_log.propagate = True
        ray_log.setLevel(logging.WARNING)
        self._address = address
        self._environments = environments
        self._lock = threading.Lock()
        self._failure = ""
        self._next_try = 0.0
        self._connect()

    def check(self, settings: BackendSettings, *, sealed: bool) -> None:
        if sealed:
            message = "a sealed bundle does not run on a cluster, as its plaintext would reach the nodes"
            raise ModelbayError("load_failed", message)
        interpreter_of(settings, self._environments)
        needs = resources_of(settings)
        _run_with_timeout(lambda: self._check_nodes(needs))  # If this times out, `launch` checks again.

    def launch(self, spec: WorkerSpec, output: Output) -> Process:
        needs = resources_of(spec.settings)

        def place() -> Any:
            self._check_nodes(needs)
            return self._actor_class.options(
                num_cpus=needs.get("CPU", 0),
                num_gpus=needs.get("GPU", 0),
                resources={name: amount for name, amount in needs.items() if name not in _BUILTIN_RESOURCES},
                scheduling_strategy="SPREAD",
            ).remote()

        python = interpreter_of(spec.settings, self._environments)
        return RemoteProcess(place, self._ray.kill, spec, needs, python, output)

    def close(self) -> None:
        self._failure = "the server is shutting down"
        self._next_try = math.inf
        with suppress(Exception):
            _run_with_timeout(self._ray.shutdown)

    def _check_nodes(self, needs: Mapping[str, float]) -> None:
        nodes = [node["Resources"] for node in self._nodes() if node["Alive"]]
        if not any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
            largest = {name: max((node.get(name, 0) for node in nodes), default=0) for name in needs}
            raise ModelbayError(
                "load_failed",
                f"no node can give a worker {format_resources(needs)}; "
                f"the most that any has is {format_resources(largest)}. "
                "Lower cpus, gpus or resources, or add a node",
            )

    def _nodes(self) -> Any:
        """List the nodes, reconnecting on an error: Ray's client raises only after its own retries fail."""
        with self._lock:
            try:
                return self._ray.nodes()
            except Exception:
                return self._connect()

    def _connect(self, tries: int = 3) -> Any:
        """Connect to the cluster, and return its nodes."""
        if time.monotonic() < self._next_try:  # A try takes half a minute, so its callers share the result.
            raise ModelbayError("load_failed", self._failure)
        with suppress(Exception):
            self._ray.shutdown()
        try:
            self._ray.init(self._address, log_to_driver=False, configure_logging=False)
            nodes = self._ray.nodes()
        except Exception as error:
            # The head answered, but could not start its process for this client. That happens now and then.
            if tries > 1 and isinstance(error, ConnectionAbortedError):
                return self._connect(tries - 1)
            self._failure = f"cannot use the cluster at {self._address}: {summarize_error(error)}"
            self._next_try = time.monotonic() + _RECONNECT_INTERVAL_SECONDS
            raise ModelbayError("load_failed", self._failure) from None
        # A poll is always open. Writing and ending must not wait for it, or for each other.
        self._actor_class = self._ray.remote(max_concurrency=4)(Host)
        return nodes


def _run_with_timeout(work: Callable[[], object]) -> None:
    """Run `work` on a thread, and wait up to 3 s. A timeout is not an error.

    Ray's calls have no timeout of their own, so one to an unresponsive head node is left running.
    """
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    with suppress(TimeoutError):
        outcome.result(timeout=3)


def resources_of(settings: BackendSettings) -> dict[str, float]:
    """Return the resources that one worker reserves, under Ray's names."""
    if builtin := settings.resources.keys() & _BUILTIN_RESOURCES:
        message = f'"{builtin.pop()}" is not a custom resource; of the built-in ones, set only cpus and gpus'
        raise ModelbayError("invalid_input", message, "resources")
    on_gpu = settings.device.partition(":")[0] in ("cuda", "rocm")
    needs = {
        "CPU": (settings.threads or 1) if settings.cpus is None else settings.cpus,
        "GPU": int(on_gpu) if settings.gpus is None else settings.gpus,
        **settings.resources,
    }
    return {name: amount for name, amount in needs.items() if amount}
