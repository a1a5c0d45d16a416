"""The settings that one backend runs under."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from settings.checking import Record, SettingsError


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a valid value here")
    return value


BackendId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")]
Amount = Annotated[float, Field(ge=0, le=1e15), BeforeValidator(_no_switch)]

WORKER_KEYS = (
    *("workers", "min_workers", "max_workers", "threads", "device", "memory_limit", "strict_math"),
    *("environment", "options", "cpus", "gpus", "resources"),
)
"""The settings that a running worker cannot take up."""

_WEEK = 7 * 24 * 3600


class WorkerRange(NamedTuple):
    """How many workers a pool may have, with the defaults filled in."""

    minimum: int
    initial: int
    maximum: int


class BackendSettings(Record):
    workers: int = Field(default=1, ge=1, le=256)
    """Inference subprocesses, each with its own copy of the model."""
    min_workers: int | None = Field(default=None, ge=1, le=256)
    """The fewest to shrink to. Default: workers."""
    max_workers: int | None = Field(default=None, ge=1, le=256)
    """The most to grow to while requests wait. Default: no more than it starts with."""
    scale_up_wait: float = Field(default=0.1, gt=0, le=_WEEK)
    """Seconds that the next request in the queue may have waited, on average, before workers are added."""
    scale_down_after: float = Field(default=60, gt=0, le=3600)
    """Seconds for which fewer workers would have done, before one is ended."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads per worker. Default: usable cores / the most workers; on a cluster, cpus."""
    cpus: Amount | None = None
    """On a cluster: what each worker reserves. Default: threads, or 1."""
    gpus: Amount | None = None
    """On a cluster: what each worker reserves. Default: 1 if device is cuda or rocm, else 0."""
    resources: dict[Annotated[str, Field(pattern=r"^[!-~]{1,200}$")], Amount] = Field(default_factory=dict)
    """On a cluster: the custom resources that each worker reserves."""
    device: str = Field(default="auto", pattern=r"^[a-z][a-z0-9_-]*(:[0-9]{1,4})?$")
    """auto, cpu, cuda, rocm or another device plugin's name, with an optional :INDEX."""
    memory_limit: ByteSize | None = None
    """For each worker, in bytes or as 8GiB: of its GPU's memory, or on the CPU its resident memory."""
    strict_math: bool | None = None
    """On a GPU, do without TF32 and the attention fast path. Default: true on rocm."""
    environment: BackendId | None = None
    """Which of the server's `environments` the workers run in. Default: the server's own Python."""
    lazy: bool = False
    """Load on the first request."""
    idle_timeout: float | None = Field(default=None, gt=0, le=_WEEK)
    """Seconds without a request before the workers end. The next request brings them back."""
    max_batch_size: int = Field(default=32, ge=1, le=65_536)
    """Most items that a worker takes at once."""
    max_queue: int = Field(default=8192, ge=1, le=1_000_000)
    """Most items that may wait; beyond that, requests get 429."""
    timeout: float = Field(default=120, gt=0, le=_WEEK)
    """Seconds that a request may take, waiting included."""
    worker_timeout: float | None = Field(default=None, gt=0, le=_WEEK)
    """Seconds without progress before a worker is replaced. Default: 3/8 of timeout."""
    load_timeout: float = Field(default=600, gt=0, le=_WEEK)
    """Seconds that a worker may take to load and preheat."""
    drain_timeout: float = Field(default=30, ge=0, le=_WEEK)
    """Seconds that outgoing workers get to finish their requests."""
    sample_size: int = Field(default=32, ge=0, le=1024)
    """Recent requests kept in memory, to replay on a new version. 0 for private data or side effects."""
    aliases: list[Annotated[str, Field(pattern=r"^[!-~]{1,200}$")]] = Field(
        default_factory=list, max_length=100
    )
    """More names for the backend, as `model` on the /v1 routes."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Runtime options, laid over the bundle's."""

    _resets: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="wrap")
    @classmethod
    def _null_means_default(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, Mapping):
            return validate(given)
        resets = frozenset(key for key in BackendSettings.model_fields if given.get(key, ...) is None)
        settings = validate({key: value for key, value in given.items() if key not in resets})
        settings._resets = resets
        return settings

    @field_validator("*", mode="before")
    @classmethod
    def _no_switches(cls, value: Any, info: ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        return value if is_switch else _no_switch(value)

    @field_validator("memory_limit", mode="wrap")
    @classmethod
    def _plausible(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        with suppress(ValueError, OverflowError):
            if (limit := validate(given)) is None or 1 << 20 <= limit < 1 << 60:
                return limit
        raise ValueError("give a size from 1 MiB up, such as 8GiB")

    def given(self) -> dict[str, Any]:
        """The backend settings that were spelt out, without a subclass's own fields."""
        return self.model_dump(include=self.model_fields_set & BackendSettings.model_fields.keys())

    def changes(self) -> dict[str, Any]:
        """The same, with None for each that was reset to its default."""
        return self.given() | dict.fromkeys(self._resets)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """These settings with `changes` laid over them, checked as a whole."""
        merged = self.parse({**self.given(), **changes})
        if merged.stall_limit >= merged.timeout:
            raise SettingsError(
                f"worker_timeout ({merged.stall_limit:g} s) must be shorter than timeout "
                f"({merged.timeout:g} s), to leave time for running a request again",
                "worker_timeout",
            )
        for key in ("workers", "min_workers"):
            if merged.max_workers and (getattr(merged, key) or 0) > merged.max_workers:
                raise SettingsError(f"{key} is more than max_workers ({merged.max_workers})", key)
        return merged

    @property
    def worker_range(self) -> WorkerRange:
        initial = max(self.workers, self.min_workers or 1)
        return WorkerRange(self.min_workers or initial, initial, self.max_workers or initial)

    @property
    def stall_limit(self) -> float:
        """By default an item can hang twice, in a batch and alone, and its batch mates still have time."""
        return self.worker_timeout or 0.375 * self.timeout

    def same_workers(self, other: "BackendSettings") -> bool:
        """Whether workers started under these settings can carry on under the other."""
        return all(getattr(self, key) == getattr(other, key) for key in WORKER_KEYS)
