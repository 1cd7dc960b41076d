"""Makes the request and the ending of a job from a log that is neither LSF's nor Slurm's.

A job keeps a CPU for each task. Where the log gives no tasks, each CPU is one in SWF, and in a job on several nodes.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Optional

from esub.request import Placement, Request
from jobcore.records import Ending
from jobcore.resources import ABSENT, MemoryBasis, Notation, Resources
from jobcore.schedulers.traits import LSF, SLURM
from jobcore.site.model import Site
from jobfit.logs.past_job import WHOLE_NODES

_AT_LIMIT = 0.95  # a scheduler samples, so its last figure may be a little short of the limit at which it killed


class Asked(NamedTuple):
    """What a log shows of a job's request, in totals over its hosts."""

    cpus: int = 1
    mib: Optional[float] = None
    walltime_s: Optional[float] = None
    hosts: int = 1
    tasks: Optional[int] = None  # where it is unknown, a job on several hosts is taken to have one on each CPU
    gpus: int = 0
    queue: str = ""
    project: str = ""
    exclusive: bool = False
    interactive: bool = False


def neutral_request(site: Site, asked: Asked) -> Request:
    """Return the request as the site's own scheduler would have it."""
    return _request(bool(site.slurm.constrain_ram), asked)


@functools.lru_cache(maxsize=1 << 14)
def _request(on_slurm: bool, asked: Asked) -> Request:
    traits, cpus = SLURM if on_slurm else LSF, max(asked.cpus, asked.hosts)
    memory, walltime = (math.ceil(amount) if amount else ABSENT for amount in (asked.mib, asked.walltime_s))
    return Request(
        traits.name,
        Resources(cpus, memory, ABSENT, walltime, asked.hosts, gpus=asked.gpus or ABSENT),
        notation=Notation(
            limit=MemoryBasis() if traits.has_separate_limit else None,
            cpu_step=min(asked.tasks or (cpus if asked.hosts > 1 else 1), cpus),
            gpus_each=asked.gpus,
        ),
        placement=Placement((asked.queue,) if asked.queue else (), exclusive=asked.exclusive),
        project=asked.project or None,
        interactive=asked.interactive,
        keeps_request=WHOLE_NODES if asked.exclusive else None,
    )


def why_killed(asked: Asked, elapsed_s: float, held_mib: Optional[float]) -> Ending:
    """Return the ending of a job that a signal ended, by the limit that it had reached."""
    if asked.walltime_s and elapsed_s >= asked.walltime_s:
        return Ending.WALLTIME
    return Ending.SCHEDULER_LIMIT if asked.mib and (held_mib or 0) >= _AT_LIMIT * asked.mib else Ending.SIGNALLED
