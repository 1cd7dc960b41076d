"""Works out what one run kept from other jobs, why it was not lowered, and any harm that it came to."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional

from esub.decision.inputs import OPTED_OUT
from jobcache.learning.cpu_profile import stretch
from jobcache.learning.r_opt import stall_s
from jobcache.shared_fs import ledger
from jobcore.cost import Holding, Node
from jobcore.records import SHARES_CPUS, DecisionRecord, Ending, Kept, Run
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Amount, Resources, number
from jobcore.units import format_seconds
from jobfit.kills import Cause, cause_of_kill
from jobfit.logs.stored import held_without_tag
from jobstarter.lending.rules import NOTABLE_LOSS_S

_MOST_THREADS = 8  # of a core. Slurm rounds a job up to whole cores, and its memory for each CPU with it
_NOTICED_SHARE, _NOTICED_S = 0.1, 1.0
_KILLS = {
    Ending.CEILING: "killed at the ceiling that the policy set",
    Ending.NODE_FULL: "killed on a full node",
    Ending.SCHEDULER_LIMIT: "killed at the scheduler's limit, within its own request",
}


class ReservationPeriod(NamedTuple):
    """A part of a run with one reservation."""

    reserved_mib: int
    kept_mib: float  # with what it used above that, up to its request
    hours: float


@dataclass(frozen=True)
class Charge:
    """One run's share of the cluster. Memory is the job's total, and 0 where it has no figure."""

    run: Run
    node: Node
    asked_cpus: int
    asked_mib: int
    cpus: int
    periods: tuple[ReservationPeriod, ...]
    own_ceiling_mib: int = 0
    whole_nodes: bool = False
    changed_by_owner: bool = False  # then what it held counts as what it asked for

    @property
    def hours(self) -> float:
        return (self.run.ended - self.run.started) / 3600

    @property
    def most_mib(self) -> int:
        return max(period.reserved_mib for period in self.periods)

    @property
    def has_less_memory(self) -> bool:
        return min(period.reserved_mib for period in self.periods) < self.asked_mib

    @property
    def is_lowered(self) -> bool:
        return self.has_less_memory or self.cpus < self.asked_cpus

    @property
    def borrowed_cpus(self) -> bool:
        """Whether the run could use more CPUs than were reserved. What that cost it is then measured."""
        return self.run.usage.shared_s > 0 or any(action.kind == SHARES_CPUS for action in self.run.actions)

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
        was_slowed = self.was_squeezed or self.was_confined or self.lacked_credit
        return self.run.ending is Ending.WALLTIME and was_slowed and self.run.reruns is None

    @property
    def asked_hours(self) -> float:
        """How long the run would have taken at its own request, with no wait for memory, swap or CPUs.

        This is 0 for a run that jobfit lost or sent back, since its rerun does the work.
        """
        if self.was_killed_by_jobfit or self.ran_out_of_time or self.run.was_sent_back:
            return 0.0
        lost_s = self.run.usage.frozen_s + self.run.usage.shared_s
        if self.was_squeezed:
            lost_s += stall_s(self.run) or 0
        hours = max(self.hours - lost_s / 3600, 0)
        if self.was_confined:
            hours *= stretch(self.run.cpu_profile, self.cpus, self.asked_cpus)
        return hours

    @property
    def reserved_gibh(self) -> float:
        return sum(period.reserved_mib * period.hours for period in self.periods) / 1024

    @property
    def kept_gibh(self) -> float:
        return sum(period.kept_mib * period.hours for period in self.periods) / 1024

    @property
    def node_hours(self) -> float:
        cpus: float = self.cpus
        if self.borrowed_cpus and self.hours > 0:
            cpus = max(cpus, min((self.run.usage.cpu_s or 0) / 3600 / self.hours, self.asked_cpus))
        return sum(self._node_hours(cpus, period.kept_mib, period.hours) for period in self.periods)

    @property
    def asked_node_hours(self) -> float:
        return self._node_hours(self.asked_cpus, self.asked_mib, self.asked_hours)

    def _node_hours(self, cpus: float, mib: float, hours: float) -> float:
        if self.whole_nodes:
            return self.run.expected_hosts * hours
        return self.node.hours(Holding(cpus, mib, hours * 3600))

    def under(self, granted: Resources) -> Charge:
        """Return the charge that the run would have had with other resources, such as those of shadow mode."""
        cpus, mib = number(granted.cpus) or self.cpus, _total_mib(granted, self.run) or self.most_mib
        hours = self.hours * stretch(self.run.cpu_profile, self.cpus, cpus)
        kept_mib = max(mib, min(self.run.usage.demand_mib or math.inf, self.most_mib))
        return replace(self, cpus=cpus, periods=(ReservationPeriod(mib, kept_mib, hours),))


def charge_of(run: Run, decision: Optional[DecisionRecord], node: Node, last_mib: Amount = UNKNOWN) -> Charge:
    """Return what a run took. `last_mib` is its reservation in the scheduler's accounting, where that is known."""
    asked = run.requested or (decision and decision.requested) or held_without_tag(run)
    granted = run.granted or (decision and decision.outcome.granted) or asked
    by_owner = decision is not None and _was_changed_by_owner(run, decision)
    if last_mib is ABSENT:  # it had its queue's default or none, which counts as having what it asked for
        last_mib = asked.reservation_mib
    if _differs_from_accounting(run, granted, last_mib) and not run.was_sent_back:
        by_owner, granted = True, replace(granted, reservation_mib=last_mib)
        run = replace(run, reservations=())
    if by_owner:
        asked = replace(asked, reservation_mib=granted.reservation_mib)
    asked_mib = _total_mib(asked, run)
    return Charge(
        run=run,
        node=node,
        asked_cpus=number(asked.cpus) or number(granted.cpus) or 1,
        asked_mib=asked_mib,
        cpus=number(granted.cpus) or 1,
        periods=tuple(_periods(run, _total_mib(granted, run) or asked_mib, asked_mib)),
        own_ceiling_mib=number(asked.limit_mib) or asked_mib,
        whole_nodes=granted.reservation_mib is UNLIMITED or "exclusive" in ((decision and decision.given) or ()),
        changed_by_owner=by_owner,
    )


