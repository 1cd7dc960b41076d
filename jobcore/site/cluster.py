"""What a running scheduler says of itself, so that site.yaml need not."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Optional

from jobcore.site.accounts import Accounts
from jobcore.site.bounds import Billing, Bound, HostKind, Unread

ANY_USER = ""


@dataclass(frozen=True)
class DefaultMemory:
    """The MiB that a job which names no memory gets in a partition. With none set, it gets all of its nodes' memory."""

    partition: str
    per_cpu: Optional[int] = None
    per_host: Optional[int] = None
    per_gpu: Optional[int] = None


@dataclass(frozen=True)
class SlurmConfig:
    """What the running Slurm says of itself. The defaults are those of a stock site with its memory limits on."""

    constrains: bool = True
    limit_pct: int = 100  # the hard limit of a job's cgroup, as a share of its reservation
    swap_pct: Optional[int] = 0  # the limit on its swap, as a share of its reservation; None for no limit
    swap_includes_limit: bool = False  # up to 23.02, memory.swap.max is the sum of the two
    forbids_lowering: Optional[str] = None  # a setting under which a lowered job would not be safe
    kill_wait_s: Optional[int] = None
    default_memory: tuple[DefaultMemory, ...] = ()
    default_partition: Optional[str] = None
    appends: bool = False  # JobFileAppend


@dataclass(frozen=True)
class LsfConfig:
    """What the running LSF says of how it reads a request."""

    unit: str = "MB"
    reserves_per_task: bool = False
    limits_per_task: bool = False
    parses_scripts: bool = False
    ibm: bool = True
    interactive_queues: tuple[str, ...] = ()  # where an interactive job that names no queue lands


class Starter(enum.Enum):
    """What the JOB_STARTER of an LSF queue or profile does for its jobs."""

    NONE = "none"
    OTHER = "other"  # it is not jobfit's, and a profile's takes the place of the queue's all the same
    PLAIN = "plain"  # it registers them
    SHOWS_SLOTS = "shows_slots"  # it also shows a job with fewer slots those that it asked for


@dataclass(frozen=True)
class KnownQueue:
    """A queue or partition, or an application profile of LSF, with what it allows a single job."""

    name: str
    default: bool = False
    bounds: tuple[Bound, ...] = ()
    hosts: tuple[HostKind, ...] = ()
    default_walltime_s: Optional[int] = None
    qos: Optional[str] = None  # a partition's own
    billing: Billing = Billing()
    requirement: str = ""  # LSF's RES_REQ, which is merged into each job's
    default_tasks: Optional[int] = None
    default_limit_mib: Optional[int] = None  # as a job would write it
    unread: Optional[Unread] = None  # no job in it is lowered then
    starter: Optional[Starter] = None  # None where a queue has no say in that


@dataclass(frozen=True)
class UserBounds:
    """The limits on any job of one user, or with ANY_USER of each user who is not listed."""

    user: str
    bounds: tuple[Bound, ...] = ()


@dataclass(frozen=True)
class Cluster:
    """One scheduler's answers. With `unread` set they are incomplete, and no job there is lowered."""

    scheduler: str
    queues: tuple[KnownQueue, ...] = ()
    applications: tuple[KnownQueue, ...] = ()
    accounts: Optional[Accounts] = None  # None where no QOS or association limit is enforced
    slurm_config: Optional[SlurmConfig] = None
    lsf_config: Optional[LsfConfig] = None
    users: tuple[UserBounds, ...] = ()
    selects_hosts: bool = False  # the hook keeps a lowered job off small hosts, so its reservation need not
    unread: Optional[Unread] = None
    is_private: bool = False  # the scheduler may hide these facts from ordinary users
    sizes_jobs_here: bool = True  # Slurm sizes them only on its controllers
    no_time_estimate: Optional[str] = "jobfit cannot ask the scheduler here whether one could end the job"
    for_past_jobs: bool = False  # their queues and accounts may be gone, so what is not known sets no bound

    @functools.cached_property
    def queues_by_name(self) -> dict[str, KnownQueue]:
        return {queue.name: queue for queue in self.queues}

    @functools.cached_property
    def _bounds_by_user(self) -> dict[str, tuple[Bound, ...]]:
        return {each.user: each.bounds for each in self.users}

    @functools.cached_property
    def smallest_host_mib(self) -> int:
        """The memory of the smallest host in any queue, or 0 if some host's memory is not known."""
        return min((host.memory_mib or 0 for queue in self.queues for host in queue.hosts), default=0)

    @functools.cached_property
    def gives_defaults(self) -> bool:
        """Whether any queue or profile adds tasks or a resource requirement to a job."""
        return any(each.requirement or each.default_tasks for each in (*self.queues, *self.applications))

    def application(self, name: Optional[str]) -> Optional[KnownQueue]:
        """Return the profile of this name, or with no name the default one. None if there is none."""
        return next((each for each in self.applications if (each.name == name if name else each.default)), None)

    def bounds_of_user(self, user: str) -> tuple[Bound, ...]:
        """Return the limits that hold for this user's jobs in every queue."""
        return self._bounds_by_user.get(user, self._bounds_by_user.get(ANY_USER, ()))
