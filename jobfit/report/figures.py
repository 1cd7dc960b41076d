"""Adds up the measured runs of a period. Every form of the report shows these same figures."""

from __future__ import annotations

import collections
import heapq
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Optional

from esub.submitters import submitter_of
from jobcache.learning.r_opt import stall_s
from jobcache.learning.samples import is_usable
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.records import DecisionRecord, Fault, Run, Source, Usage
from jobcore.resources import UNKNOWN
from jobcore.service.faults import by_teller
from jobcore.site.model import Site
from jobfit.logs.stored import CONTROL, ENFORCED, group_of, user_of
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.report import sources
from jobfit.report.advice import Adviser
from jobfit.report.charges import BY_OWNER, WAS_SENT_BACK, Charge, Reason, charge_of, harm_of, why_not_lowered
from jobfit.report.cluster import ClusterFacts

_MAX_KINDS = 100_000
_COUNTS = (
    *("jobs", "lowered", "resized", "undersized", "undersized_if_enforced", "killed_for_memory", "outgrew_request"),
    *("requeued", "followed", "frozen", "unpriced", "on_default_node", "without_request_or_demand", "imported"),
    *("held", "sent_back"),
)


@dataclass
class Memory:
    """GiB-hours, of the jobs that asked for memory and whose demand was measured."""

    jobs: int = 0
    asked_gibh: float = 0.0
    granted_gibh: float = 0.0
    demand_gibh: float = 0.0
    hot_gibh: float = 0.0
    sampled_gibh: float = 0.0  # the demand of the jobs whose hot set is known

    def add(self, run: Run, asked_mib: int, granted_mib: float) -> None:
        gibh, usage = (run.ended - run.started) / 3600 / 1024, run.usage
        self.jobs += 1
        self.asked_gibh += asked_mib * gibh
        self.granted_gibh += granted_mib * gibh
        self.demand_gibh += (usage.demand_mib or 0) * gibh
        if usage.hot_mib is not None:
            self.hot_gibh += usage.hot_mib * gibh
            self.sampled_gibh += (usage.demand_mib or 0) * gibh

    @property
    def unused_gibh(self) -> float:
        return self.asked_gibh - self.demand_gibh

    def to_json(self) -> Json:
        """Return the sums, with the hot set of all jobs estimated from the jobs that were sampled."""
        hot = self.demand_gibh * self.hot_gibh / self.sampled_gibh if self.sampled_gibh else None
        return {**vars(self), "hot_gibh": hot}


@dataclass
class Mean:
    """A running mean, with its standard error."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        step = value - self.mean
        self.mean += step / self.count
        self.squares += step * (value - self.mean)

    @property
    def error(self) -> Optional[float]:
        return math.sqrt(self.squares / (self.count - 1) / self.count) if self.count > 1 else None


@dataclass
class Arm:
    """The control group, or the jobs that could have been drawn for it and were not."""

    reserved_gibh: Mean = field(default_factory=Mean)
    cost: Mean = field(default_factory=Mean)
    wait_s: Mean = field(default_factory=Mean)
    killed: int = 0
    node_hours: Mean = field(default_factory=Mean)

    def to_json(self) -> Json:
        means = {name: mean for name, mean in vars(self).items() if isinstance(mean, Mean)}
        return {
            "jobs": self.wait_s.count,
            "killed": self.killed,
            **{name: mean.mean if mean.count else None for name, mean in means.items()},
            **{f"{name}_error": mean.error for name, mean in means.items()},
        }


@dataclass
class Delay:
    """How long a server type's jobs waited for memory."""

    jobs: int = 0
    measured: int = 0
    below_demand: int = 0
    elapsed_s: float = 0.0
    stalled_s: float = 0.0


@dataclass
class Account:
    """One user's and project's totals. A unit is one CPU with its memory, as on SARA's Teras."""

    jobs: int = 0
    wall_hours: float = 0.0
    cpu_hours: float = 0.0
    gib_hours: float = 0.0
    unit_hours: float = 0.0
    asked_unit_hours: float = 0.0
    asked_cpu_hours: float = 0.0
    asked_gib_hours: float = 0.0
    node_hours: float = 0.0
    asked_node_hours: float = 0.0


