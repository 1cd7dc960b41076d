"""Tells whether Slurm takes a job's TimeMin as a mere estimate. Otherwise it may cut the job's time limit to that."""

from __future__ import annotations

import re
import time
from typing import Optional

from jobcore.schedulers import slurm_commands
from jobcore.site.model import Site

NOT_SOFT = "Slurm's SchedulerParameters lack time_min_as_soft_limit"
_SOFT = re.compile(r"^SchedulerParameters\s+=.*\btime_min_as_soft_limit\b", re.M | re.I)
_RESERVATION = re.compile(r"^ReservationName=(?!jobfit-).*? StartTime=(\d+) .*? Flags=(\S*)", re.M)
_REPEATS = re.compile("HOURLY|DAILY|WEEK")


def why_not_soft(site: Site, config: str) -> Optional[str]:
    """Return why a TimeMin could cost a job, or None if it could not. `config` is from `scontrol show config`.

    Nobody knows when a waiting job will start, so its full limit could cross any reservation that lies ahead.
    """
    if not _SOFT.search(config):
        return NOT_SOFT
    shown = slurm_commands.query(site, "scontrol", "--oneliner", "show", "reservation")
    if shown is None:
        return "Slurm does not tell its reservations"
    is_ahead = (int(start) > time.time() or _REPEATS.search(flags) for start, flags in _RESERVATION.findall(shown))
    return "a reservation lies ahead, which the job could run into" if any(is_ahead) else None
