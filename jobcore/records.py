"""What goes through the spool into the store. None of it holds a command line or a job name."""

from __future__ import annotations

import enum
import os
import time
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Optional, Union

from jobcore.resources import Amount, Notation, Resources

CHECKPOINT = "checkpoint"  # the kind of the action that asks a job for one
CHECKPOINTED = 85  # the exit status of a job that has written it, and leaves to be resumed
RESUMED = "it may have resumed from a checkpoint"  # the gap of a run that shows only a part of its job
POOL_TOO_LARGE = "pool-too-large"  # the kind of the action that lifts a cap for which a job compresses too little
HELD, RELEASED = "held", "released"  # the kinds of the actions that begin and end a wait for memory
LONG_WAIT = "long-wait"  # the kind of the action, and of the fault, that tells of a wait which goes on
SENT_BACK = "sent-back"  # the kind of the action that requeues a waiting job with its own request
SHARES_CPUS = "shares-cpus"  # the kind of the action that lets a job with fewer CPUs borrow the rest
OPTED_OUT = "the job opted out"  # the barrier of its decision
NOTABLE_LOSS_S = 5.0  # less is not credited, since Slurm itself looks at time limits only twice a minute
DISK, ZSWAP, ZRAM = "disk", "zswap", "zram"  # the swap tiers
Curve = tuple[tuple[float, Optional[float]], ...]  # (seconds, level) for each step. A level of None is unknown


class Source(enum.Enum):
    """Which kind of learned value a reservation is."""

    PREDICTED = "predicted"
    OPTIMAL = "optimal"
    PRIOR = "prior"
    PINNED = "pinned"
    PROBED = "probed"  # asked for by `tune` or `profile`


class Kept(enum.Enum):
    """Why a decision gave a job no less memory than it asked for."""

    NOT_IN_POLICY = "not_in_policy"
    POLICY_MINIMUM = "policy_minimum"  # a `min`, a `ratio` or `never_below`
    SCHEDULER_LIMITS = "scheduler_limits"  # those of its queue, account or hosts
    CANNOT_LEARN = "cannot_learn"
    CONTROL = "control"
    TOO_FEW_RUNS = "too_few_runs"
    AFTER_FAILURE = "after_failure"
    LARGER = "larger"
    STEPS = "steps"  # only in the records of earlier releases
    NO_SIDECAR = "no_sidecar"  # a node on which it may land could not have protected it
    NO_REQUEST = "no_request"
    FITS = "fits"
    FREES_NOTHING = "frees_nothing"  # its CPUs take as large a share of a node anyway
    OTHER = "other"


@dataclass(frozen=True)
class Change:
    """One step of a rewrite, with the rule that made it. `reason` is for people, and no code reads it."""

    field: str
    before: Amount
    after: Amount
    rule: str
    reason: str
    source: Optional[Source] = None


@dataclass(frozen=True)
class Move:
    """What a rule's `set` did to a job. `field` is the key under `set`, and None is for no value."""

    field: str
    before: Optional[str]
    after: Optional[str]
    rule: str


@dataclass(frozen=True)
class Outcome:
    """What a set of rules makes of a request."""

    granted: Resources
    changes: tuple[Change, ...] = ()
    notes: tuple[str, ...] = ()
    rejected: Optional[str] = None
    ceiling_mib: Optional[int] = None
    attempts: tuple[tuple[int, bool], ...] = ()  # of a walltime plan: each request, and whether it ends in a checkpoint
    not_below_demand: Optional[str] = None  # why not, where a probe or R_opt would have taken it there
    moves: tuple[Move, ...] = ()
    warnings: tuple[tuple[str, str], ...] = ()  # each rule, with its text
    rejected_by: Optional[str] = None  # the rule
    attempt_mib: tuple[int, ...] = ()  # the reservation of each attempt, where they differ
    kept: Optional[Kept] = None  # None if its memory was lowered, and in the records of earlier releases
    kept_detail: Optional[str] = None  # the cause in words, for CANNOT_LEARN, NO_SIDECAR and OTHER
    estimate_s: Optional[int] = None  # the run time that the scheduler is told to expect


