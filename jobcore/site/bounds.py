"""The limits that a scheduler puts on a single job, and the sizes of its hosts."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Optional

BILLING = "billing"


class Per(enum.Enum):
    """What a bound is measured over."""

    JOB = "job"
    HOST = "host"
    CPU = "cpu"
    WRITTEN = "written"  # the number as the job gives it, which on LSF may be for each task
    MINUTES = "minutes"  # the job's total times its walltime


@dataclass(frozen=True)
class Billing:
    """Slurm's TRESBillingWeights, which turn a job's amounts into one number that a limit can name."""

    cpu: float = 1.0
    mib: float = 0.0
    host: float = 0.0
    gpu: float = 0.0
    gpu_types: tuple[tuple[str, float], ...] = ()
    licences: tuple[tuple[str, float], ...] = ()
    takes_largest: bool = False  # PriorityFlags=MAX_TRES


@dataclass(frozen=True)
class Bound:
    """One limit on a single job. The scheduler refuses a job that breaks it, or keeps it waiting for good."""

    name: str  # for people, such as "MaxTRESPerJob of QOS small"
    field: str  # cpus, reservation_mib, limit_mib, walltime_s or BILLING
    per: Per = Per.JOB
    least: Optional[int] = None
    most: Optional[int] = None
    sizes: tuple[int, ...] = ()  # the only values that it allows, as in LSF's JOB_SIZE_LIST
    margin: int = 0  # by which the true maximum may be above `most`, where the scheduler prints it rounded
    cuts_short: bool = False  # the scheduler ends a running job that reaches it, whatever time the job is credited


@dataclass(frozen=True)
class HostKind:
    """Hosts of one size, with what they have for jobs. None is for a size that the scheduler does not state."""

    memory_mib: Optional[int] = None
    cpus: Optional[int] = None
    features: tuple[str, ...] = ()
    has_gpus: bool = True
    threads_per_core: int = 1  # a job's CPUs are rounded up to this, where the scheduler gives whole cores
    gpus: int = 0  # 0 also where their number is not known


@dataclass(frozen=True)
class Unread:
    """Something that jobfit could not learn from the scheduler, and for want of which it lowers no job."""

    reason: str
    remedy: str
