"""Reduces a run to its tally: the numbers that a report adds up, so that no report has to decode the run.

The store keeps each run's tally. A change to what this package computes therefore needs a step in
`jobcache.store.schema` that puts every run into the table `untallied`.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Optional

from jobcache.accounting.charges import Charge, charge_of, last_reservation
from jobcache.accounting.harm import harm_of
from jobcache.accounting.reasons import Reason, why_not_lowered
from jobcache.learning.samples import GOOD, KILLED, is_usable, need_mib, outcome_of_run
from jobcore.bounds import MOST_COUNT, MOST_MIB
from jobcore.masking import encodable
from jobcore.records import OPTED_OUT, DecisionRecord, Ending, Run, Source
from jobcore.resources import UNKNOWN, Amount, number

_IDLE_CPUS = 0.05  # a job with less work than this does nothing with its licences
_LISTED = frozenset({"harmed", "outgrew_request", "undersized", "sent_back", "changed_by_owner"})


class Accounted(NamedTuple):
    """An attempt of a job as LSF's accounting has it, after any bmod."""

    ended: float
    reservation_mib: Amount
    project: Optional[str]


class Group(NamedTuple):
    """All that a report tells runs apart by. Runs that agree in this are added up together."""

    uid: int
    signature: str
    label: str = ""
    project: str = ""
    queue: str = ""
    scheduler: str = ""
    server_type: str = ""
    reason: str = ""  # why it was not lowered, as the key and the text of a Reason; empty if it was
    reason_text: str = ""
    licences: str = ""  # as JSON; empty for none
    traits: str = ""  # the words of `_traits`, each between spaces


class Addends(NamedTuple):
    """The figures of a run whose sums do not depend on the report's options."""

    jobs: int = 0
    wall_hours: float = 0
    cpu_hours: float = 0
    gib_hours: float = 0
    asked_cpu_hours: float = 0
    asked_gib_hours: float = 0
    # These are only of a run that asked for memory, and whose demand was measured.
    memory_jobs: int = 0
    asked_gibh: float = 0
    granted_gibh: float = 0
    demand_gibh: float = 0
    hot_gibh: float = 0
    sampled_gibh: float = 0  # its demand, if its hot set is known
    saved_gibh: float = 0
    above_gibh: float = 0
    shadow_gibh: float = 0
    held_s: float = 0
    shared_s: float = 0
    credited_s: float = 0
    elapsed_s: float = 0  # if its delays were measured
    stalled_s: float = 0
    # Each measured amount is 0 where the use is unknown, which therefore counts as neither used nor idle.
    measured_cpu_hours: float = 0
    used_cpu_hours: float = 0
    gpu_hours: float = 0
    measured_gpu_hours: float = 0
    used_gpu_hours: float = 0
    measured_licence_hours: float = 0  # for each licence that it held
    idle_licence_hours: float = 0
    waits: int = 0  # 1 if it is known when it was submitted
    wait_s: float = 0


class Holdings(NamedTuple):
    """What a run held in one reservation period. Node-hours are made of this once the node's size is known."""

    host: str
    whole_nodes: Optional[int]  # of an exclusive job
    hours: float
    cpus: int
    reserved_mib: int
    kept_cpus: float
    kept_mib: float
    gpus: int
    asked_cpus: int
    asked_mib: int
    asked_gpus: int
    # The rest are of the whole run, and only in its first period.
    asked_hours: float = 0
    used_cpus: float = 0
    used_mib: float = 0
    used_gpus: float = 0
    shadow_hours: Optional[float] = None  # with the rules in shadow mode enforced
    shadow_cpus: Optional[float] = None
    shadow_mib: Optional[float] = None


