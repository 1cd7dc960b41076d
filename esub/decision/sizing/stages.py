"""Says whether the attempts of a job's walltime plan may each reserve only the memory of their own phase."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.server_types import possible_server_types
from esub.decision.sizing.memory import Recommendation
from esub.decision.sizing.walltime import Attempts
from esub.policy.model import Actions, MemoryLimit
from esub.request import Request
from jobcache.learning.walltime.stages import Stage
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobcore.site.model import Site


class Phase(NamedTuple):
    """A plan by memory, and the share of R_predict that one of its attempts needs."""

    attempts: Attempts
    share: float


def stages_for(
    request: Request,
    actions: Actions,
    site: Site,
    inputs: DecisionInputs,
    learned: Optional[Recommendation],
    whole: Outcome,
) -> list[Stage]:
    """The collector's attempts by memory, as far as they are shorter than the job's own walltime.

    `whole` is what the job gets without them. Phases come at other times on another server type or with other CPUs,
    and a job that swaps has a slowdown to answer for, so none of those has any.
    """
    if not (inputs.reruns and inputs.by_phase and inputs.knowledge and learned and learned.source is Source.PREDICTED):
        return []
    if actions.memory_limit == MemoryLimit.RESERVATION:  # its ceiling would not stay
        return []
    types, granted = possible_server_types(site, request.placement), whole.granted
    estimate = inputs.knowledge.on(types[0]) if len(types) == 1 else None
    plan = estimate.walltime if estimate and estimate.predict_mib else None
    own_s = whole.attempts[-1][0] if whole.attempts else number(granted.walltime_s)
    if not (estimate and plan and plan.reruns == inputs.reruns and own_s and number(granted.reservation_mib)):
        return []
    is_spread = (
        number(granted.hosts) or request.notation.least_hosts
    ) > 1 or request.notation.reservation.per == "gpus"
    if is_spread or learned.trial_cap_mib or (number(granted.cpus) or 1) != (plan.cpus or 1):
        return []
    too_long = [at for at, stage in enumerate(plan.stages) if stage.request_s >= own_s]
    return list(plan.stages[: min(too_long, default=None)])


def for_phase(learned: Recommendation, phase: Optional[Phase], inputs: DecisionInputs) -> Recommendation:
    """The learned value for one attempt."""
    if not (phase and learned.mib and phase.share < 1):
        return learned
    mib = min(max(math.ceil(phase.share * learned.mib), inputs.floor_mib or 0), learned.mib)
    return replace(learned, mib=mib, reason=f"{learned.reason}; its first attempt needs {phase.share:.0%} of that")
