"""What one switch asks of the new version, on top of the backend's policy."""

from typing import Self

from pydantic import Field, StrictFloat, StrictInt, model_validator

from settings.checking import Record, SettingsError
from settings.policy import MAX_PROBATION

_LIMITS = ("max_latency_ratio", "min_score", "max_score_drop")


class Guards(Record):
    force: bool = False
    """Switch without the replay, the evaluation and the backend's policy."""
    min_agreement: StrictFloat | None = Field(default=None, ge=0, le=1)
    """Minimum share of replayed outputs that must match the active version."""
    max_latency_ratio: StrictFloat | None = Field(default=None, gt=0)
    """How many times as long as the active version the new one may take."""
    min_score: StrictFloat | None = None
    """The worst score on the evaluation set that may ship."""
    max_score_drop: StrictFloat | None = Field(default=None, ge=0)
    """How much worse than the active version's the score may be."""
    canary: StrictFloat | None = Field(default=None, gt=0, le=100)
    """Send this percentage of requests to the new version, until promote or rollback."""
    shadow: bool = False
    """Send copies of requests to the new version while the old one answers, until promote or rollback."""
    probation: StrictFloat | None = Field(default=None, ge=0, le=MAX_PROBATION)
    """Seconds to keep the old version loaded after the switch, to roll back to if the new one fails."""
    max_failures: StrictInt = Field(default=5, ge=1, le=100)
    """Roll back once the new version has failed this many of its last 100 requests, and the old has not."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.canary and self.shadow:
            raise SettingsError("give canary or shadow, not both", "shadow")
        if self.force and self.min_agreement:
            raise SettingsError("force skips the replay that min_agreement needs; give one of them", "force")
        for key in _LIMITS:
            if self.force and getattr(self, key) is not None:
                raise SettingsError(f"force skips the check that {key} needs; give one of them", "force")
        return self

    @property
    def needs_both(self) -> bool:
        """Whether the old and the new version must stay loaded side by side."""
        return bool(self.canary or self.shadow or self.probation)
