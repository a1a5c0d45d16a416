"""The interfaces through which a pool starts and controls its workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from typing import Any, Protocol

import msgspec

from backends import messages
from backends.messages import Assignment, BundleEnvironment, MediaLimits
from backends.plugins.options import unknown
from serving.errors import ModelbayError
from serving.launchers.memory import MemoryUse
from settings.backend import BackendSettings
from storage.bundle import StagedBundle
from storage.records import Distro

Output = Callable[[int, str], None]
"""Takes a worker's pid and one line that it wrote. It is called from the thread that reads them."""


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that is needed to start one worker."""

    name: str
    bundle: StagedBundle
    settings: BackendSettings
    threads: int
    media_limits: MediaLimits
    shared_descriptor: int | None
    """The file descriptor of the pool's shared buffer. Only a pool of local workers has one."""
    environment: BundleEnvironment | None

    def assignment(
        self, worker: int, distro: Distro, runtime_settings: Mapping[str, Mapping[str, Any]]
    ) -> Assignment:
        """Build the message that tells a new worker what to load."""
        bundle, declared = self.bundle, self.bundle.declared
        return Assignment(
            path=str(bundle.tree),
            files=tuple(file.path for file in bundle.files),
            impl=declared.impl,
            task=declared.task,
            labels=declared.labels,
            requires=declared.requires,
            options=msgspec.json.encode(declared.options | self.settings.options),
            examples=msgspec.json.encode(declared.examples),
            tolerance=declared.tolerance,
            examples_distro=messages.Distro(bundle.examples_distro.threshold, bundle.examples_distro.mapping),
            distro=messages.Distro(distro.threshold, distro.mapping),
            device=self.settings.device,
            threads=self.threads,
            worker=worker,
            backend_options=msgspec.json.encode(self.settings.options),
            runtime_settings=msgspec.json.encode(runtime_settings.get(declared.impl.partition(".")[0], {})),
            memory_limit=self.settings.memory_limit and int(self.settings.memory_limit),
            strict_math=self.settings.strict_math,
            legacy=bool(declared.legacy_implhash),
            sealed=bundle.sealed,
            media_limits=self.media_limits,
            environment=self.environment,
            hub_access=self.settings.hub_access,
            name=self.name,
        )


class Process(Protocol):
    """One worker. Its own threads set the fields, which the event loop only reads. Most methods block."""

    pid: int
    """0 until it has been started."""
    node: str | None
    folder: str
    """The bundle's folder on its machine. Like `pid` and `node`, this is known once it has said hello."""
    socket: socket
    """The server's end of the channel. `end` closes it."""
    alive: bool
    over_limit: bool
    """Whether `limit_memory` has killed it."""
    stranded: bool
    """Whether it was lost because its node failed, so that the requests it held are not to blame."""

    def memory(self) -> MemoryUse | None:
        """What it has in memory now, if that is known. This does not block."""

    def limit_memory(self, limit: int) -> None:
        """Kill the worker if it has more bytes resident than this, now or later."""

    def log_stack(self) -> None:
        """Have the worker write what it is doing to its output."""

    def end(self, grace: float) -> str:
        """Kill the worker unless it exits within `grace` seconds. Wait, and return how it ended."""


class Launcher(Protocol):
    """Starts workers. Its methods block, and may be called from any thread."""

    is_local: bool
    """Whether workers have this machine's cores, devices and packages."""

    def check(self, settings: BackendSettings, *, sealed: bool) -> None:
        """Raise if a worker with these settings could never be started."""

    def launch(self, spec: WorkerSpec, output: Output) -> Process:
        """Start a worker, without waiting for it. If it cannot start, it ends, and `end` says why."""

    def close(self) -> None: ...


def interpreter_of(settings: BackendSettings, environments: Mapping[str, Path]) -> Path | None:
    """Look up the path of a named environment. None means the Python that runs modelbay on that machine.

    A worker begins in that one also when it is to build its bundle's environment.
    """
    name = settings.environment
    if name is None or settings.builds_environment(environments):
        return None
    if name not in environments:
        problem = unknown("environment", name, {*environments, "bundle"})
        raise ModelbayError(
            "invalid_input", f"{problem} (the server's `environments` names them)", "environment"
        )
    return environments[name]
