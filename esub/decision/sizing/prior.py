"""Sizes a job of no known signature from the prior."""

from __future__ import annotations

from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from jobcache.learning import margin
from jobcore.resources import Resources, number
from jobcore.units import format_mib


class Guess(NamedTuple):
    """A share of the request, and the words for whose jobs stayed within it."""

    share: float
    whose: str

    def reason(self, of_what: str) -> str:
        return f"the prior: {self.whose} mostly used at most {100 * self.share:.3g}% of the {of_what} they asked for"


def guess(asked: Resources, inputs: DecisionInputs, name: str) -> Optional[Guess]:
    """Return the share of this name from the first of these that has it: the user's like requests, all, the site's."""
    groups = (
        (inputs.user_prior, (number(asked.cpus) or 1, asked.memory_mib or 0), "its user's jobs with this request"),
        (inputs.user_prior, None, "its user's jobs"),
        (inputs.site_prior, None, "a typical user's jobs"),
    )
    for known, request, whose in groups:
        if known and known.prior and (share := known.prior.share(name, request)) is not None:
            return Guess(share, whose)
    return None


def memory_mib(asked: Resources, inputs: DecisionInputs) -> Optional[tuple[int, str]]:
    """Return the reservation by the prior with its reason, or None. It covers all that the job's own runs have used."""
    found = guess(asked, inputs, "memory")
    if found is None or not asked.memory_mib:
        return None
    mib, reason = found.share * asked.memory_mib, found.reason("memory")
    seen_mib = max([estimate.demand_mib or 0 for estimate in inputs.own_estimates], default=0)
    if seen_mib > mib:
        mib, reason = seen_mib, f"{reason}, and a run of its kind used {format_mib(seen_mib)}"
    return margin.with_thin_margin(mib), f"{reason}, plus a margin"
