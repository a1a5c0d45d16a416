"""The checks that a new version must pass during a switch: replay, canary, shadow and probation."""

from typing import Self

from pydantic import Field, StrictFloat, StrictInt, model_validator

from settings.checking import Record, SettingsError

MAX_PROBATION = 30 * 24 * 3600


class Guards(Record):
    force: bool = False
    """Switch without first replaying recent requests on the new version."""
    min_agreement: StrictFloat | None = Field(default=None, ge=0, le=1)
    """Minimum share of replayed outputs that must match the active version."""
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
        if "max_failures" in self.model_fields_set and not self.needs_both:
            raise SettingsError("max_failures is for a canary, a shadow or a probation", "max_failures")
        return self

    @property
    def needs_both(self) -> bool:
        """Whether the old and the new version must stay loaded side by side."""
        return bool(self.canary or self.shadow or self.probation)
