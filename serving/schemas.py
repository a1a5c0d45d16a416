"""What the API shows. These shapes are public: add fields, but rename or drop none."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Self

from msgspec import Struct

from backends.huggingface import trainer
from serving import misnamed
from settings.keys import Role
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
    """About files that seem meant as model.yaml or handler.py but are not read, or only training needs."""
    metadata: dict[str, Any]
    """Its owner's notes, such as the run, the commit and scores. No hash covers them."""

    @classmethod
    def of(cls, version: records.Version) -> Self:
        manifest = version.manifest
        sizes = {file.path: file.size for file in manifest.files}
        return cls(
            name=manifest.name,
            version=manifest.version,
            implhash=manifest.implhash,
            legacy_implhash=manifest.declared.legacy_implhash,
            digest=manifest.digest,
            disthash=version.disthash,
            impl=manifest.declared.impl,
            size=sum(sizes.values()),
            created=manifest.created,
            labels=manifest.declared.labels,
            threshold=version.distro.threshold,
            mapping=version.distro.mapping,
            sealed=manifest.sealed,
            warnings=misnamed.warnings_about(sizes, manifest.declared) + trainer.warnings_about(sizes),
            metadata=version.metadata,
        )


class Worker(Struct):
    pid: int
    state: str
    model: str
    device: str | None
    node: str | None
    """Its address in the cluster, if the server has one."""
    memory: int | None = None
    """The bytes that it has in memory, if that is known."""


class Difference(Struct, frozen=True):
    """A replayed request that two versions answer differently. Each text is cut to 200 characters."""

    request: str
    input: str
    active: str
    candidate: str


class PairedTiming(Struct, frozen=True):
    """The workers' median time for a request, over the `requests` that each version ran alone, in turn."""

    requests: int
    active_ms: float
    candidate_ms: float
    ratio: float


class Replay(Struct, frozen=True):
    """`status` is passed, refused or skipped. `latency_ratio` is the new time over the old: that of `timing`
    if there is one, or else a rough one. Only the answer to a dry run has `differences`.
    """

    status: str
    reason: str | None
    requests: int = 0
    agreement: float | None = None
    latency_ratio: float | None = None
    warnings: list[str] = []
    timing: PairedTiming | None = None
    differences: list[Difference] = []


class ChangedRow(Struct, frozen=True):
    """A row of an evaluation set, and what each version made of it. Each text is cut to 200 characters."""

    row: str
    input: str
    expected: str
    active: str | None
    candidate: str


class LabelScore(Struct, frozen=True):
    """Each version's score on the rows that expect one label. For f1 too, it is the share that are right."""

    label: str
    rows: int
    active: float | None
    candidate: float


class Evaluation(Struct, frozen=True):
    """Two versions' scores on a backend's set. `status` is passed, refused or skipped.

    `difference` is the candidate's score less the active version's, and `interval` holds it with 95%
    confidence. The set is too small to be `conclusive` if the policy's limit lies within that. Of the rows
    that `regressed`, `regressions` has the 50 worst; `improvements` has 10. `labels` has the 100 worst.
    """

    status: str
    metric: str
    rows: int
    active: float | None = None
    candidate: float | None = None
    regressions: list[ChangedRow] = []
    reason: str | None = None
    higher_is_better: bool = True
    difference: float | None = None
    interval: tuple[float, float] | None = None
    conclusive: bool | None = None
    failed: int = 0
    regressed: int = 0
    improved: int = 0
    improvements: list[ChangedRow] = []
    labels: list[LabelScore] = []
    warnings: list[str] = []


class EvaluationSet(Struct, frozen=True):
    """A backend's labelled set. `labels` counts those that it expects, if it is a classifier's."""

    metric: str
    higher_is_better: bool
    rows: int
    labels: int | None
    size: int
    digest: str
    created: str


class Policy(Struct, frozen=True):
    """The rules for every switch of a backend. Null means no limit."""

    min_agreement: float | None
    max_latency_ratio: float | None
    min_score: float | None
    max_score_drop: float
    probation: float
    max_failures: int
    require_evidence: bool
    keep_sample: bool


class Progress(Struct, frozen=True):
    """How far a version is through the rows of an evaluation set."""

    model: str
    done: int
    total: int


class Tally(Struct, frozen=True):
    model: str
    requests: int
    errors: int
    median_ms: float | None
    p95_ms: float | None


class Trial(Struct, frozen=True):
    """`failures` counts the new version's errors on requests that the old one answered. `agreement` is over
    the `compared` outputs, and `dropped` counts the copies that were not sent. `deaths` counts how often its
    workers died where the old version's did not: failures too. `overloaded` counts the requests that it had
    no time for, where the old version would have had none either, which are not.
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
    deaths: int = 0
    overloaded: int = 0
    timing: PairedTiming | None = None
    warnings: list[str] = []


class Report(Struct, frozen=True):
    """All that a change was judged by."""

    replay: Replay | None = None
    evaluation: Evaluation | None = None
    trial: Trial | None = None


class Rollout(Struct, frozen=True):
    """How the last change of revision went: none, in_progress, canary, shadow, probation, succeeded, failed
    or rolled_back. `kind` says what it was: a switch, promote, rollback or change. In the answer to a dry
    run, `kind` is compare, and `status` is passed or refused.
    """

    status: str = "none"
    reason: str | None = None
    replay: Replay | None = None
    trial: Trial | None = None
    kind: str | None = None
    evaluation: Evaluation | None = None
    started: str | None = None
    """When it was asked for. Its events are those from then on."""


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
    policy: Policy
    evaluation: EvaluationSet | None
    sample: int
    """How many recent requests a switch would replay."""
    progress: Progress | None
    given_settings: dict[str, Any] = {}
    """Those of `settings` that were spelt out. The others are defaults, the server's or the version's own."""
    applies_distro: bool | None = None
    """Whether its runtime applies the threshold and the mapping. If not, only the bundle's own code can.
    Null until it has loaded."""
    last_restart: Rollout | None = None
    """How the last restart of its workers went, if there was one."""


class Key(Struct):
    """`backends` has the ids and patterns that it is limited to, and `rate` its requests a second."""

    name: str
    role: Role
    backends: tuple[str, ...] | None
    rate: float | None
    created: str


class NewKey(Key):
    """The server keeps only a hash of `token`, so it cannot be shown again."""

    token: str


class LogLine(Struct):
    seq: int
    time: str
    pid: int
    text: str