@dataclass
class Share:
    """A number of jobs, and the node-hours that they took."""

    jobs: int = 0
    node_hours: float = 0.0

    def add(self, node_hours: float) -> None:
        self.jobs += 1
        self.node_hours += node_hours


@dataclass
class LostTime:
    """The time that jobs lost to holding and to sharing CPUs, and the time that was added to their limits."""

    held_s: float = 0.0
    longest_held_s: float = 0.0  # of one job
    shared_s: float = 0.0
    credited_s: float = 0.0

    def add(self, usage: Usage) -> None:
        self.held_s += usage.held_s
        self.longest_held_s = max(self.longest_held_s, usage.held_s)
        self.shared_s += usage.shared_s
        self.credited_s += usage.credited_s


def _row(charge: Charge, decision: Optional[DecisionRecord]) -> Json:
    run = charge.run
    return {
        "job_id": run.listed_id,
        "user": user_of(run),
        "label": decision.label if decision else "",
        "asked_cpus": charge.asked_cpus,
        "granted_cpus": charge.cpus,
        "asked_mib": charge.asked_mib or None,
        "granted_mib": charge.periods[-1].reserved_mib or None,
        "demand_mib": run.usage.demand_mib,
        "ending": run.ending.value,
        "ended": run.ended,
    }


def _events(run: Run) -> Iterator[str]:
    """Yield the names of the counts that a run adds to."""
    yield from {action.kind for action in run.actions} & {"resized", "requeued"}
    if run.ending.for_memory:
        yield "killed_for_memory"
    if run.reservations:
        yield "followed"
    if run.usage.guard_frozen_s:
        yield "frozen"
    if run.usage.held_s > 0:
        yield "held"
    if run.was_sent_back:
        yield "sent_back"


def _highest_first(heap: list[tuple[float, int, Json]]) -> list[Json]:
    return [row for _, _, row in sorted(heap, key=lambda entry: entry[:2], reverse=True)]


