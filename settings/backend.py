"""The settings that one backend runs under."""

from collections.abc import Collection, Mapping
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

from settings.checking import Record, SettingsError, in_words


def _refuse_boolean(value: Any) -> Any:
    """Refuse true and false, which pydantic would otherwise read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a valid value here")
    return value


BackendId = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"),
    in_words(
        "use up to 128 letters, digits, dots, dashes and underscores, starting with a letter or a digit"
    ),
]
_Name = Annotated[
    str, Field(pattern=r"^[!-~]{1,200}$"), in_words("use 1 to 200 ASCII characters, but no space")
]
_Device = Annotated[
    str,
    Field(pattern=r"^[a-z][a-z0-9_-]*(:[0-9]{1,4})?$"),
    in_words("give a device in lower case, such as auto, cpu or cuda:0"),
]
Amount = Annotated[float, Field(ge=0, le=1e15), BeforeValidator(_refuse_boolean)]

WORKER_KEYS = (
    *("workers", "min_workers", "max_workers", "threads", "device", "memory_limit", "strict_math"),
    *("environment", "hub_access", "options", "cpus", "gpus", "resources"),
)
"""The settings that need new workers to take effect."""

_RELATED_KEYS = (("workers", "min_workers", "max_workers"), ("timeout", "worker_timeout"))
"""Settings that are checked against each other."""

_WEEK = 7 * 24 * 3600


class WorkerRange(NamedTuple):
    """How many workers a pool may have, with the defaults filled in."""

    minimum: int
    initial: int
    maximum: int


class BackendSettings(Record):
    workers: int = Field(default=1, ge=1, le=256)
    """Number of worker processes, each with its own copy of the model."""
    min_workers: int | None = Field(default=None, ge=1, le=256)
    """Minimum number of workers when scaling down. Default: workers."""
    max_workers: int | None = Field(default=None, ge=1, le=256)
    """Maximum number of workers when scaling up under load. Default: the initial number."""
    scale_up_wait: float = Field(default=0.1, gt=0, le=_WEEK)
    """Add workers when the request at the head of the queue has waited this many seconds on average."""
    scale_down_after: float = Field(default=60, gt=0, le=3600)
    """Stop a worker once fewer workers would have been enough for this many seconds."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads per worker. Default: usable cores / the maximum number of workers; on a cluster, cpus."""
    cpus: Amount | None = None
    """CPUs that each worker reserves on a cluster. Default: threads, or 1."""
    gpus: Amount | None = None
    """GPUs that each worker reserves on a cluster. Default: 1 if device is cuda or rocm, else 0."""
    resources: dict[_Name, Amount] = Field(default_factory=dict)
    """Custom Ray resources that each worker reserves on a cluster."""
    device: _Device = "auto"
    """Device to run on: auto, cpu, cuda, rocm or another device plugin's name, with an optional :INDEX."""
    memory_limit: ByteSize | None = None
    """Memory limit per worker, in bytes or as 8GiB. It limits GPU memory, or resident memory on the CPU."""
    strict_math: bool | None = None
    """Disable TF32 and the attention fast path on a GPU. Default: true on rocm."""
    environment: BackendId | None = None
    """Where the workers run: one of the server's `environments`, or `bundle` for one that is built from the
    bundle's requirements. Default: the server's own Python."""
    hub_access: bool = False
    """Let the workers download from the Hugging Face Hub, for a model whose own code does so."""
    lazy: bool = False
    """Load the model on the first request instead of at start."""
    idle_timeout: float | None = Field(default=None, gt=0, le=_WEEK)
    """Seconds without a request before the workers are stopped. The next request starts them again."""
    max_batch_size: int = Field(default=32, ge=1, le=65_536)
    """Maximum number of items in one batch."""
    max_queue: int = Field(default=8192, ge=1, le=1_000_000)
    """Maximum number of queued items; beyond that, requests get 429."""
    timeout: float = Field(default=120, gt=0, le=_WEEK)
    """Seconds that a request may take, including its time in the queue."""
    worker_timeout: float | None = Field(default=None, gt=0, le=_WEEK)
    """Seconds without progress before a worker is replaced. Default: 3/8 of timeout."""
    load_timeout: float = Field(default=600, gt=0, le=_WEEK)
    """Seconds that a worker may take to load and preheat."""
    drain_timeout: float = Field(default=30, ge=0, le=_WEEK)
    """Seconds that outgoing workers get to finish their requests."""
    sample_size: int = Field(default=32, ge=0, le=1024)
    """Number of recent requests kept to replay on a new version. Use 0 for private data or side effects."""
    aliases: list[_Name] = Field(default_factory=list, max_length=100)
    """Other names that select this backend as the model on /v1, /v2, /predictions and gRPC."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Runtime options. They override those in the bundle."""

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
    def _refuse_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        is_boolean = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        return value if is_boolean else _refuse_boolean(value)

    @field_validator("memory_limit", mode="wrap")
    @classmethod
    def _check_memory_limit(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        with suppress(ValueError, OverflowError):
            if (limit := validate(given)) is None or 1 << 20 <= limit < 1 << 60:
                return limit
        raise ValueError("give a size from 1 MiB up, such as 8GiB")

    @classmethod
    def over_defaults(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """Fill in a version's own defaults, but none that could clash with a setting that was given."""
        overruled = {key for keys in _RELATED_KEYS if given.keys() & keys for key in keys}
        return cls.parse(
            {key: value for key, value in defaults.items() if key not in overruled} | dict(given)
        )

    def given(self) -> dict[str, Any]:
        """Return the backend settings that were set explicitly, without a subclass's own fields."""
        return self.model_dump(include=self.model_fields_set & BackendSettings.model_fields.keys())

    def changes(self) -> dict[str, Any]:
        """Return `given()`, plus None for each setting that was reset to its default."""
        return self.given() | dict.fromkeys(self._resets)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied, after checking the settings against each other."""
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
        """The effective `worker_timeout`, in seconds.

        The default lets an item hang twice, in a batch and then alone, and still leaves time for the rest of
        its batch.
        """
        return self.worker_timeout or 0.375 * self.timeout

    def builds_environment(self, named: Collection[str]) -> bool:
        """Whether it asks for the bundle's own environment. A server may have `named` another one so."""
        return self.environment == "bundle" and self.environment not in named
