"""Whether a job may be run again, by its user's or the admin's word."""

from __future__ import annotations

import math
import signal
from typing import Optional

from esub.policy.model import Actions
from esub.request import Request
from jobcore.records import Reruns
from jobcore.units import parse_seconds

VARIABLE = "JOBFIT_RERUN"
NO = ("0", "no", "false")
_SIGNALS = ("USR1", "USR2", "HUP", "INT", "TERM", "URG")
_REMEDY = "write yes, or checkpoint=60s,restart=30s,signal=USR1"


def parse(text: str) -> Optional[Reruns]:
    """Parse `yes`, `no`, or `checkpoint=60s,restart=30s,signal=USR1`. Raises ValueError for any other text."""
    if text.lower() in NO:
        return None
    if text.lower() in ("1", "yes", "true"):
        return Reruns()
    given = dict(part.strip().partition("=")[::2] for part in text[:200].split(","))
    name = given.pop("signal", "USR1").upper().removeprefix("SIG")
    if "checkpoint" not in given or given.keys() - {"checkpoint", "restart"} or name not in _SIGNALS:
        raise ValueError(_REMEDY)
    try:
        write_s, restart_s = (
            math.ceil(parse_seconds(given.get(key, given["checkpoint"]))) for key in ("checkpoint", "restart")
        )
    except ValueError:  # its message quotes the user's text, and this one is stored
        raise ValueError(_REMEDY) from None
    return Reruns(write_s, restart_s, int(signal.Signals[f"SIG{name}"]))


def may_requeue(request: Request, actions: Actions, said: Optional[str]) -> bool:
    """Return whether the user or the admin has agreed to a requeue. `said` is the job's `#JOBFIT rerun`."""
    refused = request.rerunnable is False or actions.requeue is False or (said or "").lower() in NO
    return bool(said or request.rerunnable or actions.requeue) and request.keeps_output and not refused