class Figures:
    """Adds up runs, given one at a time to `add`. Of single runs it keeps only the harmed ones and a few top ones."""

    def __init__(self, site: Site, unit_mib: int, top: int, cluster: Optional[ClusterFacts] = None) -> None:
        self._site, self._unit_mib, self._top, self._cluster = site, unit_mib, top, cluster or ClusterFacts(site)
        self.counts: collections.Counter[str] = collections.Counter()
        self.total = Memory()
        self.hours: dict[int, Memory] = collections.defaultdict(Memory)
        self.kinds: dict[tuple[str, str, str], Memory] = collections.defaultdict(Memory)
        self.arms = {ENFORCED: Arm(), CONTROL: Arm()}
        self.delays: dict[str, Delay] = collections.defaultdict(Delay)
        self.accounts: dict[tuple[str, str], Account] = collections.defaultdict(Account)
        self.not_lowered: dict[Reason, Share] = collections.defaultdict(Share)
        self.lost_time = LostTime()
        # Runs come in no order, so only at the end is it known which of those that look changed were sent back.
        self._sent_back: set[tuple[Optional[str], str]] = set()
        self._changed: list[tuple[Optional[str], str, float]] = []
        self.asked_node_hours = self.node_hours = self.shadow_node_hours = 0.0
        self.saved_gibh = self.above_gibh = self.shadow_gibh = 0.0
        self.money: Optional[float] = None
        self._harmed: list[Json] = []
        self._undersized: list[tuple[float, int, Json]] = []
        self._outgrown: list[tuple[float, int, Json]] = []
        self.first, self.last = math.inf, -math.inf

    def add(self, job_history: JobHistory) -> None:
        run, decision = job_history.run, job_history.decision
        if run is None or run.imported:
            self.counts["imported"] += 1
            return
        self.counts["jobs"] += 1
        self.first, self.last = min(self.first, run.started), max(self.last, run.ended)
        self.counts.update(_events(run))
        self.lost_time.add(run.usage)
        if run.was_sent_back:
            self._sent_back.add((run.decision_id, run.listed_id))
        accounted, (node, is_assumed) = self._cluster.accounted(run), self._cluster.node_of(run, decision)
        charge = charge_of(run, decision, node, accounted.reservation_mib if accounted else UNKNOWN)
        if is_assumed:
            self.counts["on_default_node"] += 1
        self._add_delay(run)
        projects = (record.project for record in (accounted, run, decision) if record and record.project)
        self._add_account(charge, next(projects, ""))
        self._add_harm(charge, decision)
        self._add_node_hours(job_history, charge, self._price_of(run, is_assumed=is_assumed))
        if charge.asked_mib and run.usage.demand_mib is not None and (run.requested or decision):
            self._add_memory(charge, decision)
        else:
            self.counts["without_request_or_demand"] += 1

    def _price_of(self, run: Run, *, is_assumed: bool) -> Optional[float]:
        """Return the price of an hour of the run's node. A price says nothing of a node whose memory is a guess."""
        kind = self._site.server_type(run.server_type)
        return kind.price_per_hour if kind.memory_mib or not is_assumed else None

    def _add_delay(self, run: Run) -> None:
        delay, stalled_s = self.delays[run.server_type], stall_s(run)
        delay.jobs += 1
        if run.granted and (run.granted.memory_mib or math.inf) < (run.usage.demand_mib or 0):
            delay.below_demand += 1
        if stalled_s is not None:
            delay.measured += 1
            delay.elapsed_s += run.usage.elapsed_s or 0
            delay.stalled_s += stalled_s

    def _add_account(self, charge: Charge, project: str) -> None:
        def units(cpus: int, mib: int) -> int:
            return max(cpus, math.ceil(mib / self._unit_mib))

        account = self.accounts[user_of(charge.run), project]
        account.jobs += 1
        account.wall_hours += charge.hours
        account.cpu_hours += charge.cpus * charge.hours
        account.gib_hours += charge.reserved_gibh
        account.unit_hours += sum(units(charge.cpus, period.reserved_mib) * period.hours for period in charge.periods)
        account.asked_unit_hours += units(charge.asked_cpus, charge.asked_mib) * charge.hours
        account.asked_cpu_hours += charge.asked_cpus * charge.hours
        account.asked_gib_hours += charge.asked_mib / 1024 * charge.hours
        account.node_hours += charge.node_hours
        account.asked_node_hours += charge.asked_node_hours

    def _add_harm(self, charge: Charge, decision: Optional[DecisionRecord]) -> None:
        if harm := harm_of(charge):
            self._harmed.append({**_row(charge, decision), "harm": harm.key, "what": harm.text})
        if charge.run.ending.for_memory and not charge.was_killed_by_jobfit:
            self.counts["outgrew_request"] += 1
            self._keep_top(self._outgrown, charge.run.ended, _row(charge, decision))

    def _keep_top(self, heap: list[tuple[float, int, Json]], rank: float, row: Json) -> None:
        heapq.heappush(heap, (rank, self.counts["jobs"], row))
        if len(heap) > self._top:
            heapq.heappop(heap)

    def _add_node_hours(self, job_history: JobHistory, charge: Charge, price: Optional[float]) -> None:
        decision, group = job_history.decision, group_of(job_history)
        node_hours, asked_node_hours = charge.node_hours, charge.asked_node_hours
        self.node_hours += node_hours
        self.asked_node_hours += asked_node_hours
        if charge.is_lowered:
            self.counts["lowered"] += 1
        elif (reason := why_not_lowered(charge, decision)) is BY_OWNER:
            self._changed.append((charge.run.decision_id, charge.run.listed_id, node_hours))
        else:
            self.not_lowered[reason].add(node_hours)
        if price is None:
            self.counts["unpriced"] += 1
        else:
            self.money = (self.money or 0) + (asked_node_hours - node_hours) * price
        if decision and decision.shadow and group != CONTROL:
            self._add_shadow(charge, charge.under(decision.shadow.granted))
        if decision and group in self.arms and (decision.control or (decision.context and decision.context.resizable)):
            arm = self.arms[group or ""]
            arm.node_hours.add(node_hours)
            arm.reserved_gibh.add(charge.kept_gibh)
            arm.wait_s.add(max(charge.run.started - decision.time, 0))
            if charge.run.ending.for_memory:
                arm.killed += 1
            if price is not None:
                arm.cost.add(node_hours * price)

    def _add_shadow(self, charge: Charge, enforced: Charge) -> None:
        self.shadow_node_hours += charge.node_hours - enforced.node_hours
        if charge.asked_mib:
            self.shadow_gibh += charge.kept_gibh - enforced.kept_gibh
        if enforced.most_mib < (charge.run.usage.demand_mib or 0) <= charge.most_mib:
            self.counts["undersized_if_enforced"] += 1

    def _add_memory(self, charge: Charge, decision: Optional[DecisionRecord]) -> None:
        run, label = charge.run, decision.label if decision else ""
        mean_mib = 1024 * charge.reserved_gibh / charge.hours if charge.hours > 0 else charge.most_mib
        of_kind = self.kinds[user_of(run), run.signature or "", label]
        for memory in (self.total, self.hours[int(run.ended // 3600)], of_kind):
            memory.add(run, charge.asked_mib, mean_mib)
        if len(self.kinds) > 2 * _MAX_KINDS:
            self.kinds = collections.defaultdict(Memory, self._wasters(_MAX_KINDS))
        self.saved_gibh += charge.asked_mib * charge.asked_hours / 1024 - charge.kept_gibh
        self.above_gibh += charge.kept_gibh - charge.reserved_gibh
        granted_mib, demand_mib = charge.periods[-1].reserved_mib, run.usage.demand_mib or 0
        if run.reservations:  # what counts is whether its last reservation covered the rest of its run
            later = [mib for at_s, mib in run.timeline if at_s >= run.reservations[-1][0]]
            demand_mib = max(later, default=min(demand_mib, granted_mib))
        origins = {change.source for change in decision.outcome.changes} if decision else set()
        short = granted_mib < demand_mib and is_usable(run) and not origins & {Source.OPTIMAL, Source.PROBED}
        if (granted_mib < charge.asked_mib and short) or (charge.has_less_memory and run.ending.for_memory):
            self.counts["undersized"] += 1
            row = {**_row(charge, decision), "demand_mib": demand_mib}
            self._keep_top(self._undersized, demand_mib / max(granted_mib, 1), row)

    def _wasters(self, count: int) -> list[tuple[tuple[str, str, str], Memory]]:
        return heapq.nlargest(count, self.kinds.items(), key=lambda item: item[1].unused_gibh)

    def _against_control(self) -> Optional[Json]:
        """Return the saving, measured as the difference between the lowered jobs and the control group."""
        treated, control = self.arms[ENFORCED], self.arms[CONTROL]
        if not (treated.wait_s.count and control.wait_s.count):
            return None
        result: Json = {"enforced": treated.to_json(), "control": control.to_json()}
        for key, ours, theirs in (
            ("saved_node_hours", treated.node_hours, control.node_hours),
            ("saved_gibh", treated.reserved_gibh, control.reserved_gibh),
            ("saved_money", treated.cost, control.cost),
        ):
            result[key] = ours.count * (theirs.mean - ours.mean) if ours.count and theirs.count else None
            has_errors = ours.error is not None and theirs.error is not None
            result[f"{key}_error"] = ours.count * math.hypot(ours.error or 0, theirs.error or 0) if has_errors else None
        return result

    def _series(self) -> list[Json]:
        """Return the memory over time: by the hour for up to two days, and otherwise by the day."""
        by_hour, points = self.last - self.first <= 2 * 86400, collections.defaultdict[str, Memory](Memory)
        for hour, memory in sorted(self.hours.items()):
            point = points[time.strftime("%Y-%m-%d %H:00" if by_hour else "%Y-%m-%d", time.localtime(hour * 3600))]
            for name, value in vars(memory).items():
                vars(point)[name] += value
        return [{"when": when, **memory.to_json()} for when, memory in points.items()]

    def _reasons(self) -> list[tuple[Reason, Share]]:
        """Return the reasons why jobs were not lowered, the commonest first."""
        changed: dict[Reason, Share] = collections.defaultdict(Share)
        for decision_id, job_id, node_hours in self._changed:
            changed[WAS_SENT_BACK if (decision_id, job_id) in self._sent_back else BY_OWNER].add(node_hours)
        return sorted({**self.not_lowered, **changed}.items(), key=lambda item: (-item[1].jobs, item[0]))

    def to_json(self, faults: Collection[Fault]) -> Json:
        by_kind: collections.Counter[str] = collections.Counter()
        for fault in faults:
            by_kind[fault.kind] += fault.count
        node = self._cluster.usual_node
        return {
            "first": self.first if self.counts["jobs"] else None,
            "last": self.last if self.counts["jobs"] else None,
            "requested_node_hours": self.asked_node_hours,
            "node_hours": self.node_hours,
            "saved_node_hours": self.asked_node_hours - self.node_hours,
            "shadow_node_hours": self.shadow_node_hours,
            "node": {"cpus": node.cpus, "memory_mib": node.mib},
            "warnings": self._cluster.doubts,
            **{name: self.counts[name] for name in _COUNTS},
            **vars(self.lost_time),
            "harmed": len(self._harmed),
            "not_lowered": [
                {"reason": reason.key, "text": reason.text, **vars(share)} for reason, share in self._reasons()
            ],
            "memory": self.total.to_json(),
            "saved_gibh": self.saved_gibh,
            "above_gibh": self.above_gibh,
            "saved_money": self.money,
            "currency": self._site.currency,
            "shadow_gibh": self.shadow_gibh,
            "against_control": self._against_control(),
            "series": self._series(),
            "server_types": [
                {
                    "name": name,
                    **vars(delay),
                    "delay_share": delay.stalled_s / delay.elapsed_s if delay.elapsed_s else None,
                }
                for name, delay in sorted(self.delays.items())
            ],
            "wasters": [
                {"user": user, "signature": signature, "label": label, **memory.to_json()}
                for (user, signature, label), memory in self._wasters(self._top)
                if memory.unused_gibh > 0
            ],
            "harmed_jobs": sorted(self._harmed, key=lambda row: -row["ended"]),
            "outgrown_jobs": _highest_first(self._outgrown),
            "undersized_jobs": _highest_first(self._undersized),
            "faults": dict(by_kind.most_common()),
            "faults_by_user": by_teller(faults, lambda uid: submitter_of(uid).name),
            "unit_mib": self._unit_mib,
            "accounts": [
                {"user": user, "project": project, **vars(a)} for (user, project), a in sorted(self.accounts.items())
            ],
        }


def gather(site: Site, source: sources.Source, cluster: ClusterFacts, unit_mib: int, top: int) -> Json:
    """Return the whole report on the runs of `source`, with advice if they are one user's."""
    figures, adviser = Figures(site, unit_mib, top, cluster), Adviser(site)
    with views.progress(0, "job") as (advance, _):
        for job_history in source.job_histories:
            figures.add(job_history)
            if job_history.run and source.uid is not None:
                adviser.add(job_history.run, job_history.decision)
            advance(1)
    return {
        **figures.to_json(source.faults),
        "user": None if source.uid is None else submitter_of(source.uid).name,
        "advice": adviser.to_json(),
        "cut_short": [submitter_of(uid).name for uid in source.cut_short],
    }
