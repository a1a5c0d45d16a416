"""What the API shows. These shapes are public: add fields, but rename or drop none."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self

from msgspec import Struct

from serving import misnamed
from storage import records


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class State(StrEnum):
    INITIALIZED = "Initialized"
    CLEANING = "Cleaning"
    CLEANED = "Cleaned"
    LOADING = "Loading"
    LOADED = "Loaded"
    RUNNING = "Running"
    EXITING = "Exiting"
    EXITED = "Exited"
    ERROR = "Error"


class Identity(Struct):
    """Names the exact content and tuning of a version."""

    name: str
    version: str
    implhash: str
    digest: str
    disthash: str

    @classmethod
    def of(cls, version: records.Version) -> Self:
        manifest = version.manifest
        return cls(manifest.name, manifest.version, manifest.implhash, manifest.digest, version.disthash)


class Version(Struct):
    name: str
    version: str
    implhash: str
    legacy_implhash: str | None
    digest: str
    disthash: str
    impl: str
    size: int
    created: str
    labels: tuple[str, ...]
    threshold: tuple[float, ...] | float | None
    mapping: tuple[str, ...] | None
    sealed: bool
    warnings: list[str]
    """About files that seem meant as model.yaml or handler.py, but are not read."""

    @classmethod
    def of(cls, version: records.Version) -> Self:
        manifest = version.manifest
        return cls(
            name=manifest.name,
            version=manifest.version,
            implhash=manifest.implhash,
            legacy_implhash=manifest.declared.legacy_implhash,
            digest=manifest.digest,
            disthash=version.disthash,
            impl=manifest.declared.impl,
            size=sum(file.size for file in manifest.files),
            created=manifest.created,
            labels=manifest.declared.labels,
            threshold=version.distro.threshold,
            mapping=version.distro.mapping,
            sealed=manifest.sealed,
            warnings=misnamed.warnings_about([file.path for file in manifest.files], manifest.declared),
        )


class Worker(Struct):
    pid: int
    state: str
    model: str
    device: str | None
    node: str | None
    """Its address in the cluster, if the server has one."""


class Replay(Struct, frozen=True):
    """`status` is passed, refused or skipped. `latency_ratio` is the new time over the old."""

    status: str
    reason: str | None
    requests: int = 0
    agreement: float | None = None
    latency_ratio: float | None = None
    warnings: list[str] = []


class Tally(Struct, frozen=True):
    model: str
    requests: int
    errors: int
    median_ms: float | None
    p95_ms: float | None


class Trial(Struct, frozen=True):
    """`failures` counts the new version's errors on requests that the old one answered. `agreement` is over
    the `compared` outputs, and `dropped` counts the copies that were not sent.
    """

    mode: str
    percent: float | None
    seconds_left: float | None
    old: Tally
    new: Tally
    failures: int
    compared: int
    agreement: float | None
    dropped: int


class Rollout(Struct, frozen=True):
    """How the last change of revision went: none, in_progress, canary, shadow, probation, succeeded, failed
    or rolled_back. `kind` says what it was: a switch, promote, rollback or change.
    """

    status: str = "none"
    reason: str | None = None
    replay: Replay | None = None
    trial: Trial | None = None
    kind: str | None = None


class Startup(Struct):
    """Seconds that the slowest worker took to start and load, and to run the examples."""

    load_seconds: float
    examples_seconds: float


class Backend(Struct):
    id: str
    state: str
    ready: bool
    model: Version | None
    candidate: Version | None
    previous: Version | None
    rollout: Rollout
    device: str | None
    device_reason: str | None
    workers: list[Worker]
    last_error: str | None
    settings: dict[str, Any]
    task: str | None
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    queue: int
    facts: dict[str, Any]
    batch_sizes: dict[int, int]
    startup: Startup | None


class LogLine(Struct):
    seq: int
    time: str
    pid: int
    text: str
