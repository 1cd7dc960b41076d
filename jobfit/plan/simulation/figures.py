"""Summarises a schedule: waits, stretch, utilisation and cost."""

from __future__ import annotations

from typing import Optional

import numpy as np

from jobcore.cost import Node
from jobfit.output.views import Json
from jobfit.plan.simulation.engine import Floats, Ints
from jobfit.plan.simulation.model import CPUS, GPUS, MEMORY, PER_GIB, Schedule, Simulator

RESOURCES = {"cpus": CPUS, "memory": MEMORY, "gpus": GPUS}
_SHORT_S = 10  # a job counts as at least this long in its stretch, or the shortest would swamp the mean


def queued_s(simulator: Simulator, schedule: Schedule) -> Floats:
    """Return when each job, or each attempt of a job, came into the queue."""
    submit_s = simulator.trace.submit_s
    return np.where(np.isnan(submit_s), np.roll(schedule.end_s, 1), submit_s)


def _by_job(simulator: Simulator, schedule: Schedule, values: Floats) -> Floats:
    """Return, for each job that ran, the sum of `values` over its attempts."""
    firsts = simulator.trace.firsts
    sums = values if len(firsts) == len(values) else np.add.reduceat(values, firsts)
    return np.asarray(sums[schedule.host[firsts] >= 0])


def waits_s(simulator: Simulator, schedule: Schedule) -> Floats:
    """Return the wait of each job that ran, over all its attempts."""
    return _by_job(simulator, schedule, schedule.start_s - queued_s(simulator, schedule))


def held(simulator: Simulator, schedule: Schedule, nodes: Ints) -> Floats:
    """Return the memory, CPUs and GPUs of each job that ran."""
    ran = schedule.host >= 0
    return np.asarray(simulator.need[simulator.shape[ran], simulator.build[nodes[schedule.host[ran]]]])


def _work_s(simulator: Simulator, schedule: Schedule) -> Floats:
    """Return the logged run time of each job that ran."""
    trace = simulator.trace
    return _by_job(simulator, schedule, trace.run_s if trace.lost_s is None else trace.run_s - trace.lost_s)


def drain_begins_s(simulator: Simulator, schedule: Schedule) -> float:
    """Return the time from which the cluster empties only because the trace has ended. Some job must have run.

    That time is the last submission. Jobs that all come within a typical job's run time are a batch, which drains from
    the first end that no start follows.
    """
    ran = schedule.host >= 0
    submit_s, start_s, end_s = simulator.trace.submit_s[ran], schedule.start_s[ran], schedule.end_s[ran]
    if np.nanmax(submit_s) - np.nanmin(submit_s) > np.median(_work_s(simulator, schedule)):
        return float(np.nanmax(submit_s))
    return float(end_s[end_s > start_s.max()].min(initial=end_s.max()))


def summarise(simulator: Simulator, schedule: Schedule, nodes: Optional[Ints] = None) -> Json:
    """Return the schedule's figures. Waits and stretch are over the jobs that ran, and None if no job ran."""
    trace, nodes = simulator.trace, np.arange(len(simulator.servers)) if nodes is None else nodes
    ran, waits = schedule.host >= 0, waits_s(simulator, schedule)
    lengths_s, some = (schedule.end_s - schedule.start_s)[ran], bool(ran.any())
    first_s, drain_s = (np.nanmin(trace.submit_s[ran]), drain_begins_s(simulator, schedule)) if some else (0.0, 0.0)
    span_s, amounts = float(schedule.end_s[ran].max() - first_s) if some else 0.0, held(simulator, schedule, nodes)
    used = np.clip(drain_s - schedule.start_s[ran], 0, lengths_s) @ amounts
    offered = simulator.capacity[nodes].sum(axis=0) * (drain_s - first_s)
    hosts = simulator.capacity[nodes[schedule.host[ran]]].T
    shares = Node(hosts[CPUS], hosts[MEMORY]).share(amounts[:, CPUS], amounts[:, MEMORY], np.maximum)
    prices = [simulator.servers[node].price_per_hour for node in nodes.tolist()]
    in_system_s = waits + _by_job(simulator, schedule, schedule.end_s - schedule.start_s)
    stretch = np.maximum(in_system_s / np.maximum(_work_s(simulator, schedule), _SHORT_S), 1)
    lost = np.zeros(len(lengths_s)) if trace.lost_s is None else trace.lost_s[ran] / np.maximum(trace.run_s[ran], 1e-9)
    median_s, p95_s, longest_s = np.quantile(waits, [0.5, 0.95, 1]).tolist() if some else [None] * 3
    return {
        "mean_wait_s": float(waits.mean()) if some else None,
        "completed": len(waits),
        "unplaceable": len(trace.firsts) - len(waits),
        "median_wait_s": median_s,
        "p95_wait_s": p95_s,
        "max_wait_s": longest_s,
        "mean_stretch": float(stretch.mean()) if some else None,
        "makespan_s": span_s,
        "utilisation": {name: float(used[r] / offered[r]) if offered[r] else None for name, r in RESOURCES.items()},
        "utilisation_span_s": float(drain_s - first_s),
        "reserved_gib_hours": float(lengths_s @ amounts[:, MEMORY] / PER_GIB / 3600),
        "job_node_hours": float(lengths_s @ shares / 3600),
        "lost_node_hours": float((lost * lengths_s) @ shares / 3600),
        "node_hours": len(nodes) * span_s / 3600,
        "cost": None if None in prices else sum(filter(None, prices)) * span_s / 3600,
        "currency": None if None in prices else simulator.servers[nodes[0]].currency,
    }


def unplaceable(simulator: Simulator, schedule: Schedule, most: int) -> list[Json]:
    """Describe the first `most` jobs that fit no node."""
    trace, firsts = simulator.trace, simulator.trace.firsts
    jobs = firsts[schedule.host[firsts] < 0][:most].tolist()
    least = simulator.need[simulator.shape[jobs], :, MEMORY].min(axis=1) / PER_GIB
    return [
        {"job": trace.names[job], "cpus": int(trace.cpus[job]), "memory_gib": gib, "gpus": int(trace.gpus[job])}
        for job, gib in zip(jobs, least.tolist())
    ]