class Details(NamedTuple):
    """What lists of single jobs and the advice need."""

    job_id: Optional[str] = None
    started: Optional[float] = None
    last_mib: Optional[int] = None  # the last reservation that jobfit gave it
    need_mib: Optional[float] = None  # what a request has to cover
    ran_s: Optional[float] = None
    asked_mib_s: Optional[float] = None
    gpu_util_pct: Optional[float] = None
    gpu_mem_mib: Optional[float] = None
    overrun: Optional[float] = None  # of an undersized run: its demand over its last reservation
    listing: Optional[str] = None  # as JSON, for a run with a trait in _LISTED


class Tally(NamedTuple):
    """A run's group, and a row for each of its reservation periods, with the values of COLUMNS."""

    group: Group
    rows: list[tuple[Any, ...]]


COLUMNS = (*Addends._fields, *Holdings._fields, *Details._fields)


def tally_of(run: Run, decision: Optional[DecisionRecord], accounted: Optional[Accounted] = None) -> Tally:
    """Return the tally of a measured run, which must be within `jobcore.bounds`."""
    charge = charge_of(run, decision, accounted.reservation_mib if accounted else UNKNOWN)
    has_memory = bool(charge.asked_mib and run.usage.demand_mib is not None and (run.requested or decision))
    enforced = charge.under(decision.shadow.granted) if decision and decision.shadow and not decision.control else None
    short_mib = _demand_if_undersized(charge, decision) if has_memory else None
    reason = Reason("", "") if charge.is_lowered else why_not_lowered(charge, decision)
    traits = sorted(_traits(charge, decision, enforced, is_undersized=short_mib is not None))
    projects = (record.project for record in (accounted, run, decision) if record and record.project)
    group = Group(
        uid=run.uid,
        signature=run.signature or "",
        label=encodable(decision.label) if decision else "",
        project=encodable(next(projects, "")),
        queue=encodable(decision.queue or "") if decision else "",
        scheduler=encodable(run.scheduler),
        server_type=encodable(run.server_type),
        reason=reason.key,
        reason_text=encodable(reason.text),
        licences=json.dumps(decision.licences) if decision and decision.licences else "",
        traits=f" {' '.join(traits)} ",
    )
    first, *later = _holdings(charge, enforced)
    details = _details(charge, short_mib, is_listed=not _LISTED.isdisjoint(traits))
    rows = [(*_addends(charge, decision, enforced, has_memory=has_memory), *first, *details)]
    return Tally(group, rows + [(*Addends(), *holdings, *Details()) for holdings in later])


def _traits(
    charge: Charge, decision: Optional[DecisionRecord], enforced: Optional[Charge], *, is_undersized: bool
) -> Iterator[str]:
    """Yield the words for what is true of a run. A report counts the runs that have each."""
    run, usage, outcome = charge.run, charge.run.usage, outcome_of_run(charge.run)
    demand_mib = usage.demand_mib or 0
    is_sized = decision and decision.mode == "enforce" and decision.context and decision.context.resizable
    yield from {action.kind for action in run.actions} & {"resized", "requeued"}
    yield from (
        word
        for word, is_true in (
            ("lowered", charge.is_lowered),
            ("followed", charge.was_followed),
            ("frozen", usage.guard_frozen_s),
            ("held", usage.held_s > 0),
            ("sent_back", run.was_sent_back),
            ("changed_by_owner", charge.changed_by_owner),
            ("killed_for_memory", run.ending.for_memory),
            ("outgrew_request", run.ending.for_memory and not charge.was_killed_by_jobfit),
            ("harmed", harm_of(charge)),
            ("undersized", is_undersized),
            ("undersized_if_enforced", enforced and enforced.most_mib < demand_mib <= charge.most_mib),
            ("shadowed", enforced),
            ("control", decision and decision.control),
            ("enforced", decision and is_sized and not decision.control),  # it could have been drawn for control
            ("below_demand", run.granted and (run.granted.memory_mib or math.inf) < demand_mib),
            ("delay_measured", charge.stall_s is not None),
            ("gpus", charge.gpus),
            # The command of any other run says too little of its needs, as a shell's does.
            ("advisable", decision and decision.why_no_signature in (None, OPTED_OUT)),
            ("good", outcome == GOOD),
            ("lacked_memory", outcome == KILLED),
            ("out_of_time", run.ending is Ending.WALLTIME),
        )
        if is_true
    )


