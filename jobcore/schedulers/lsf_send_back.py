"""The order with which a worker's sidecar has a job sent back to LSF's queue, by a process of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from jobcore.site.model import LsfSite

PROGRAM = "esub.lsf.send_back"  # the module that carries it out
REQUEUED = "requeued"  # the line that it prints once LSF has taken the requeue


@dataclass(frozen=True)
class SendBack:
    """A running job, and what it is to have when it starts again. None leaves a value as it is."""

    job_id: str
    decision_id: Optional[str]
    reservation_mib: Optional[int]
    cpus: Optional[int]
    run_limit: Optional[str]  # as for -W
    lsf: LsfSite
    directories: tuple[str, ...]  # the fields of Places