@dataclass(frozen=True)
class Reruns:
    """A job's consent to a walltime plan."""

    checkpoint_s: Optional[int] = None  # None if it cannot write one
    restart_s: int = 0
    signal: int = 0


@dataclass(frozen=True)
class Relatives:
    """The keyed names of the groups that a job belongs to, beside its signature."""

    family: Optional[str] = None
    pool: Optional[str] = None  # of the project or the site, where the policy shares runs
    variant: Optional[str] = None


@dataclass(frozen=True)
class DecisionContext:
    """What the steward and `replay` need, beside the request, to decide on a job again."""

    STORED_AS: ClassVar[dict[str, str]] = {"imported_signature": "kin"}

    rules: tuple[str, ...]
    per: str = "job"  # `per`, `count` and `step_mib` are the MemoryBasis of its reservation
    count: int = 1
    step_mib: int = 1
    hosts: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    floor_mib: Optional[int] = None
    input_mib: Optional[float] = None
    imported_signature: Optional[str] = None  # the signature of the imported runs that stand in for its own
    resizable: bool = False  # a learned value was enforced for it, or would have been had there been one
    may_requeue: Optional[bool] = None  # by its user's or the admin's word, with its output kept; None if unrecorded
    relatives: Relatives = Relatives()
    earlier: Optional[str] = None  # the signature that release ab691ba gave it, where that is another
    in_workflow: bool = False
    left_types: tuple[str, ...] = ()  # the server types of the queue that it left once it was sized
    application: Optional[str] = None  # its profile on LSF
    unlearnable: Optional[str] = None  # why only a prior can size it


@dataclass(frozen=True)
class DecisionRecord:
    """What was asked and granted at one submission."""

    STORED_AS: ClassVar[dict[str, str]] = {"context": "grounds"}

    id: str
    time: float
    uid: int
    scheduler: str
    signature: str
    label: str
    mode: str
    policy: str
    requested: Resources
    outcome: Outcome
    shadow: Optional[Outcome] = None  # with the rules in shadow mode enforced too, where that differs
    queue: Optional[str] = None  # this, `project`, `qos` and `constraint` are as granted
    project: Optional[str] = None
    control: bool = False  # held back from learned values; `shadow` has what it would have got
    barrier: Optional[str] = None  # why no policy could give it a learned value
    context: Optional[DecisionContext] = None  # where there is no barrier
    notation: Optional[Notation] = None  # None in a record of release ab691ba
    interactive: bool = False
    family: Optional[str] = None
    idle_rules: tuple[str, ...] = ()  # the rules that it matched, if one of them says `idle`
    qos: Optional[str] = None
    constraint: Optional[str] = None
    gpu_types: tuple[str, ...] = ()
    licences: tuple[tuple[str, int], ...] = ()  # each with the number that one of its jobs reserves
    given: Optional[tuple[str, ...]] = None  # what the user typed, in the words of `require`; None if unrecorded

    @property
    def why_no_signature(self) -> Optional[str]:
        """Why runs of its own kind could not size it, whether or not the prior could."""
        return self.context.unlearnable if self.context and not self.barrier else self.barrier