def _addends(
    charge: Charge, decision: Optional[DecisionRecord], enforced: Optional[Charge], *, has_memory: bool
) -> Addends:
    run, usage, hours = charge.run, charge.run.usage, charge.hours
    reserved_gibh, kept_gibh, asked_gibh = charge.reserved_gibh, charge.kept_gibh, charge.asked_mib / 1024 * hours
    demand_gibh = (usage.demand_mib or 0) / 1024 * hours if has_memory else 0
    is_sampled = has_memory and usage.hot_mib is not None
    used_cpus, stalled_s = _used_cpus(charge), charge.stall_s
    measured_gpus, idle_gpus = _gpu_use(charge)
    idle_hours = _idle_hours(charge) if decision and decision.licences else None
    return Addends(
        jobs=1,
        wall_hours=hours,
        cpu_hours=charge.cpus * hours,
        gib_hours=reserved_gibh,
        asked_cpu_hours=charge.asked_cpus * hours,
        asked_gib_hours=asked_gibh,
        memory_jobs=has_memory,
        asked_gibh=asked_gibh if has_memory else 0,
        granted_gibh=reserved_gibh if has_memory else 0,
        demand_gibh=demand_gibh,
        hot_gibh=(usage.hot_mib or 0) / 1024 * hours if is_sampled else 0,
        sampled_gibh=demand_gibh if is_sampled else 0,
        saved_gibh=charge.asked_mib * charge.asked_hours / 1024 - kept_gibh if has_memory else 0,
        above_gibh=kept_gibh - reserved_gibh if has_memory else 0,
        shadow_gibh=kept_gibh - enforced.kept_gibh if enforced and charge.asked_mib else 0,
        held_s=usage.held_s,
        shared_s=usage.shared_s,
        credited_s=usage.credited_s,
        elapsed_s=0 if stalled_s is None else usage.elapsed_s or 0,
        stalled_s=stalled_s or 0,
        measured_cpu_hours=0 if used_cpus is None else charge.asked_cpus * charge.asked_hours,
        used_cpu_hours=min(used_cpus or 0, charge.asked_cpus) * charge.asked_hours,
        gpu_hours=charge.gpus * hours,
        measured_gpu_hours=measured_gpus * hours,
        used_gpu_hours=(measured_gpus - idle_gpus) * hours,
        measured_licence_hours=0 if idle_hours is None else hours,
        idle_licence_hours=idle_hours or 0,
        waits=decision is not None,
        wait_s=max(run.started - decision.time, 0) if decision else 0,
    )


def _used_cpus(charge: Charge) -> Optional[float]:
    """Return the mean number of CPUs that a run would have kept busy at its own request, or None if unknown."""
    run = charge.run
    if run.usage.cpu_s is None or run.incomplete or charge.asked_hours * 3600 < 0.001:
        return None
    return run.usage.cpu_s / 3600 / charge.asked_hours


def _gpu_use(charge: Charge) -> tuple[int, float]:
    """Return how many of a run's GPUs were measured, and how many of those were idle on average."""
    usage = charge.run.usage
    if usage.gpu_util_pct is None:
        return 0, 0
    measured = usage.gpus or charge.gpus  # fewer than it held, if some of its hosts were not seen
    return measured, measured * max(100 - usage.gpu_util_pct, 0) / 100


def _idle_hours(charge: Charge) -> Optional[float]:
    """Return the hours in which a run had no work for any CPU, or None if that is unknown."""
    run = charge.run
    if run.incomplete:
        return None
    if run.cpu_profile:
        idle_s = sum([seconds for cpus, seconds in run.cpu_profile if cpus < _IDLE_CPUS])
        return min(idle_s / 3600, charge.hours)
    used_cpus = _used_cpus(charge)
    return charge.hours if used_cpus is not None and used_cpus < _IDLE_CPUS else None


