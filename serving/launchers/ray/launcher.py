"""The launcher that asks Ray for a place for each worker."""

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
from serving.launchers.ray.remote import Remote, brief, listed
from settings.backend import BackendSettings

_BETWEEN_TRIES = 8.0
_RAYS_OWN = ("CPU", "GPU", "memory", "object_store_memory")


class RayLauncher:
    is_local = False

    def __init__(self, address: str, environments: Mapping[str, Path]) -> None:
        if not all(map(importlib.util.find_spec, ("ray", "grpc"))):
            raise ModelbayError("invalid_input", "a cluster needs Ray: pip install 'modelbay[ray]'")
        # Without the first, a call after a lost connection would start a new cluster on this machine.
        os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
        self._ray = importlib.import_module("ray")
        logging.captureWarnings(True)  # Ray's complaints belong in the server's log, in its format.
        its_log = logging.getLogger("ray")
        its_log.handlers, its_log.propagate = [], True
        its_log.setLevel(logging.WARNING)
        self._address, self._environments = address, environments
        self._lock = threading.Lock()
        self._failure, self._next_try = "", 0.0
        self._connect()

    def check(self, settings: BackendSettings, *, sealed: bool) -> None:
        if sealed:
            message = "a sealed bundle does not run on a cluster, as its plaintext would reach the nodes"
            raise ModelbayError("load_failed", message)
        interpreter_of(settings.environment, self._environments)
        needs = needs_of(settings)
        _briefly(lambda: self._check_nodes(needs))  # A launch asks again, and can be called off.

    def launch(self, spec: WorkerSpec, output: Output) -> Process:
        needs = needs_of(spec.settings)

        def place() -> Any:
            self._check_nodes(needs)
            return self._hosts.options(
                num_cpus=needs.get("CPU", 0),
                num_gpus=needs.get("GPU", 0),
                resources={name: amount for name, amount in needs.items() if name not in _RAYS_OWN},
                scheduling_strategy="SPREAD",
            ).remote()

        python = interpreter_of(spec.settings.environment, self._environments)
        return Remote(place, self._ray.kill, spec, needs, python, output)

    def close(self) -> None:
        self._failure, self._next_try = "the server is shutting down", math.inf
        with suppress(Exception):
            _briefly(self._ray.shutdown)

    def _check_nodes(self, needs: Mapping[str, float]) -> None:
        nodes = [node["Resources"] for node in self._nodes() if node["Alive"]]
        if not any(all(has.get(name, 0) >= amount for name, amount in needs.items()) for has in nodes):
            most = {name: max((has.get(name, 0) for has in nodes), default=0) for name in needs}
            raise ModelbayError(
                "load_failed",
                f"no node can give a worker {listed(needs)}; the most that any has is {listed(most)}. "
                "Lower cpus, gpus or resources, or add a node",
            )

    def _nodes(self) -> Any:
        """Ray's client has tried again already where it raises, so its connection is lost for good."""
        with self._lock:
            try:
                return self._ray.nodes()
            except Exception:
                return self._connect()

    def _connect(self, tries: int = 3) -> Any:
        """Gives the nodes."""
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
            self._failure = f"cannot use the cluster at {self._address}: {brief(error)}"
            self._next_try = time.monotonic() + _BETWEEN_TRIES
            raise ModelbayError("load_failed", self._failure) from None
        # A poll is always open. Writing and ending must not wait for it, or for each other.
        self._hosts = self._ray.remote(max_concurrency=4)(Host)
        return nodes


def _briefly(work: Callable[[], object]) -> None:
    """Ray's calls have no timeout. One to a silent head is left to end by itself."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    with suppress(TimeoutError):
        outcome.result(timeout=3)


def needs_of(settings: BackendSettings) -> dict[str, float]:
    """One worker's, under Ray's names."""
    for name in settings.resources.keys() & _RAYS_OWN:
        message = f'"{name}" is no custom resource; only cpus and gpus can be reserved beside those'
        raise ModelbayError("invalid_input", message, "resources")
    on_gpu = settings.device.partition(":")[0] in ("cuda", "rocm")
    needs = {
        "CPU": (settings.threads or 1) if settings.cpus is None else settings.cpus,
        "GPU": int(on_gpu) if settings.gpus is None else settings.gpus,
        **settings.resources,
    }
    return {name: amount for name, amount in needs.items() if amount}