def _total_mib(resources: Resources, run: Run) -> int:
    return (resources.memory_mib or 0) * (run.expected_hosts if resources.reservation_mib is UNKNOWN else 1)


def _differs_from_accounting(run: Run, granted: Resources, last_mib: Amount) -> bool:
    """Return whether the scheduler ended up with another reservation than the last that jobfit gave the job."""
    ours = run.reservations[-1][1] if run.reservations else granted.reservation_mib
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


class Harm(NamedTuple):
    """What jobfit cost a job. `key` is for programs, and `text` for people."""

    key: str
    text: str


def harm_of(charge: Charge) -> Optional[Harm]:
    """Return the worst harm that jobfit did to a run, or None. Passing a reservation is no harm in itself."""
    run = charge.run
    if charge.was_killed_by_jobfit:
        return Harm("killed", _KILLS[run.ending])
    if charge.ran_out_of_time:
        return Harm("timed_out", f"reached its walltime {' and '.join(_hindrances(charge))}")
    if run.was_sent_back and (run.usage.elapsed_s or 0) > _NOTICED_S:
        return Harm(
            "sent_back", f"sent back to the queue after {format_seconds(round(run.usage.elapsed_s or 0))} of work"
        )
    if run.usage.guard_frozen_s:
        return Harm("frozen", f"frozen for {format_seconds(round(run.usage.guard_frozen_s, 1))} on a full node")
    asked_s, lost_s = charge.asked_hours * 3600, (charge.hours - charge.asked_hours) * 3600
    if asked_s and lost_s > max(_NOTICED_SHARE * asked_s, _NOTICED_S):
        swap_s = (stall_s(run) or 0) if charge.was_squeezed else 0
        causes = {
            "held for memory": run.usage.held_s,
            "waiting for swap": swap_s,
            _fewer_cpus(charge): lost_s - run.usage.held_s - swap_s,
        }
        return Harm("slowed", f"ran {lost_s / asked_s:.0%} longer, {max(causes, key=causes.__getitem__)}")
    return None


def _hindrances(charge: Charge) -> Iterator[str]:
    if charge.was_confined:
        yield _fewer_cpus(charge)
    if charge.was_squeezed:
        yield "with less memory set aside than it used"
    if charge.lacked_credit:
        yield (
            "after a freeze on a full node"
            if charge.run.usage.guard_frozen_s
            else "after losing time that was not credited"
        )


