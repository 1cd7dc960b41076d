"""Gathers the evidence for a reservation below demand: what `tune` found, and how runs fared under a resident cap.

The decision weighs the evidence, since only the policy knows the slowdown budget.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.samples import unshared_s
from jobcore.records import POOL_TOO_LARGE, Ending, Run, Tuned
from jobcore.resources import number

WINDOW = 24  # this many of the runs that `is_evidence` picks count
GRUDGE_S = 7 * 86400  # harm, and a trial that went badly, count for this long
DRIFT = 1.25
MIB_PER_OPERATION = 0.05  # reclaim writes about a dozen pages at a time, as measured on Linux 6.1
_CPU_DRIFT = 2.0
_NOISE_MIB, _NOISE_S = 8, 5
_RECENT = 3
_NOTABLE = 0.02


@dataclass(frozen=True)
class Trial:
    """A run that had less memory than its demand."""

    mib: int
    slowdown: float
    kind: str = "capped"  # capped; crowded, if neighbours may have added to the delay; or packed, for no trial at all


@dataclass(frozen=True)
class Evidence:
    """What is known of a signature's runs below their demand, on one server type."""

    trials: tuple[Trial, ...] = ()
    harm_mib: Optional[int] = None  # the highest reservation on which a run was frozen, killed or out of time
    tuned: Optional[Tuned] = None


def swap_share(swapin_bytes: Optional[int], read_bytes: Optional[int]) -> float:
    """Return the share of the block I/O delay that is due to swapping.

    Since Linux 5.17 the wait for a page counts as block I/O, and only its request counts as swap-in.
    """
    return min((swapin_bytes or 0) / (read_bytes or 1), 1.0)


def stall_s(run: Run) -> Optional[float]:
    """Return the seconds that the run waited for memory, or None if delays were not measured."""
    usage = run.usage
    if usage.swapin_delay_s is None or not usage.elapsed_s:
        return None
    delays = usage.swapin_delay_s + (usage.freepages_delay_s or 0) + (usage.thrashing_delay_s or 0)
    delays += (usage.blkio_delay_s or 0) * swap_share(usage.swapin_bytes, usage.read_bytes)
    threads = max(((usage.cpu_s or 0) + delays) / usage.elapsed_s, 1)  # delays add up over threads
    return min(max(delays / threads, usage.psi_memory_s or 0), 0.99 * usage.elapsed_s)


def slowdown(run: Run) -> Optional[float]:
    """Return the run's wait for memory, plus the CPU time of background paging, as a share of the rest of its time.

    The result is None if delays were not measured.
    """
    stalled, usage = stall_s(run), run.usage
    if stalled is None:
        return None
    cpus = (number(run.granted.cpus) if run.granted else None) or 1
    return (stalled + (usage.paging_cpu_s or 0) / cpus) / ((usage.elapsed_s or 0) - stalled)


def _reserved_below_demand(run: Run) -> Optional[int]:
    reservation = number(run.granted.reservation_mib) if run.granted else None
    return reservation if reservation and reservation < (run.usage.demand_mib or 0) else None


def _is_capped(run: Run) -> bool:
    return run.resident_cap_mib is not None and run.resident_cap_mib < (run.usage.demand_mib or 0)


def outgrew_its_pool(run: Run) -> bool:
    """Return whether the run's cap was lifted because its memory, compressed, left no room for its hot set."""
    return any(action.kind == POOL_TOO_LARGE for action in run.actions)


def _is_harmed(run: Run) -> bool:
    hurt = run.usage.frozen_s > 0 or run.ending in (Ending.NODE_FULL, Ending.WALLTIME)
    return hurt and _reserved_below_demand(run) is not None


def is_evidence(run: Run) -> bool:
    """Return whether the run was capped or harmed below its demand.

    Such runs are few, so they are looked for further back than the others.
    """
    return _is_capped(run) or _is_harmed(run)


