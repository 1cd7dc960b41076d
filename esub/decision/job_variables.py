"""Reads what a job tells jobfit in its variables: an opt-out, consent to being run again, or a probe to run."""

from __future__ import annotations

import math
import re
import signal
from dataclasses import dataclass
from typing import Optional

from esub.policy.model import Actions
from esub.request import Request
from jobcore.records import Reruns
from jobcore.units import parse_seconds

OPT_OUT_VARIABLE, RERUN_VARIABLE, PROBE_VARIABLE = "JOBFIT_OPT_OUT", "JOBFIT_RERUN", "JOBFIT_PROBE"
NO = ("0", "no", "false")
_SIGNALS = ("USR1", "USR2", "HUP", "INT", "TERM", "URG")
_REMEDY = "write yes, or checkpoint=60s,restart=30s,signal=USR1"
SLOWDOWN_LIMIT = 10.0  # a probe's resident cap is lifted beyond this


def parse_reruns(text: str) -> Optional[Reruns]:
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


@dataclass(frozen=True)
class Probe:
    """A reservation that `tune` or `profile` asks for, through the job's environment. The ceiling stays."""

    mib: int
    kind: str  # fits; swap, for less than its demand; or cap, for that with a resident cap
    server_type: str

    def __str__(self) -> str:
        return f"{self.mib}:{self.kind}:{self.server_type}"

    @classmethod
    def parse(cls, text: str) -> Optional[Probe]:
        """Parse the value of JOBFIT_PROBE. Return None if it is not a probe."""
        match = re.fullmatch(r"([1-9]\d{0,8}):(fits|swap|cap):(.{1,200})", text, re.A)
        return cls(int(match[1]), match[2], match[3]) if match else None
