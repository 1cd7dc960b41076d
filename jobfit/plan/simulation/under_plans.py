"""Splits the jobs of a trace into the attempts that their walltime plans would make of them."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from esub.decision.sizing.walltime import Attempts, in_minutes
from jobcache.learning.r_predict import HISTORY
from jobcache.learning.walltime import planning
from jobcache.learning.walltime.planning import START_S, Duration
from jobcore.records import Reruns
from jobcore.units import format_seconds
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.plan.simulation import traces
from jobfit.plan.simulation.model import NO_SIGNATURE, Schedule, Simulator, Sizing, Trace, select_sizings


class Attempt(NamedTuple):
    """One time that a job runs."""

    request_s: float
    run_s: float
    lost_s: float  # to a restart, a checkpoint, or work that is not saved


def played_out(plan: Attempts, own_s: float, work_s: float, reruns: Reruns) -> Iterator[Attempt]:
    """Yield the attempts of one job. Each ends once it has written a checkpoint, and the last finishes the job."""
    saved_s = 0.0
    for request_s, checkpoint in plan:
        restart_s = reruns.restart_s if saved_s else 0
        kept_s = request_s - restart_s
        if checkpoint:
            kept_s -= (reruns.checkpoint_s or 0) + START_S
        if work_s - saved_s <= kept_s:
            yield Attempt(request_s, restart_s + work_s - saved_s, restart_s)
            return
        kept_s, run_s = (max(kept_s, 0), request_s - START_S) if checkpoint else (0, request_s)
        yield Attempt(request_s, run_s, run_s - kept_s)
        saved_s += kept_s
    restart_s = reruns.restart_s if saved_s else 0
    yield Attempt(max(own_s, restart_s + work_s - saved_s), restart_s + work_s - saved_s, restart_s)


def _kinds(trace: Trace) -> list[Hashable]:
    """Return each job's kind, or None if it gets no plan. With no signatures, equal requests make one kind."""
    kinds = [-1] * len(trace) if trace.kinds is None else trace.kinds.tolist()
    requests = zip(*(column.tolist() for column in (trace.memory, trace.cpus, trace.gpus, trace.estimate_s)))
    return [None if kind < 0 else asked if kind == NO_SIGNATURE else kind for kind, asked in zip(kinds, requests)]


class _Collector:
    """Learns from each attempt as it ends, and plans as the real collector does."""

    def __init__(self, reruns: Reruns) -> None:
        self._reruns = reruns
        self._coming: list[tuple[float, int, Hashable, Duration]] = []
        self._durations: dict[Hashable, dict[int, Duration]] = collections.defaultdict(dict)  # by job, the oldest first
        self._plans: dict[Hashable, dict[int, Attempts]] = collections.defaultdict(dict)  # by own walltime

    def expect(self, job: int, kind: Hashable, start_s: float, attempts: Sequence[Attempt], *, is_cut: bool) -> None:
        """Note a job's attempts, to learn from each once it ends. `is_cut` says that its own walltime stopped it."""
        end_s, saved_s = start_s, 0.0
        for number, attempt in enumerate(attempts, 1):
            end_s += attempt.run_s
            worked_s = saved_s + attempt.run_s - (self._reruns.restart_s if saved_s else 0)
            heapq.heappush(self._coming, (end_s, job, kind, Duration(worked_s, is_cut or number < len(attempts))))
            saved_s += attempt.run_s - attempt.lost_s

    def plan(self, kind: Hashable, own_s: int, now_s: float) -> Attempts:
        """Return the planned attempts that come before the job's own request."""
        while self._coming and self._coming[0][0] <= now_s:
            _, job, of_kind, duration = heapq.heappop(self._coming)
            durations = self._durations[of_kind]
            if durations.pop(job, None) is None and len(durations) == HISTORY:
                del durations[next(iter(durations))]
            durations[job] = duration
            self._plans.pop(of_kind, None)
        if own_s not in self._plans[kind]:
            plan = planning.plan_for(list(self._durations[kind].values()), self._reruns, own_s)
            self._plans[kind][own_s] = in_minutes(plan.attempts, own_s) if plan else ()
        return self._plans[kind][own_s]


def _attempts(trace: Trace, as_asked: Schedule, reruns: Reruns) -> Iterator[tuple[bool, list[Attempt]]]:
    """Yield whether each job has a plan, and its attempts, which are learned from as if they began at its start as
    asked.
    """
    collector = _Collector(reruns)
    columns = (column.tolist() for column in (trace.submit_s, as_asked.start_s, trace.estimate_s, trace.run_s))
    for job, (kind, submit_s, start_s, own_s, work_s) in enumerate(zip(_kinds(trace), *columns)):
        counts = kind is not None and not math.isnan(start_s)
        plan = collector.plan(kind, int(own_s), submit_s) if counts else ()
        attempts = list(played_out(plan, own_s, work_s, reruns))
        if counts and work_s:
            collector.expect(job, kind, start_s, attempts, is_cut=work_s >= own_s)
        yield bool(plan), attempts


def simulate(
    asked: Simulator, as_asked: Schedule, sizings: Sequence[Sizing], reruns: Reruns, advance: Callable[[int], object]
) -> tuple[Simulator, Schedule, Json]:
    """Run the same trace under plans. Return the simulator, its schedule, and the figures that only plans have."""
    trace, attempts, counts, planned = asked.trace, list[Attempt](), [], 0
    for has_plan, its_own in _attempts(trace, as_asked, reruns):
        attempts += its_own
        counts.append(len(its_own))
        if has_plan:
            planned += 1
        advance(1)
    rows = np.repeat(np.arange(len(trace)), counts)
    request_s, run_s, lost_s = (np.array(column, float) for column in zip(*attempts))
    submit_s = np.where(np.diff(rows, prepend=-1) > 0, trace.submit_s[rows], np.nan)
    split = replace(
        traces.select(trace, rows.tolist()), submit_s=submit_s, run_s=run_s, estimate_s=request_s, lost_s=lost_s
    )
    split = replace(split, assumed=[*trace.assumed, *_assumed(trace, reruns)])
    simulator = Simulator(split, asked.servers, asked.scheduler, select_sizings(sizings, rows))
    more = {"planned": planned, "requeued": sum(count > 1 for count in counts), "requeues": len(rows) - len(trace)}
    return simulator, simulator.run(), more


def _assumed(trace: Trace, reruns: Reruns) -> list[str]:
    times = f"{format_seconds(reruns.checkpoint_s or 0)}, and reads it in {format_seconds(reruns.restart_s)}"
    kinds = np.full(len(trace), -1) if trace.kinds is None else trace.kinds
    left_out = int((kinds < 0).sum())
    notes = [
        f"every job writes a checkpoint in {times}"
        if reruns.checkpoint_s
        else "every job may be run again from the top",
        "plans learn from like jobs as if those had started when they did as asked, and never waited again",
    ]
    if (kinds == NO_SIGNATURE).any():
        notes.append("jobs that ask for the same are alike, since no signature is given")
    if left_out:
        notes.append(f"no plan for {views.counted(left_out, 'job')} with no walltime or no signature")
    return notes