def gather(recent: Sequence[Run], special: Sequence[Run], tuned: Optional[Tuned]) -> Optional[Evidence]:
    """Collect the evidence that still applies, or None if there is none.

    `recent` are the latest good runs and `special` the latest that pass `is_evidence`, both oldest first.
    """
    if not recent:
        return None
    now = max(run.ended for run in (*recent, *special))
    if tier := recent[-1].swap_tier:  # what was seen on another tier says nothing of this one
        special, recent = _on_tier(special, tier), _on_tier(recent, tier)
        tuned = tuned if tuned and tuned.swap_tier in (None, tier) else None
    if tuned and (_has_drifted(recent, tuned.demand_mib, tuned.cpu_s) or _is_hotter(recent, tuned)):
        tuned = None
    since = max(now - GRUDGE_S, tuned.time if tuned else 0)  # a search goes too low on purpose
    harmed = [_reserved_below_demand(run) or 0 for run in special if _is_harmed(run) and run.started > since]
    trials = _capped_trials(recent, special, now)
    trials += [_packed(run) for run in recent if run.started > since]
    evidence = Evidence(tuple(filter(None, trials)), max(harmed, default=None), tuned)
    return None if evidence == Evidence() else evidence


def _on_tier(runs: Sequence[Run], tier: str) -> list[Run]:
    return [run for run in runs if run.swap_tier in (None, tier)]


def _capped_trials(recent: Sequence[Run], special: Sequence[Run], now: float) -> list[Optional[Trial]]:
    """Return the trials of the capped runs whose demand and CPU time are like those of the latest runs."""
    longest_s = max((unshared_s(run) for run in recent if not _is_capped(run)), default=0)
    alike = [run for run in special if not _has_drifted(recent, run.usage.demand_mib, _work_s(run))]
    return [_trial(run, longest_s, now) for run in alike if _is_capped(run)]


def _trial(run: Run, longest_s: float, now: float) -> Optional[Trial]:
    slowed = slowdown(run)
    if slowed is None or run.incomplete or run.ending not in (Ending.COMPLETED, Ending.WALLTIME):
        return None
    if run.ending is Ending.WALLTIME or outgrew_its_pool(run):
        slowed = max(slowed, 1.0)
    if longest_s and run.usage.swapin_bytes:  # the CPU time of page faults is in no delay
        slowed = max(slowed, ((run.usage.elapsed_s or 0) - (run.usage.cpu_delay_s or 0)) / longest_s - 1)
    # An old trial can still support a value, but no longer prevents a new trial.
    doubtful = run.crowded or run.ended < now - GRUDGE_S
    return Trial(run.resident_cap_mib or 0, round(slowed, 3), "crowded" if doubtful else "capped")


def _packed(run: Run) -> Optional[Trial]:
    """Return a run that was slowed on a reservation below its demand as a trial, and None for any other run.

    A run that was not slowed shows nothing, since its node may have had memory to spare. A run with a cap below its
    reservation owes its delay to the cap.
    """
    reservation, slowed = _reserved_below_demand(run), slowdown(run) or 0
    if reservation and run.resident_cap_mib and run.resident_cap_mib < reservation:
        return None
    return Trial(reservation, round(slowed, 3), "packed") if reservation and slowed > _NOTABLE else None


def _work_s(run: Run) -> Optional[float]:
    """Return the run's CPU time, or None if page faults may have inflated it."""
    return None if (slowdown(run) or 0) > 1 else run.usage.cpu_s


def _differ(first: float, second: float, factor: float, noise: float) -> bool:
    return max(first, second) > factor * min(first, second) + noise


def _has_drifted(recent: Sequence[Run], demand_mib: Optional[float], cpu_s: Optional[float]) -> bool:
    usages = [run.usage for run in recent[-_RECENT:]]
    if _differ(statistics.median(u.demand_mib or 0 for u in usages), demand_mib or 0, DRIFT, _NOISE_MIB):
        return True
    times = [usage.cpu_s for usage in usages if usage.cpu_s is not None]
    return bool(times) and cpu_s is not None and _differ(statistics.median(times), cpu_s, _CPU_DRIFT, _NOISE_S)


def _is_hotter(recent: Sequence[Run], tuned: Tuned) -> bool:
    latest = next((run.usage.hot_mib for run in reversed(recent) if run.usage.hot_mib is not None), 0)
    return latest > max(DRIFT * (tuned.hot_mib or math.inf), tuned.reservation_mib)
