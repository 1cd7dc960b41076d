"""Says why a decision left a job as it asked, in words that many jobs share."""

from __future__ import annotations

from typing import Optional

from esub.policy.model import Actions
from jobcore.records import Kept, Outcome
from jobcore.resources import Resources, number

_TEXTS = {
    Kept.NOT_IN_POLICY: "no rule of the policy sizes it",
    Kept.POLICY_MINIMUM: "a minimum or a ratio of the policy holds it up",
    Kept.SCHEDULER_LIMITS: "the scheduler's own limits hold it up",
    Kept.TOO_FEW_RUNS: "too few runs of its kind had finished",
    Kept.AFTER_FAILURE: "an earlier run of its kind failed",
    Kept.LARGER: "it asks for more than its earlier runs did, or has more input",
    Kept.STEPS: "it starts steps, at each of which Slurm limits it to its reservation",
    Kept.NO_REQUEST: "it names no memory",
    Kept.FITS: "it needs about what it asks for",
}


def why_kept(asked: Resources, outcome: Outcome, actions: Actions) -> Optional[str]:
    """Return why the job gets no less than it asked for, or None if it gets less memory or fewer CPUs."""
    if outcome.rejected:
        return "the policy refuses it"
    if outcome.kept is None or (number(outcome.granted.cpus) or 1) < (number(asked.cpus) or 1):
        return None
    if outcome.kept is Kept.NOT_IN_POLICY and actions.sizes_cpus:
        return "no rule of the policy sizes its memory, and it keeps its CPUs"
    return outcome.kept_detail or _TEXTS[outcome.kept]