def _fewer_cpus(charge: Charge) -> str:
    if charge.borrowed_cpus:
        return f"sharing CPUs, with {charge.cpus} reserved of the {charge.asked_cpus} that it asked for"
    return f"on fewer CPUs, {charge.cpus} of the {charge.asked_cpus} that it asked for"


class Reason(NamedTuple):
    """`key` is for programs, and `text` completes "not lowered, since"."""

    key: str
    text: str


UNSEEN = Reason("no_decision", "no decision is recorded: jobfit was off, down or sidestepped")
BY_OWNER = Reason("changed_by_owner", "its owner or an admin changed its reservation")
WAS_SENT_BACK = Reason("sent_back", "its node had sent it back with its own request")
_NOT_IN_POLICY = Reason("not_in_policy", "no rule of the policy lowers it")
_REASONS = {
    Kept.NOT_IN_POLICY: _NOT_IN_POLICY,
    Kept.POLICY_MINIMUM: _NOT_IN_POLICY,
    Kept.SCHEDULER_LIMITS: Reason("scheduler_limits", "the scheduler's own limits held it up"),
    Kept.CONTROL: Reason("control", "it was held back for the control group"),
    Kept.TOO_FEW_RUNS: Reason("too_few_runs", "its kind had too few runs"),
    Kept.AFTER_FAILURE: Reason("after_failure", "an earlier run of its kind failed or left a doubt"),
    Kept.LARGER: Reason("larger", "it was larger than the earlier runs of its kind"),
    Kept.STEPS: Reason("steps", "it might start steps, and an earlier release kept such jobs whole"),
    Kept.NO_SIDECAR: Reason("no_sidecar", "a node on which it might have landed could not have protected it"),
    Kept.NO_REQUEST: Reason("no_request", "it named no memory"),
    Kept.FREES_NOTHING: Reason("frees_nothing", "less memory would have freed no part of a node"),
    Kept.FITS: Reason("fits", "it asked for no more than it needed"),
}
# Earlier releases stored the reason only as a note, in these words.
_BY_OLD_NOTE = (
    (r"no run of this kind|good runs needed|no runs of its own", Kept.TOO_FEW_RUNS),
    (r"suspended after|given less failed|with which a run failed|must confirm it", Kept.AFTER_FAILURE),
    (r"it asks for more|its input is more", Kept.LARGER),
    (r"AllowedRAMSpace", Kept.STEPS),
    (r"no sidecar has measured|sidecar cannot raise", Kept.NO_SIDECAR),
    (r"it names no memory", Kept.NO_REQUEST),
    (r"^the request is unchanged", Kept.FITS),
)
_NO_VALUE = "no learned value: "


def why_not_lowered(charge: Charge, decision: Optional[DecisionRecord]) -> Reason:
    if charge.changed_by_owner:
        return BY_OWNER
    if any(action.kind in (ledger.RESIZED, ledger.REQUEUED, ledger.RESTORED) for action in charge.run.actions):
        return Reason("given_back", "it was given its own request back while it waited")
    if decision is None:
        return UNSEEN
    if decision.barrier:
        return Reason("opted_out" if decision.barrier == OPTED_OUT else "cannot_learn", decision.barrier)
    if decision.control:
        return _REASONS[Kept.CONTROL]
    if decision.shadow and charge.under(decision.shadow.granted).is_lowered:
        return Reason("shadow", "the rule that would lower it is in shadow mode")
    if not charge.asked_mib:
        return _REASONS[Kept.NO_REQUEST]
    if charge.most_mib > charge.asked_mib:
        return Reason("raised", "the policy gave it more")
    outcome = decision.shadow or decision.outcome
    if outcome.kept is None:
        return _by_old_notes(outcome.notes)
    return _REASONS.get(outcome.kept) or Reason(outcome.kept.value, outcome.kept_detail or "")


def _by_old_notes(notes: tuple[str, ...]) -> Reason:
    for note in notes:
        if note.startswith((_NO_VALUE, "the request is unchanged")):
            found = (_REASONS[kept] for pattern, kept in _BY_OLD_NOTE if re.search(pattern, note))
            return next(found, Reason("other", note.removeprefix(_NO_VALUE)))
    return _NOT_IN_POLICY
