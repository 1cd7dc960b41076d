"""Tells whether jobfit is to blame for a kill. The report counts harm by this, and the steward requeues by it."""

from __future__ import annotations

import enum
from typing import Optional

from jobcore.records import Ending

# Demand leaves out the kernel's own pages for the job, so one that is killed at its request reads a little less.
_AT_ITS_CEILING = 0.9


class Cause(enum.Enum):
    """Why a job was killed for memory. Only with OWN_REQUEST would it have died without jobfit."""

    LOWERING = enum.auto()  # it had less than it asked for
    POLICY = enum.auto()  # the sidecar held it to a ceiling that the policy set
    FULL_NODE = enum.auto()  # it kept within its request, and other jobs filled the node
    OWN_REQUEST = enum.auto()


def cause_of_kill(
    ending: Ending, demand_mib: Optional[float], own_ceiling_mib: float, *, was_lowered: bool
) -> Optional[Cause]:
    """Return why a job was killed for memory, or None if it ended in another way.

    `own_ceiling_mib` is the demand at which its own request would have killed it.
    """
    if not ending.for_memory:
        return None
    is_within_request = (demand_mib or 0) < _AT_ITS_CEILING * own_ceiling_mib
    if was_lowered and (is_within_request or ending is Ending.NODE_FULL):
        return Cause.LOWERING
    if ending is Ending.CEILING:
        return Cause.POLICY
    if ending is Ending.NODE_FULL and is_within_request:
        return Cause.FULL_NODE
    return Cause.OWN_REQUEST