def _holdings(charge: Charge, enforced: Optional[Charge]) -> Iterator[Holdings]:
    run, usage = charge.run, charge.run.usage
    host, whole_nodes = encodable("".join(run.hosts[:1])), run.expected_hosts if charge.whole_nodes else None
    # What was not measured counts as used, and an exclusive job may have used all of its nodes.
    all_cpus, all_mib = (MOST_COUNT, MOST_MIB) if whole_nodes else (charge.asked_cpus, charge.asked_mib)
    used_cpus = _used_cpus(charge)
    _, idle_gpus = _gpu_use(charge)
    of_run = (
        charge.asked_hours,
        all_cpus if used_cpus is None else used_cpus,
        all_mib if usage.demand_mib is None or run.incomplete else usage.demand_mib,
        charge.gpus - idle_gpus,
        *((enforced.periods[0].hours, enforced.kept_cpus, enforced.periods[0].kept_mib) if enforced else ()),
    )
    for index, period in enumerate(charge.periods):
        held = (charge.cpus, period.reserved_mib, charge.kept_cpus, period.kept_mib, charge.gpus)
        asked = (charge.asked_cpus, charge.asked_mib, charge.asked_gpus)
        yield Holdings(host, whole_nodes, period.hours, *held, *asked, *(() if index else of_run))


def _demand_if_undersized(charge: Charge, decision: Optional[DecisionRecord]) -> Optional[float]:
    """Return the demand that a lowered run's last reservation did not cover, or None if it was not undersized."""
    run = charge.run
    granted_mib, demand_mib = charge.periods[-1].reserved_mib, run.usage.demand_mib or 0
    if run.reservations:  # what counts is whether its last reservation covered the rest of its run
        later = [mib for at_s, mib in run.timeline if at_s >= run.reservations[-1][0]]
        demand_mib = max(later, default=min(demand_mib, granted_mib))
    if charge.has_less_memory and run.ending.for_memory:
        return demand_mib
    if granted_mib >= min(demand_mib, charge.asked_mib) or not is_usable(run):
        return None
    origins = {change.source for change in decision.outcome.changes} if decision else set()
    return None if origins & {Source.OPTIMAL, Source.PROBED} else demand_mib


def _details(charge: Charge, short_mib: Optional[float], *, is_listed: bool) -> Details:
    run, usage = charge.run, charge.run.usage
    ran_s, asked_mib = usage.elapsed_s or 0, run.requested.memory_mib if run.requested else None
    return Details(
        job_id=encodable(run.listed_id),
        started=run.started,
        last_mib=number(last_reservation(run, charge.granted)),
        # Each of a job's hosts gets the same share of a request, those that were not seen too.
        need_mib=need_mib(run) * max(run.expected_hosts / max(len(run.hosts), 1), 1),
        ran_s=ran_s,
        asked_mib_s=(asked_mib or 0) * ran_s,
        gpu_util_pct=usage.gpu_util_pct,
        gpu_mem_mib=usage.gpu_mem_mib,
        overrun=None if short_mib is None else short_mib / max(charge.periods[-1].reserved_mib, 1),
        listing=json.dumps(_listing(charge, short_mib)) if is_listed else None,
    )


def _listing(charge: Charge, short_mib: Optional[float]) -> dict[str, Any]:
    run, harm = charge.run, harm_of(charge)
    return {
        "row": {
            "asked_cpus": charge.asked_cpus,
            "granted_cpus": charge.cpus,
            "asked_mib": charge.asked_mib or None,
            "granted_mib": charge.periods[-1].reserved_mib or None,
            "demand_mib": run.usage.demand_mib,
            "ending": run.ending.value,
            "ended": run.ended,
        },
        "harmed": harm and {"harm": harm.key, "what": harm.text},
        "undersized": {"demand_mib": short_mib},
        "decision_id": run.decision_id,
    }
