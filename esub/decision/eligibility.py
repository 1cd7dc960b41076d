"""The one answer to "may this job get a learned value?"."""

from __future__ import annotations

from typing import Optional

from esub.policy.model import Actions
from esub.request import Request
from jobcore.resources import UNKNOWN, UNLIMITED, describe, number

OPTED_OUT = "the job opted out"


def barrier(request: Request, actions: Actions, *, opted_out: bool, unlearnable: Optional[str]) -> Optional[str]:
    """Return why no history could size this job, or None if one may. `unlearnable` is what its command shows."""
    if opted_out and actions.allow_opt_out is not False:
        return OPTED_OUT
    fixed = request.keeps_request or request.not_understood or request.notation.why_fixed("reservation_mib")
    return fixed or _unfit_shape(request) or unlearnable


def _unfit_shape(request: Request) -> Optional[str]:
    """Return why a job that asks in this way cannot be measured whole or has no single total to lower, or None."""
    asked, traits = request.resources, request.traits
    if request.interactive:
        return "an interactive job can do anything"
    if (number(asked.hosts) or request.notation.least_hosts) > 1 and not traits.starts_on_every_host:
        return f"it runs on several hosts, and {traits.title} lets the sidecar measure only the first"
    if asked.reservation_mib in (UNKNOWN, UNLIMITED) and asked.memory_mib is None:
        return f"its reservation is {describe('reservation_mib', asked.reservation_mib)}"
    return None
