"""Tells when two jobs must get the same decision, so that a sweep is decided once and not for each of its jobs."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any, Optional

from esub.decision.inputs import History
from esub.decision.sizing import below_demand
from esub.policy.matching import MatchResult
from esub.request import Request
from esub.signature.identify import Identity
from jobcache.learning.r_predict import Knowledge
from jobcore.hook_client import VARIABLES

_REUSED_S = 60  # the clock bears on a decision only through the age of its history, which counts in months


def _all_but(kind: Any, *left_out: str) -> Callable[[Any], tuple[Hashable, ...]]:
    """Return a function that gives a dataclass's other fields, so that a field which is added counts by itself."""
    return operator.attrgetter(*[field.name for field in dataclasses.fields(kind) if field.name not in left_out])


_RUNS = ("knowledge", "earlier", "imported", "pool", "family")
_runs, _priors = operator.attrgetter(*_RUNS), operator.attrgetter("user_prior", "site_prior")
_of_history = _all_but(History, *_RUNS, "user_prior", "site_prior", "variant")
_of_request = _all_but(Request, "work")
# These have had their say in the rules that match and in the history.
_DIGESTS = ("digest", "family", "portable", "variant", "earlier", "previous")
_of_identity = _all_but(Identity, *_DIGESTS, "programs", "commands", "inputs", "input_mib")


def likeness(
    request: Request, identity: Identity, matched: MatchResult, history: History, now: float, draw: float
) -> Hashable:
    """Return a key that is equal for jobs that differ in nothing that the decision reads.

    Whoever keeps the key must also keep `matched` and `history`, since it holds the ids of their parts.
    """
    environment, runs = request.work.environment, _runs(history)
    return (
        _of_request(request),
        environment and tuple([variable for variable in environment if variable[0] in VARIABLES]),
        _of_identity(identity),
        _of_history(history),
        *map(id, (matched, *runs, *_priors(history))),
        _telling_variant(history),
        identity.input_mib if identity.input_mib is not None and _is_telling(identity.input_mib, runs) else None,
        now // _REUSED_S,
        below_demand.side_of(draw, matched.enforced.actions.trial_share),
        matched.shadow and below_demand.side_of(draw, matched.shadow.actions.trial_share),
    )


def _telling_variant(history: History) -> Optional[str]:
    """Return the job's variant, or None if that has no estimate of its own."""
    for estimate in history.knowledge.estimates if history.knowledge else ():
        for variant in estimate.variants:
            if variant.name == history.variant:
                return variant.name
    return None


def _is_telling(input_mib: float, runs: tuple[Optional[Knowledge], ...]) -> bool:
    """Return whether any estimate would answer otherwise for a smaller input."""
    for knowledge in filter(None, runs):
        for estimate in knowledge.estimates:
            if estimate.fit or (estimate.input_mib is not None and input_mib > estimate.input_mib):
                return True
            for each in estimate.variants:
                if each.input_mib is not None and input_mib > each.input_mib:
                    return True
    return False
