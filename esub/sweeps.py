"""Tells when two jobs must get the same decision, so that a sweep is decided once and not for each of its jobs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.sizing import below_demand
from esub.policy.matching import MatchResult
from esub.request import Request

_REUSED_S = 60  # the clock bears on a decision only through the age of its history, which counts in months


def likeness(request: Request, matched: MatchResult, inputs: DecisionInputs) -> Hashable:
    """Return a key that is equal for jobs that differ in nothing that the decision reads.

    A field that is added to the request or the inputs counts by itself. Whoever keeps the result must also keep
    `matched` and `inputs`, since the key holds the ids of their parts.
    """
    of_request = {**vars(request), "work": None}
    of_inputs = {
        **vars(inputs),
        "knowledge": id(inputs.knowledge),
        "imported": id(inputs.imported),
        "earlier": id(inputs.earlier),
        "pool": id(inputs.pool),
        "family": id(inputs.family),
        "user_prior": id(inputs.user_prior),
        "site_prior": id(inputs.site_prior),
        "variant": _telling_variant(inputs),
        "now": inputs.now and inputs.now // _REUSED_S,
        "input_mib": _telling_input_mib(inputs),
        "draw": (
            below_demand.side_of(inputs.draw, matched.enforced.actions.trial_share),
            below_demand.side_of(inputs.draw, matched.active.actions.trial_share),
        ),
    }
    return (id(matched), *of_request.values(), *of_inputs.values())


def _telling_variant(inputs: DecisionInputs) -> Optional[str]:
    """Return the job's variant, or None if that has no estimate of its own."""
    estimates = inputs.knowledge.estimates if inputs.knowledge else ()
    return next((v.name for estimate in estimates for v in estimate.variants if v.name == inputs.variant), None)


def _telling_input_mib(inputs: DecisionInputs) -> Optional[float]:
    """Return the size of the job's input, or None if no estimate would answer otherwise for a smaller one."""
    if inputs.input_mib is not None:
        for knowledge in inputs.sources:
            for estimate in knowledge.estimates:
                largest = [estimate.input_mib, *[variant.input_mib for variant in estimate.variants]]
                if estimate.fit or any(mib is not None and inputs.input_mib > mib for mib in largest):
                    return inputs.input_mib
    return None
