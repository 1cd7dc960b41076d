"""Works out what one run kept from other jobs, and what it would have kept at its own request.

A run takes each reservation for as long as it holds it or, if more, what it used outside swap, up to its request. It
saves nothing if jobfit did not decide on it, or if its owner changed its reservation, which on LSF lsb.acct shows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional

from jobcache.accounting.kills import Cause, cause_of_kill
from jobcache.learning.cpu_profile import stretch
from jobcache.learning.r_opt import stall_s
from jobcache.shared_fs import ledger
from jobcore.records import NOTABLE_LOSS_S, SHARES_CPUS, DecisionRecord, Ending, Run
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Amount, Resources, number

_MOST_THREADS = 8  # of a core. Slurm rounds a job up to whole cores, and its memory for each CPU with it


class ReservationPeriod(NamedTuple):
    """A part of a run with one reservation."""

    reserved_mib: int
    kept_mib: float  # with what it used above that, up to its request
    hours: float


@dataclass
class Charge:
    """One run's share of the cluster. Memory is the job's total, and 0 where it has no figure."""

    run: Run
    granted: Resources  # as it started
    asked_cpus: int
    asked_mib: int
    cpus: int
    periods: tuple[ReservationPeriod, ...]
    asked_gpus: int = 0
    gpus: int = 0
    own_ceiling_mib: int = 0
    whole_nodes: bool = False
    changed_by_owner: bool = False  # then what it held counts as what it asked for
    was_followed: bool = False

    def __post_init__(self) -> None:
        run, reserved = self.run, [period.reserved_mib for period in self.periods]
        self.hours = (run.ended - run.started) / 3600
        self.most_mib, self.has_less_memory = max(reserved), min(reserved) < self.asked_mib
        self.reserved_gibh = sum([period.reserved_mib * period.hours for period in self.periods]) / 1024
        self.kept_gibh = sum([period.kept_mib * period.hours for period in self.periods]) / 1024
        # Whether it could use more CPUs than were reserved. What that cost it is then measured.
        self.borrowed_cpus = run.usage.shared_s > 0 or SHARES_CPUS in [action.kind for action in run.actions]
        self.stall_s = stall_s(run)
        self.asked_hours = self._asked_hours()

    @property
    def is_lowered(self) -> bool:
        return self.has_less_memory or self.cpus < self.asked_cpus

    @property
    def was_confined(self) -> bool:
        """Whether the run had to make do with fewer CPUs than it asked for."""
        return self.cpus < self.asked_cpus and not self.borrowed_cpus

    @property
    def lacked_credit(self) -> bool:
        """Whether the run lost time that was not added to its limit."""
        usage = self.run.usage
        return usage.frozen_s + usage.shared_s > usage.credited_s + (NOTABLE_LOSS_S if usage.credited_s else 0)

    @property
    def was_squeezed(self) -> bool:
        """Whether jobfit may have sent some of the run's memory to swap."""
        is_over = self.most_mib < min(self.asked_mib, self.run.usage.demand_mib or 0)
        return is_over or self.run.resident_cap_mib is not None

    @property
    def was_killed_by_jobfit(self) -> bool:
        """Whether the run was killed for memory, other than for outgrowing its own request."""
        run = self.run
        cause = cause_of_kill(run.ending, run.usage.demand_mib, self.own_ceiling_mib, was_lowered=self.has_less_memory)
        return cause not in (None, Cause.OWN_REQUEST)

    @property
    def ran_out_of_time(self) -> bool:
        """Whether the run reached its walltime with less than it asked for, and had no plan that would resume it."""
        has_timed_out = self.run.ending is Ending.WALLTIME and self.run.reruns is None
        return has_timed_out and (self.was_squeezed or self.was_confined or self.lacked_credit)

    def _asked_hours(self) -> float:
        """Return how long the run would have taken at its own request, with no wait for memory, swap or CPUs.

        This is 0 for a run that jobfit lost or sent back, since its rerun does the work.
        """
        if self.was_killed_by_jobfit or self.ran_out_of_time or self.run.was_sent_back:
            return 0.0
        lost_s = self.run.usage.frozen_s + self.run.usage.shared_s
        if self.was_squeezed:
            lost_s += self.stall_s or 0
        hours = max(self.hours - lost_s / 3600, 0)
        if self.was_confined:
            hours *= stretch(self.run.cpu_profile, self.cpus, self.asked_cpus)
        return hours

    @property
    def kept_cpus(self) -> float:
        """The CPUs that it reserved or, if it borrowed more, its mean use of them."""
        if self.borrowed_cpus and self.hours > 0:
            return max(self.cpus, min((self.run.usage.cpu_s or 0) / 3600 / self.hours, self.asked_cpus))
        return self.cpus

    def under(self, granted: Resources) -> Charge:
        """Return the charge that the run would have had with other resources, such as those of shadow mode."""
        cpus, mib = number(granted.cpus) or self.cpus, _total_mib(granted, self.run) or self.most_mib
        hours = self.hours * stretch(self.run.cpu_profile, self.cpus, cpus)
        kept_mib = max(mib, min(self.run.usage.demand_mib or math.inf, self.most_mib))
        return replace(self, cpus=cpus, periods=(ReservationPeriod(mib, kept_mib, hours),))