@dataclass(frozen=True)
class Usage:
    """What a run used, with None for a figure that was not measured. Delays are summed over its threads."""

    exit_code: Optional[int] = None
    elapsed_s: Optional[float] = None  # without frozen_s
    frozen_s: float = 0.0  # stopped by the guard, or held
    tasks: Optional[int] = None
    cpu_s: Optional[float] = None
    read_chars: Optional[int] = None
    write_chars: Optional[int] = None
    read_bytes: Optional[int] = None
    write_bytes: Optional[int] = None
    demand_mib: Optional[float] = None
    hot_mib: Optional[float] = None
    cpu_delay_s: Optional[float] = None
    swapin_delay_s: Optional[float] = None
    blkio_delay_s: Optional[float] = None
    freepages_delay_s: Optional[float] = None
    thrashing_delay_s: Optional[float] = None
    compact_delay_s: Optional[float] = None
    psi_cpu_s: Optional[float] = None
    psi_memory_s: Optional[float] = None
    psi_io_s: Optional[float] = None
    swapin_bytes: Optional[int] = None  # before Linux 5.17, without the pages that were read ahead
    mapped_mib: Optional[float] = None  # of files that it mapped and kept using; not part of its demand
    host_demand_mib: Optional[float] = None  # of a run on several hosts: the demand on the one that held most
    swapped_mib: Optional[float] = None  # the most that it had in swap
    pool_mib: Optional[float] = None  # the most memory that this took, compressed in zswap or zram
    paging_cpu_s: Optional[float] = None  # spent outside the job, on paging it out in the background
    far_share: Optional[float] = None  # of its memory at its largest, on other NUMA nodes than its exclusive CPUs
    held_s: float = 0.0  # of frozen_s, spent waiting for memory, before its first command too
    shared_s: float = 0.0  # of elapsed_s, lost to sharing CPUs
    credited_s: float = 0.0  # added to its time limit
    gpus: Optional[int] = None  # that its nodes found it to hold
    gpu_util_pct: Optional[float] = None  # the mean over those GPUs and over its run
    gpu_mem_mib: Optional[float] = None  # the most that it had on them together

    @property
    def guard_frozen_s(self) -> float:
        """The part of `frozen_s` in which the run was not held."""
        return max(round(self.frozen_s - self.held_s, 2), 0)


class Ending(enum.Enum):
    """Why a run ended. Where parts of a run differ, the later member wins."""

    UNKNOWN = "unknown"
    COMPLETED = "completed"
    FAILED = "failed"
    SIGNALLED = "signalled"
    WALLTIME = "walltime"
    SCHEDULER_LIMIT = "scheduler_limit"
    NODE_FULL = "node_full"
    CEILING = "ceiling"

    @property
    def for_memory(self) -> bool:
        return self in (Ending.SCHEDULER_LIMIT, Ending.NODE_FULL, Ending.CEILING)


class SchedulerLimits(enum.Enum):
    """What the sidecar found of Slurm's own memory limits on a job's cgroup."""

    NONE = "none"
    CHANGEABLE = "changeable"
    FIXED = "fixed"  # the sidecar may not write them


@dataclass(frozen=True)
class Action:
    """Something that the sidecar did to the job."""

    at_s: float
    kind: str
    detail: str


@dataclass(frozen=True)
class Origin:
    """Where an imported run came from, and what a decision would have recorded. Its demand is a scheduler's peak."""

    format: str
    label: str
    submitted: float
    queue: Optional[str] = None
    project: Optional[str] = None
    user: Optional[str] = None  # the name, if it has no account here


