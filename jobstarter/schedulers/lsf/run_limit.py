"""Reads and raises the run limit of a job on this host. LSF scales such a limit by each host's CPU factor."""

from __future__ import annotations

import math
import re
from typing import Optional

from jobcore.schedulers.lsf_listings import rows, shown_limit
from jobstarter.schedulers.lsf.commands import Commands

_SHOWN_TO = 0.1  # minutes


def minutes_of(lsf: Commands, job_id: str, queue: str, host: str) -> Optional[float]:
    """Return how many minutes the job may run on `host`, or None if it has no limit. Raises OSError or ValueError."""
    # With -UF, Volclava shows the queue's maximum for a job that runs under the queue's default.
    if own := _first_limit(lsf.run("bjobs", "-l", job_id)):
        minutes, measured_on = own
        return _scaled(lsf, minutes, measured_on or host, host)
    past_description = lsf.run("bqueues", "-l", queue).partition("PARAMETERS/STATISTICS")[2]
    if of_queue := _first_limit(past_description):  # the default stands before the maximum
        return _scaled(lsf, *of_queue, host)
    return None


def add_minutes(lsf: Commands, job_id: str, queue: str, host: str, minutes: int) -> bool:
    """Add to the job's limit, and return whether LSF then shows that. Raises OSError or ValueError."""
    before = minutes_of(lsf, job_id, queue, host)
    if before is None:
        return True
    wanted = written = math.ceil(before) + minutes
    for _ in range(2):
        lsf.run("bmod", "-W", f"{written}/{host}", job_id)
        after = minutes_of(lsf, job_id, queue, host)
        if after is None or after >= wanted - _SHOWN_TO:
            return True
        # For a job with a limit on CPU time, LSF goes by that limit's host and not by the one that is named here.
        written = math.ceil(written * wanted / max(after, _SHOWN_TO))
    return False


def _first_limit(text: str) -> Optional[tuple[float, Optional[str]]]:
    """Return the first run limit in a listing, with the host that it is for if LSF names one. Raises ValueError."""
    row = re.search(r"^ *(?:[A-Z]+LIMIT +)*RUNLIMIT(?: +[A-Z]+LIMIT)* *\n(.*)", text, re.M)
    if row is None:
        return None
    limit = shown_limit(row[0], "RUNLIMIT")
    if limit is None:
        raise ValueError(f'RUNLIMIT is "{row[1].strip()}"')
    named = re.findall(r" of (\S+)", row[1])
    return limit[0], named[-1] if named else None


def _scaled(lsf: Commands, minutes: float, measured_on: Optional[str], host: str) -> float:
    """Return what the minutes of one host come to on another. An unknown host counts as the fastest, to cut nothing."""
    if measured_on == host:
        return minutes
    listed = [
        row for row in rows(lsf.run("lshosts", "-w"), "HOST_NAME") if re.fullmatch(r"[\d.]+", row.get("cpuf", ""))
    ]
    factors = {row[column]: float(row["cpuf"]) for row in listed for column in ("model", "HOST_NAME")}
    if not factors.get(host):
        raise ValueError(f"lshosts shows no CPU factor for {host}")
    return minutes * factors.get(measured_on or "", max(factors.values())) / factors[host]
