"""A backend's release policy: the rules that every switch must meet, whoever asks for it."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from settings.checking import Record

MAX_PROBATION = 30 * 24 * 3600


class Policy(Record):
    min_agreement: StrictFloat | None = Field(default=None, ge=0, le=1)
    """Minimum share of outputs that must match the active version's, unless the evaluation passed."""
    max_latency_ratio: StrictFloat | None = Field(default=None, gt=0)
    """How many times as long as the active version the new one may take."""
    min_score: StrictFloat | None = None
    """The worst score on the evaluation set that may ship. For an error, such as mae, that is the highest."""
    max_score_drop: StrictFloat = Field(default=0.02, ge=0)
    """How much worse than the active version's the score may be. For an error, as a share of that error."""
    probation: StrictFloat = Field(default=0, ge=0, le=MAX_PROBATION)
    """Seconds to keep the old version loaded after every switch, to roll back to if the new one fails."""
    max_failures: StrictInt = Field(default=5, ge=1, le=100)
    """Roll back once the new version has failed this many of its last 100 requests, and the old has not."""
    require_evidence: StrictBool = False
    """Refuse a switch if there is nothing to judge it by, or to check one of these limits with."""
    keep_sample: StrictBool = False
    """Keep the recent requests on disk, so that a switch after a restart can replay them."""

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_the_defaults(cls, given: Any) -> Any:
        return {} if given is None else given

    def overlaid(self, keys: Mapping[str, Any]) -> Self:
        return self.parse(self.model_dump(exclude_unset=True) | dict(keys))


class PolicyChanges(Policy):
    """Some of a policy's keys. Null brings back the server's default."""

    max_score_drop: StrictFloat | None = Field(default=None, ge=0)  # type: ignore[assignment]
    probation: StrictFloat | None = Field(default=None, ge=0, le=MAX_PROBATION)  # type: ignore[assignment]
    max_failures: StrictInt | None = Field(default=None, ge=1, le=100)  # type: ignore[assignment]
    require_evidence: StrictBool | None = None  # type: ignore[assignment]
    keep_sample: StrictBool | None = None  # type: ignore[assignment]

    def applied_to(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The keys that are set afterwards."""
        merged = {**keys, **self.model_dump(exclude_unset=True)}
        return {key: value for key, value in merged.items() if value is not None}