@dataclass(frozen=True)
class Run:
    """A finished job. A sidecar reports the part that it saw; the store adds up parts with the same `id`."""

    id: str
    part: str
    uid: int
    scheduler: str
    job_id: str
    hosts: tuple[str, ...]
    server_type: str
    started: float
    ended: float
    usage: Usage
    ending: Ending
    job_aliases: tuple[str, ...] = ()
    expected_hosts: int = 1
    leads: bool = True  # this part ran the job's own command, and not only steps of it
    decision_id: Optional[str] = None
    signature: Optional[str] = None  # None with no valid tag
    requested: Optional[Resources] = None
    granted: Optional[Resources] = None
    ceiling_mib: Optional[int] = None
    cgroup: Optional[str] = None
    gaps: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()  # why some usage is None
    actions: tuple[Action, ...] = ()
    timeline: tuple[tuple[float, int], ...] = ()  # (seconds, MiB) for each step of a curve never below the samples
    resident_cap_mib: Optional[int] = None
    crowded: bool = False  # neighbours may have added to its delays
    input_mib: Optional[float] = None  # of the files that its command named
    imported: Optional[Origin] = None
    reruns: Optional[Reruns] = None
    scheduler_limits: SchedulerLimits = SchedulerLimits.NONE
    cpu_profile: tuple[tuple[float, float], ...] = ()  # (busy or waiting CPUs, seconds spent so), by rising CPUs
    own_cpus: Optional[int] = None  # what it would have had without `cpus: predicted`; None under any other policy
    relatives: Relatives = Relatives()
    reservations: tuple[tuple[float, int], ...] = ()  # (seconds, MiB) for each change to `granted` while it ran
    swap_tier: Optional[str] = None  # of its node; None with no swap, or if unrecorded
    swap_s_per_mib: Optional[float] = None  # what a MiB to or from swap has cost the jobs of its node
    attempt: Optional[int] = None  # of its walltime plan, from 0
    goes_on: bool = False  # that plan ended it, and has a further attempt
    project: Optional[str] = None  # as the scheduler told the job, so with the user's default
    untagged: Optional[Resources] = None  # of a job with no valid tag: what the scheduler gave it on its first host
    cpu_timeline: Curve = ()  # its busy CPUs
    gpu_timeline: Curve = ()  # the mean utilisation of its GPUs, in percent

    @property
    def listed_id(self) -> str:
        """The id by which the scheduler lists it: for an element of a Slurm array, that is not its own number."""
        return next((alias for alias in self.job_aliases if "_" in alias), self.job_id)

    @property
    def was_sent_back(self) -> bool:
        """Whether its node requeued it with its own request."""
        return any(action.kind == SENT_BACK for action in self.actions)

    @property
    def incomplete(self) -> tuple[str, ...]:
        """Why the figures may be too low. Empty for a run that was seen whole."""
        if len(self.hosts) < self.expected_hosts:
            return (*self.gaps, f"seen on {len(self.hosts)} of its {self.expected_hosts} hosts")
        return self.gaps


@dataclass(frozen=True)
class StillRunning:
    """A long job so far, as the run that it would be if it were cancelled now. It teaches until the real run comes."""

    run: Run


@dataclass(frozen=True)
class KilledRun:
    """A run that was killed for memory, or ran out of a planned walltime, as the steward hears of it."""

    ended: float
    uid: int
    job_id: str
    decision_id: str
    ending: Ending
    job_aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pin:
    """A user's fixed reservation for a signature."""

    time: float
    uid: int
    signature: str
    reservation_mib: Optional[int]  # None removes the pin


@dataclass(frozen=True)
class Forget:
    """A user's wish to have a signature learned anew from this time on."""

    time: float
    uid: int
    signature: str


@dataclass(frozen=True)
class Fault:
    """How often something went wrong on a host. `jobcore.service.faults` lists the kinds."""

    time: float
    host: str
    kind: str
    count: int = 1

    @classmethod
    def here(cls, kind: str, count: int = 1) -> Fault:
        """Return a fault of this kind on this machine, at the present time."""
        return cls(time.time(), os.uname().nodename, kind, count)


@dataclass(frozen=True)
class Tuned:
    """What a search found, with the behaviour of the jobs for which it holds."""

    time: float
    uid: int
    signature: str
    server_type: str
    reservation_mib: int
    parallelism: int
    demand_mib: float
    slowdown: float = 0.0
    capped: bool = False
    hot_mib: Optional[float] = None
    cpu_s: Optional[float] = None
    elapsed_s: Optional[float] = None  # with all its memory
    swap_tier: Optional[str] = None


@dataclass(frozen=True)
class NodeState:
    """A node's report of whether jobs can swap on it, and whether it can protect lowered jobs."""

    time: float
    host: str
    server_type: str
    lack: Optional[str] = None  # why no job may go below its demand there
    swap_tier: Optional[str] = None
    no_lending: Optional[str] = None  # why a lowered job would not be safe there
    no_credit: Optional[str] = None  # why no time can be added to a job there


class TypeReport(NamedTuple):
    """What the nodes of one server type report, taken together. Each reason names a node."""

    server_type: str
    no_swap: Optional[str] = None  # why no job may go below its demand
    no_lending: Optional[str] = None  # as `HOST: REASON`, like the next
    no_credit: Optional[str] = None


Reports = tuple[TypeReport, ...]
Record = Union[DecisionRecord, Run, StillRunning, Pin, Forget, Fault, Tuned, NodeState]
