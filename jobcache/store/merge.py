"""Adds up the parts of a run that sidecars reported separately: other hosts, or steps with gaps between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, Optional

from jobcache.records import Ending, Run, SchedulerLimits, Usage
from jobcache.schedulers import traits_of

_ENDINGS = list(Ending)


def merge_parts(parts: Sequence[Run]) -> Run:
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: (not part.leads, part.started, part.part))
    first = parts[0]
    started, ended = min(part.started for part in parts), max(part.ended for part in parts)
    hosts = _unique(host for part in parts for host in part.hosts)
    totals: dict[str, Any] = {f.name: _total(getattr(part.usage, f.name) for part in parts) for f in fields(Usage)}
    for peak in ("demand_mib", "hot_mib", "mapped_mib"):  # parts on one host follow each other; hosts work side by side
        totals[peak] = _total(_largest(getattr(p.usage, peak) for p in parts if host in p.hosts) for host in hosts)
    on_each = [_largest(p.usage.demand_mib for p in parts if host in p.hosts) for host in hosts]
    totals["host_demand_mib"] = _largest(on_each) if len(hosts) > 1 else None
    # A job's own command may survive a failed step, but a step killed for memory still tells what the job needs.
    endings = [part.ending for part in parts if part.leads or not first.leads or part.ending.for_memory]
    totals["exit_code"] = first.usage.exit_code if first.leads else _largest(part.usage.exit_code for part in parts)
    totals["elapsed_s"] = round(ended - started - totals["frozen_s"], 3)
    return replace(
        first,
        hosts=hosts,
        started=started,
        ended=ended,
        usage=Usage(**totals),
        ending=max(endings, key=_ENDINGS.index),
        expected_hosts=max(part.expected_hosts for part in parts),
        steps=True
        if traits_of(first.scheduler).has_steps and any(part.steps or not part.leads for part in parts)
        else first.steps,
        scheduler_limits=max((part.scheduler_limits for part in parts), key=list(SchedulerLimits).index),
        gaps=_unique(gap for part in parts for gap in part.gaps),
        unknown=_unique(reason for part in parts for reason in part.unknown),
        actions=tuple(
            replace(action, at_s=action.at_s + part.started - started) for part in parts for action in part.actions
        ),
    )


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
