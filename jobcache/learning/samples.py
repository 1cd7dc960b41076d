"""Reduces a run to the sample that the estimates are made from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Optional

from jobcache.learning import cpu_profile, phases
from jobcore.records import Ending, Run, SchedulerLimits
from jobcore.resources import number
from jobcore.schedulers.traits import traits_of

GOOD, KILLED, FAILED, VOID, STOPPED = range(5)
SHORTEST_S = 60  # a run that ends badly sooner may not have got to its work
WINDOW = 20  # the runs that show how the job behaves now


class Sample(NamedTuple):
    """What the predictor needs of a run. The store keeps it as a JSON array, so fields are only ever added."""

    outcome: int  # see `outcome_of`
    demand_mib: float
    started: float
    ended: float
    elapsed_s: float
    asked_mib: Optional[int]
    cpus: Optional[int]
    saw_less: bool = False
    hot_mib: Optional[float] = None
    input_mib: Optional[float] = None
    reruns: bool = False
    given_less: bool = False  # less memory or fewer CPUs than it asked for, or a resident cap
    steps: Optional[bool] = None  # not read, and kept for the places of the later fields
    scheduler_limits: str = SchedulerLimits.NONE.value
    variant: Optional[str] = None
    cpu_use: Optional[float] = None  # the mean number of its own CPUs that it had work for; None with no profile
    cpu_extras: Sequence[float] = ()  # see `cpu_profile.extra_times`
    fewer_cpus: Optional[int] = None  # not read either
    after_peak_mib: Optional[float] = None  # see `phases.after_peak_mib`
    growth_mib_s: Optional[float] = None  # see `phases.late_growth_mib_s`; set only for a run with a hot set
    swap_tier: Optional[str] = None
    swap_s_per_mib: Optional[float] = None
    shared_s: float = 0.0  # of elapsed_s, lost to sharing CPUs
    is_whole: bool = False  # all of it was measured. Only read for a run that ended badly
    hindered: bool = False  # see `_was_hindered`
    walltime_s: Optional[int] = None  # that it asked for

    @property
    def has_worked(self) -> bool:
        """Return whether it was measured whole and, if it ended badly, lasted long enough to have got to its work."""
        if self.outcome in (FAILED, STOPPED):
            return self.is_whole and self.elapsed_s >= SHORTEST_S
        return self.outcome == GOOD

    @property
    def counts(self) -> bool:
        """Return whether it counts as a run of its signature. One that failed may always fail before its peak."""
        return self.outcome != FAILED and self.has_worked

    @property
    def unshared_s(self) -> float:
        """Return the seconds that the run would have taken with all its CPUs to itself."""
        return self.elapsed_s - self.shared_s if self.elapsed_s >= self.shared_s else 0

    @property
    def is_anchor(self) -> bool:
        """Return whether this is a good run that saw its whole request, and so cannot have shrunk to fit."""
        return self.outcome == GOOD and not self.saw_less


def is_usable(run: Run) -> bool:
    """Return whether the run shows all that the job needed: it is known to have completed, and was measured whole."""
    return run.ending is Ending.COMPLETED and _is_whole(run)


def _is_whole(run: Run) -> bool:
    """Return whether all of a run was measured. One of which only steps were seen, and not its command, was not."""
    is_measured = run.leads and not run.incomplete and run.usage.demand_mib is not None
    return is_measured and not (run.was_sent_back or run.goes_on)


def unshared_s(run: Run) -> float:
    """Return the seconds that the run would have taken with all its CPUs to itself, and never held."""
    return max((run.usage.elapsed_s or 0) - run.usage.shared_s, 0)


def unshared_profile(run: Run) -> cpu_profile.Profile:
    """Return the CPU profile that the run would have shown with all its CPUs to itself."""
    reserved = fewer_cpus(run)
    if not (reserved and run.own_cpus):
        return run.cpu_profile
    return cpu_profile.without_sharing(run.cpu_profile, reserved, run.own_cpus, run.usage.shared_s)


def saw_less(run: Run) -> bool:
    """Return whether the job could have sized itself from a lowered value: Slurm always shows it in `ulimit -m`."""
    if not traits_of(run.scheduler).tells_reservation or run.requested is None or run.granted is None:
        return False
    return (run.granted.memory_mib or 0) < (run.requested.memory_mib or 0)


def fewer_cpus(run: Run) -> Optional[int]:
    """Return the run's CPUs if `cpus: predicted` took some away, and otherwise None."""
    granted = number(run.granted.cpus) if run.granted else None
    return granted if granted and granted < (run.own_cpus or 0) else None


