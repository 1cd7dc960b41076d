"""Asks the running LSF which queues it has, and in which a job lands that names none."""

from __future__ import annotations

import re
import shutil
from typing import Optional

from jobcache.findings import output_of
from jobcache.schedulers import LSF
from jobcache.site.bounds import Bound, Unread
from jobcache.site.cluster import Cluster, KnownQueue


def ask_cluster() -> Optional[Cluster]:
    """Ask LSF for its queues. None on a machine with no bqueues."""
    if not shutil.which("bqueues"):
        return None
    if queues := parse_queues(output_of("bqueues", "-l") or ""):
        return Cluster(LSF.name, queues)
    return Cluster(LSF.name, unread=Unread("LSF does not tell its queues", "Run: bqueues -l"))


def parse_queues(shown: str) -> tuple[KnownQueue, ...]:
    """From `bqueues -l`, which has a queue's maximum limits after its defaults."""
    queues = []
    for name, text in re.findall(r"^QUEUE: (\S+)(.*?)(?=^QUEUE: |\Z)", shown, re.M | re.S):
        minutes = re.search(r"^ *RUNLIMIT *\n *(\d+(?:\.\d+)?) min", text.rpartition("MAXIMUM LIMITS")[2], re.M)
        default = bool(re.search(r"This is (the|one of the) default queue", text))
        bounds = []
        if minutes:
            bounds.append(Bound(f"RUNLIMIT of queue {name}", "walltime_s", most=round(float(minutes[1]) * 60)))
        queues.append(KnownQueue(name, default, tuple(bounds)))
    return tuple(queues)
