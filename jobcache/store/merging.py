"""Merges the parts of a run, which its hosts and its steps report separately."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, Optional

from jobcore.records import Ending, Run, SchedulerLimits, Usage

_ENDINGS = list(Ending)
_MOST_CPU_LEVELS = 40


def merge_parts(parts: Sequence[Run]) -> Run:
    """Merge parts into one run. The peak is the largest of each host's parts, summed over the hosts."""
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: (not part.leads, part.started, part.part))
    first = parts[0]
    started, ended = min(part.started for part in parts), max(part.ended for part in parts)
    hosts = _unique(host for part in parts for host in part.hosts)
    return replace(
        first,
        hosts=hosts,
        started=started,
        ended=ended,
        usage=_usage(parts, ended - started),
        ending=_ending(parts),
        expected_hosts=max(part.expected_hosts for part in parts),
        scheduler_limits=max((part.scheduler_limits for part in parts), key=list(SchedulerLimits).index),
        cpu_profile=_cpu_profile(parts) if len(hosts) == 1 else (),
        gaps=_unique(gap for part in parts for gap in part.gaps),
        unknown=_unique(reason for part in parts for reason in part.unknown),
        actions=tuple(
            replace(action, at_s=action.at_s + part.started - started) for part in parts for action in part.actions
        ),
    )


def _usage(parts: Sequence[Run], wall_s: float) -> Usage:
    """Add up the usage of parts, of which any that leads is the first."""
    on_host: dict[str, list[Usage]] = {}
    for part in parts:
        for host in part.hosts:
            on_host.setdefault(host, []).append(part.usage)
    totals: dict[str, Any] = {f.name: _total(getattr(part.usage, f.name) for part in parts) for f in fields(Usage)}
    for peak in ("demand_mib", "hot_mib", "mapped_mib", "swapped_mib", "pool_mib"):
        totals[peak] = _total(_largest(getattr(usage, peak) for usage in usages) for usages in on_host.values())
    # Hosts lose time side by side. Credit stays a sum, since each host adds its own to the job's one limit.
    for lost in ("frozen_s", "held_s", "shared_s"):
        totals[lost] = max((sum(getattr(usage, lost) for usage in usages) for usages in on_host.values()), default=0.0)
    on_each = [_largest(usage.demand_mib for usage in usages) for usages in on_host.values()]
    totals["host_demand_mib"] = _largest(on_each) if len(on_host) > 1 else None
    totals["far_share"] = _far_share(on_host.values())
    with_gpus = [usages for usages in on_host.values() if any(usage.gpus for usage in usages)] or on_host.values()
    for peak in ("gpus", "gpu_mem_mib"):
        totals[peak] = _total(_largest(getattr(usage, peak) for usage in usages) for usages in with_gpus)
    totals["gpu_util_pct"] = _gpu_util_pct(parts)
    first = parts[0]
    totals["exit_code"] = first.usage.exit_code if first.leads else _largest(part.usage.exit_code for part in parts)
    totals["elapsed_s"] = round(max(wall_s - totals["frozen_s"], 0), 3)
    return Usage(**totals)


def _gpu_util_pct(parts: Sequence[Run]) -> Optional[float]:
    """Return the mean use over all the GPUs and all the time of the parts. None if that of any GPU is unknown."""
    weighted = [
        (part.usage.gpu_util_pct, part.usage.gpus * max(part.ended - part.started, 0.001))
        for part in parts
        if part.usage.gpus
    ]
    busy = _total(None if pct is None else pct * gpu_s for pct, gpu_s in weighted)
    return round(busy / sum(gpu_s for _, gpu_s in weighted), 3) if weighted and busy is not None else None


def _ending(parts: Sequence[Run]) -> Ending:
    # A job's own command may survive a failed step, but a step killed for memory still tells what the job needs.
    endings = [part.ending for part in parts if part.leads or not parts[0].leads or part.ending.for_memory]
    return max(endings, key=_ENDINGS.index)


def _far_share(by_host: Iterable[Sequence[Usage]]) -> Optional[float]:
    """Return the mean far share of each host's largest part, weighted by demand. None if any of them lacks one."""
    largest = [max(usages, key=lambda usage: usage.demand_mib or 0) for usages in by_host]
    demand_mib = _total(usage.demand_mib for usage in largest)
    far_mib = _total(None if each.far_share is None else each.far_share * (each.demand_mib or 0) for each in largest)
    return round(far_mib / demand_mib, 4) if demand_mib and far_mib is not None else None


def _cpu_profile(parts: Sequence[Run]) -> tuple[tuple[float, float], ...]:
    """Add up the CPU profiles of parts that ran one after another on one host.

    Several hosts have no joint profile, since nothing says which of their levels coincide.
    """
    if not all(part.cpu_profile for part in parts):
        return ()
    seconds_at: dict[float, float] = {}
    for level, seconds in (entry for part in parts for entry in part.cpu_profile if entry[1] >= 0.001):
        seconds_at[level] = round(seconds_at.get(level, 0) + seconds, 3)
    entries = sorted(seconds_at.items())
    while len(entries) > _MOST_CPU_LEVELS:
        at = min(range(len(entries) - 1), key=lambda at: (entries[at + 1][0] + 1) / (entries[at][0] + 1))
        (low, low_s), (high, high_s) = entries[at : at + 2]
        seconds = low_s + high_s
        entries[at : at + 2] = [(round((low * low_s + high * high_s) / seconds, 3), round(seconds, 3))]
    return tuple(entries)


def _unique(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _total(values: Iterable[Optional[float]]) -> Optional[float]:
    total: float = 0
    for value in values:
        if value is None:
            return None
        total += value
    return total


def _largest(values: Iterable[Optional[float]]) -> Optional[float]:
    return max((value for value in values if value is not None), default=None)