def charge_of(run: Run, decision: Optional[DecisionRecord], last_mib: Amount = UNKNOWN) -> Charge:
    """Return what a run took. `last_mib` is its reservation in the scheduler's accounting, where that is known."""
    asked = run.requested or (decision and decision.requested) or held_without_tag(run)
    granted = run.granted or (decision and decision.outcome.granted) or asked
    was_followed = bool(run.reservations)
    by_owner = decision is not None and _was_changed_by_owner(run, decision)
    if last_mib is ABSENT:  # it had its queue's default or none, which counts as having what it asked for
        last_mib = asked.reservation_mib
    if _differs_from_accounting(run, granted, last_mib) and not run.was_sent_back:
        by_owner, granted = True, replace(granted, reservation_mib=last_mib)
        run = replace(run, reservations=())
    if by_owner:
        asked = replace(asked, reservation_mib=granted.reservation_mib)
    asked_mib = _total_mib(asked, run)
    gpus = max(number(granted.gpus) or 0, run.usage.gpus or 0)  # a job that has whole nodes may hold more
    return Charge(
        run=run,
        granted=granted,
        asked_cpus=number(asked.cpus) or number(granted.cpus) or 1,
        asked_mib=asked_mib,
        cpus=number(granted.cpus) or 1,
        periods=tuple(_periods(run, _total_mib(granted, run) or asked_mib, asked_mib)),
        asked_gpus=gpus if asked.gpus == granted.gpus else number(asked.gpus) or gpus,
        gpus=gpus,
        own_ceiling_mib=number(asked.limit_mib) or asked_mib,
        whole_nodes=granted.reservation_mib is UNLIMITED or "exclusive" in ((decision and decision.given) or ()),
        changed_by_owner=by_owner,
        was_followed=was_followed,
    )


def held_without_tag(run: Run) -> Resources:
    """Return what a job with no valid tag kept from others. Where the scheduler did not say, its use stands in."""
    each, hosts = run.untagged or Resources(), run.expected_hosts
    mib = (number(each.reservation_mib) or 0) * hosts or math.ceil(run.usage.demand_mib or 0)
    return Resources((number(each.cpus) or 1) * hosts, mib or ABSENT, hosts=hosts)


def _total_mib(resources: Resources, run: Run) -> int:
    return (resources.memory_mib or 0) * (run.expected_hosts if resources.reservation_mib is UNKNOWN else 1)


def last_reservation(run: Run, granted: Resources) -> Amount:
    """Return the last reservation that jobfit gave a run which started with `granted`."""
    return run.reservations[-1][1] if run.reservations else granted.reservation_mib


def _differs_from_accounting(run: Run, granted: Resources, last_mib: Amount) -> bool:
    """Return whether the scheduler ended up with another reservation than the last that jobfit gave the job."""
    ours = last_reservation(run, granted)
    return isinstance(ours, int) and last_mib is not UNKNOWN and last_mib != ours


def _was_changed_by_owner(run: Run, decision: DecisionRecord) -> bool:
    """Return whether the run started with a reservation that neither its decision nor the steward gave it."""
    decided = decision.outcome.granted
    mib, decided_mib = run.granted and number(run.granted.reservation_mib), number(decided.reservation_mib)
    by_steward = any(action.kind in (ledger.RESIZED, ledger.REQUEUED, ledger.RESTORED) for action in run.actions)
    if not (mib and decided_mib) or mib == decided_mib or by_steward or decision.outcome.attempt_mib:
        return False
    if decision.notation and decision.notation.reservation.per == "cpus" and mib != decision.requested.memory_mib:
        each_mib = decision.notation.reservation.each(decided_mib, decided)
        return mib not in range(decided_mib, decided_mib + _MOST_THREADS * each_mib, each_mib)
    return True


def _periods(run: Run, first_mib: int, asked_mib: int) -> Iterator[ReservationPeriod]:
    """Split a run at each change of its reservation. A run with no change counts as always at its peak."""
    whole_s = run.ended - run.started
    times = sorted([0, *(min(at_s, whole_s) for at_s, _ in run.reservations)])
    mibs = [first_mib, *(mib for _, mib in run.reservations)]
    for mib, start_s, end_s in zip(mibs, times, [*times[1:], whole_s]):
        used_mib = min(_resident_mib(run), _peak_mib(run, start_s, end_s) if run.reservations else math.inf)
        yield ReservationPeriod(mib, max(mib, min(used_mib, asked_mib)), (end_s - start_s) / 3600)


def _resident_mib(run: Run) -> float:
    """Return a run's peak demand less what it had in swap. If unknown it is infinite, so no saving is claimed."""
    usage = run.usage
    if usage.demand_mib is None:
        return math.inf
    if run.resident_cap_mib and not any(action.kind == "cap-lifted" for action in run.actions):
        return min(usage.demand_mib, run.resident_cap_mib)
    return usage.demand_mib - (usage.swapped_mib or 0) + (usage.pool_mib or 0)


def _peak_mib(run: Run, start_s: float, end_s: float) -> float:
    under_way = [mib for at_s, mib in run.timeline if at_s <= start_s][-1:]
    return max([*under_way, *(mib for at_s, mib in run.timeline if start_s < at_s < end_s)], default=math.inf)
