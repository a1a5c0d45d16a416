"""The rules for one switch: the backend's policy, tightened by the switch's own guards."""

from dataclasses import dataclass, field

from settings.guards import Guards
from settings.policy import Policy


@dataclass(frozen=True)
class Rules:
    limits: Policy
    """`min_agreement` is the policy's alone: a passed evaluation waives it, but not the switch's own."""
    guards: Guards
    warnings: list[str] = field(default_factory=list)
    """About guards that had no effect, as the policy is stricter."""

    def must_check(self, key: str) -> bool:
        """Whether a limit that cannot be checked refuses the switch, where it would otherwise warn."""
        return self.limits.require_evidence or getattr(self.guards, key) is not None


def rules_for(policy: Policy, guards: Guards, *, higher_is_better: bool = True) -> Rules:
    """Guards can only tighten a policy. With `force`, there is none."""
    if guards.force:
        policy = Policy()
    stricter_of = {
        "min_agreement": max,
        "max_latency_ratio": min,
        "min_score": max if higher_is_better else min,
        "max_score_drop": min,
        "probation": max,
        "max_failures": min,
    }
    binds_failures = policy.probation or "max_failures" in policy.model_fields_set  # Not its mere default.
    tightened, warnings = {}, []
    for key, stricter in stricter_of.items():
        asked, stored = getattr(guards, key), getattr(policy, key)
        if asked is None or key not in guards.model_fields_set:
            continue
        is_unset = stored is None or (key == "max_failures" and not binds_failures)
        if not is_unset and stricter(asked, stored) != asked:
            warnings.append(f"{key} {asked:g} is looser than the backend's policy, so {stored:g} holds")
        elif key != "min_agreement":
            tightened[key] = asked
    return Rules(policy.overlaid(tightened), guards, warnings)
