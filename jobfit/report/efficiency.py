"""Works out how much of what jobs asked for they used: CPUs, memory, GPUs and licences, and how long they waited.

Unused node-hours are those of the request, minus those of the job's mean CPU use, demand and mean GPU use.
Licence-hours are the licences in a job's `rusage` or --licenses, times its run time. No licence server is asked.
"""

from __future__ import annotations

import collections
import heapq
import json
from typing import Optional

from esub.submitters import name_of
from jobfit.output.views import Json
from jobfit.report.totals import Row, Totals, has

# The lists of the report, each with the field of a group that it goes by.
BREAKDOWNS = {"users": "uid", "projects": "project", "queues": "queue"}
_FIGURES = (
    *("jobs", "asked_node_hours", "unused_node_hours", "asked_cpu_hours", "measured_cpu_hours", "used_cpu_hours"),
    *("asked_gibh", "demand_gibh", "gpu_hours", "measured_gpu_hours", "used_gpu_hours", "waits", "wait_s"),
    "longest_wait_s",
)


def efficiency_of(totals: Totals, top: int) -> Json:
    """Return the report's keys on efficiency. Each list starts with the most waste."""
    report: Json = {"efficiency": _figures(totals.by((), _FIGURES)[0])}
    for name, key in BREAKDOWNS.items():
        rows = [
            {"name": name_of(row[key]) if key == "uid" else row[key], **_figures(row)}
            for row in totals.by([key], _FIGURES)
        ]
        report[name] = sorted(rows, key=lambda row: (-row["unused_node_hours"], -row["unused_gib_hours"], row["name"]))
    return {**report, "idle_gpu_jobs": _idle_gpu_jobs(totals, top), "licences": _licences(totals, top)}


def _ratio(part: float, whole: float) -> Optional[float]:
    return part / whole if whole > 0 else None


def _figures(sums: Row) -> Json:
    """Return one row of figures. An efficiency is None where nothing was measured."""
    return {
        "jobs": sums["jobs"],
        "asked_node_hours": sums["asked_node_hours"],
        "unused_node_hours": sums["unused_node_hours"],
        "asked_cpu_hours": sums["asked_cpu_hours"],
        "unused_cpu_hours": sums["measured_cpu_hours"] - sums["used_cpu_hours"],
        "cpu_efficiency": _ratio(sums["used_cpu_hours"], sums["measured_cpu_hours"]),
        "asked_gib_hours": sums["asked_gibh"],
        "unused_gib_hours": max(sums["asked_gibh"] - sums["demand_gibh"], 0),
        "memory_efficiency": _ratio(sums["demand_gibh"], sums["asked_gibh"]),
        "gpu_hours": sums["gpu_hours"],
        "used_gpu_hours": sums["used_gpu_hours"],
        "idle_gpu_hours": max(sums["measured_gpu_hours"] - sums["used_gpu_hours"], 0),
        "unmeasured_gpu_hours": sums["gpu_hours"] - sums["measured_gpu_hours"],
        "gpu_efficiency": _ratio(sums["used_gpu_hours"], sums["measured_gpu_hours"]),
        "wait_s": _ratio(sums["wait_s"], sums["waits"]),
        "longest_wait_s": sums["longest_wait_s"] if sums["waits"] else None,
    }


def _idle_gpu_jobs(totals: Totals, top: int) -> list[Json]:
    """Return the jobs that left most GPU-hours idle."""
    rows = totals.runs(
        "uid, job_id, label, ended, gpus, wall_hours AS hours, gpu_hours, gpu_util_pct, gpu_mem_mib,"
        " measured_gpu_hours - used_gpu_hours AS idle_gpu_hours",
        f"{has('gpus')} AND gpu_util_pct < 100 AND wall_hours > 0",
        f"ORDER BY idle_gpu_hours DESC, ended DESC LIMIT {top}",
    )
    return [{"user": name_of(row.pop("uid")), **row} for row in rows]


def _licences(totals: Totals, top: int) -> list[Json]:
    """Return the hours for which each licence was held and idle, with the users who left it idle longest."""
    hours = {"held_hours": "wall_hours", "measured_hours": "measured_licence_hours", "idle_hours": "idle_licence_hours"}
    held: dict[str, dict[int, Json]] = collections.defaultdict(dict)
    for row in totals.by(["licences", "uid"], ["jobs", *hours.values()], "licences != ''"):
        for name, count in json.loads(row["licences"]):
            sums = held[name].setdefault(row["uid"], dict.fromkeys(["jobs", *hours], 0))
            sums["jobs"] += row["jobs"]
            for key, column in hours.items():
                sums[key] += count * row[column]

    def waste(sums: Json) -> tuple[float, float]:
        return sums["idle_hours"], sums["held_hours"]

    licences = [
        {
            "name": name,
            **{key: sum(sums[key] for sums in users.values()) for key in ("jobs", *hours)},
            "users": heapq.nlargest(top, ({"user": name_of(uid), **sums} for uid, sums in users.items()), key=waste),
        }
        for name, users in sorted(held.items())
    ]
    return sorted(licences, key=waste, reverse=True)