def was_given_less(run: Run) -> bool:
    """Return whether the run got less memory or fewer CPUs than it asked for, or ran under a resident cap."""
    if run.requested is None or run.granted is None:
        return False
    less_memory = 0 < (run.granted.memory_mib or 0) < (run.requested.memory_mib or 0)
    less_memory |= any(mib < (run.requested.memory_mib or 0) for _, mib in run.reservations)
    return less_memory or run.resident_cap_mib is not None or fewer_cpus(run) is not None


def need_mib(run: Run) -> float:
    """Return the MiB that a reservation has to cover: the demand, and the mapped files that the job keeps using.

    A scheduler divides a reservation evenly among hosts, so each host counts as much as the fullest.
    """
    usage = run.usage
    return max(usage.demand_mib or 0, (usage.host_demand_mib or 0) * len(run.hosts)) + (usage.mapped_mib or 0)


def outcome_of(ending: Ending, *, whole: bool) -> int:
    """Classify a run. `whole` says that all of it was measured.

    GOOD ended well, KILLED for lack of memory, FAILED by its own exit status, and STOPPED by a signal or its time
    limit. VOID may have ended well, but was not seen whole.
    """
    if ending in (Ending.COMPLETED, Ending.UNKNOWN):
        return GOOD if whole and ending is Ending.COMPLETED else VOID
    if ending.for_memory:
        return KILLED
    return FAILED if ending is Ending.FAILED else STOPPED


def outcome_of_run(run: Run) -> int:
    """Classify a measured run. One that was sent back shows a lower bound, if it had outgrown its reservation."""
    if not run.was_sent_back:
        return outcome_of(run.ending, whole=is_usable(run))
    reservations = [run.granted.memory_mib if run.granted else None, *[mib for _, mib in run.reservations]]
    return KILLED if need_mib(run) > (reservations[-1] or math.inf) else VOID


def _was_hindered(run: Run) -> bool:
    """Return whether the job was stopped or capped, or lost more time to sharing CPUs than it got back."""
    usage = run.usage
    is_uncredited = run.ending is Ending.WALLTIME and usage.shared_s > usage.credited_s + SHORTEST_S
    return usage.frozen_s > 0 or run.resident_cap_mib is not None or is_uncredited


def sample_of(run: Run) -> Sample:
    usage, asked = run.usage, run.requested
    had = run.granted or asked  # an imported run has no grant
    own = run.own_cpus or (number(had.cpus) if had else None) or 1
    profile = unshared_profile(run)
    after_peak = phases.after_peak_mib(run.timeline, usage.elapsed_s or 0) if len(run.hosts) == 1 else None
    return Sample(
        outcome=outcome_of_run(run),
        demand_mib=need_mib(run),
        started=run.started,
        ended=run.ended,
        elapsed_s=usage.elapsed_s or 0,
        asked_mib=asked.memory_mib if asked else None,
        cpus=(number(asked.cpus) or 1) if asked else None,
        saw_less=saw_less(run),
        hot_mib=usage.hot_mib,
        input_mib=run.input_mib,
        reruns=run.reruns is not None,
        given_less=was_given_less(run),
        scheduler_limits=run.scheduler_limits.value,
        variant=run.relatives.variant,
        cpu_use=cpu_profile.mean_use(profile, own),
        cpu_extras=cpu_profile.extra_times(profile, own, own),
        after_peak_mib=None if after_peak is None else after_peak + (usage.mapped_mib or 0),
        growth_mib_s=phases.late_growth_mib_s(run.timeline, usage.elapsed_s or 0) if usage.hot_mib else None,
        swap_tier=run.swap_tier,
        swap_s_per_mib=run.swap_s_per_mib,
        shared_s=usage.shared_s,
        is_whole=_is_whole(run),
        hindered=_was_hindered(run),
        walltime_s=number(asked.walltime_s) if asked else None,
    )
