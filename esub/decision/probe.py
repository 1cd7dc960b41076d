"""The reservation that `tune` or `profile` asks for one job. It lowers the reservation and keeps the ceiling."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Optional

VARIABLE = "JOBFIT_PROBE"
SLOWDOWN_LIMIT = 10.0  # a probe's resident cap is lifted beyond this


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
