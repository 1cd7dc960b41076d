"""Words the figures on efficiency and waste, once for the text, the page and the mail."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jobfit.output.views import Json
from jobfit.report.numbers import amount, duration, hours, share, size

_Column = tuple[str, Callable[[Json], str]]


class Table(NamedTuple):
    """A table whose first `texts` columns are names, and the others numbers."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    texts: int
    bars: list[tuple[float, float]]  # of each row, for a chart: an amount, and the part of it that was wasted


def _table(
    title: str, columns: Sequence[_Column], rows: Sequence[Json], bars: tuple[str, str], texts: int = 1
) -> Table:
    cells = [[cell(row) for _, cell in columns] for row in rows]
    return Table(title, [name for name, _ in columns], cells, texts, [(row[bars[0]], row[bars[1]]) for row in rows])


def sentences(report: Json) -> Iterator[str]:
    """Yield how much of what they asked for the jobs used, and how long they waited."""
    sums = report["efficiency"]
    used = [
        f"{share(sums[key])} of the {what}"
        for key, what in (("cpu_efficiency", "CPUs"), ("memory_efficiency", "memory"))
        if sums[key] is not None
    ]
    if used:
        yield (
            f"The jobs used {' and '.join(used)} that they asked for, and left"
            f" {amount(sums['unused_node_hours'])} of their {amount(sums['asked_node_hours'])} node-hours unused."
        )
    if sums["gpu_efficiency"] is not None:
        unmeasured = sums["unmeasured_gpu_hours"]
        rest = f" The use of {amount(unmeasured)} was not measured." if round(unmeasured, 6) else ""
        yield (
            f"GPUs were {share(sums['gpu_efficiency'])} busy: of {amount(sums['gpu_hours'])} GPU-hours,"
            f" {amount(sums['used_gpu_hours'])} were used and {amount(sums['idle_gpu_hours'])} idle.{rest}"
        )
    elif sums["gpu_hours"]:
        yield f"The jobs held {amount(sums['gpu_hours'])} GPU-hours, whose use was not measured."
    if sums["wait_s"] is not None:
        longest = duration(sums["longest_wait_s"])
        yield f"From submission to start, a job waited {duration(sums['wait_s'])} on average and at most {longest}."


def tables(report: Json) -> Iterator[Table]:
    """Yield the tables that have something to show, each with the most waste first."""
    if not report["user"]:
        yield _breakdown(report, "users", "user", "Who wastes most")
    for key, name in (("projects", "project"), ("queues", "queue")):
        if len(report[key]) > 1:
            yield _breakdown(report, key, name, f"By {name}")
    if not report["user"] and sum(row["idle_gpu_hours"] > 0 for row in report["users"]) > 1:
        yield _gpu_users(report)
    if report["idle_gpu_jobs"]:
        yield _gpu_jobs(report["idle_gpu_jobs"])
    if report["licences"]:
        yield _licences(report)


def _breakdown(report: Json, key: str, name: str, title: str) -> Table:
    of_gpus: list[_Column] = [
        ("GPU use", lambda row: share(row["gpu_efficiency"])),
        ("idle GPU-hours", lambda row: "-" if row["gpu_efficiency"] is None else hours(row["idle_gpu_hours"])),
    ]
    columns: list[_Column] = [
        (name, lambda row: row["name"] or "(none)"),
        ("jobs", lambda row: f"{row['jobs']:,}"),
        ("node-hours asked", lambda row: hours(row["asked_node_hours"])),
        ("unused", lambda row: hours(row["unused_node_hours"])),
        ("CPU use", lambda row: share(row["cpu_efficiency"])),
        ("memory use", lambda row: share(row["memory_efficiency"])),
        *(of_gpus if report["efficiency"]["gpu_efficiency"] is not None else ()),
        ("mean wait", lambda row: duration(row["wait_s"])),
    ]
    rows = report[key][: report["top"]]
    if len(rows) < len(report[key]):
        title += f", the first {len(rows)} of {len(report[key]):,}"
    return _table(title, columns, rows, ("asked_node_hours", "unused_node_hours"))


def _gpu_users(report: Json) -> Table:
    columns: list[_Column] = [
        ("user", lambda row: row["name"]),
        ("GPU-hours", lambda row: hours(row["gpu_hours"])),
        ("idle", lambda row: hours(row["idle_gpu_hours"])),
        ("GPU use", lambda row: share(row["gpu_efficiency"])),
    ]
    rows = sorted((row for row in report["users"] if row["idle_gpu_hours"]), key=lambda row: -row["idle_gpu_hours"])
    return _table("Who leaves most GPU-hours idle", columns, rows[: report["top"]], ("gpu_hours", "idle_gpu_hours"))


def _gpu_jobs(jobs: Sequence[Json]) -> Table:
    columns: list[_Column] = [
        ("job", lambda row: row["job_id"]),
        ("user", lambda row: row["user"]),
        ("program", lambda row: row["label"]),
        ("GPUs", lambda row: str(row["gpus"])),
        ("ran", lambda row: duration(row["hours"] * 3600)),
        ("GPU use", lambda row: share(row["gpu_util_pct"], 100)),
        ("GPU memory", lambda row: size(row["gpu_mem_mib"])),
        ("idle GPU-hours", lambda row: hours(row["idle_gpu_hours"])),
    ]
    return _table("The jobs that left most GPU-hours idle", columns, jobs, ("gpu_hours", "idle_gpu_hours"), texts=3)


def _licences(report: Json) -> Table:
    columns: list[_Column] = [
        ("licence", lambda row: row["name"]),
        ("most idle with", lambda row: row["users"][0]["user"] if row["idle_hours"] else "-"),
        ("jobs", lambda row: f"{row['jobs']:,}"),
        ("hours held", lambda row: hours(row["held_hours"])),
        ("idle", lambda row: hours(row["idle_hours"]) if row["measured_hours"] else "-"),
        ("not measured", lambda row: hours(row["held_hours"] - row["measured_hours"])),
    ]
    return _table("Licences", columns, report["licences"], ("held_hours", "idle_hours"), texts=2)


def advice_cells(row: Json) -> tuple[str, str, str]:
    """Return what a kind of job asked for, what it needed and what to ask for. Memory per node is shown per node."""
    hosts = row["hosts"]
    each = f" on each of {hosts} nodes" if hosts > 1 else ""
    asked = f"{size(row['asked_mib'] / hosts)}{each}" if row["asked_mib"] else "-"
    demand = size(row["demand_mib"] / hosts) + (" on the busiest" if hosts > 1 else "")
    steps = [row["options"], row["leave_out"] and f"leave out {row['leave_out']}, since no run used its GPUs"]
    next_time = "; ".join(filter(None, steps)) or "the same"
    if row["demand_is_lower_bound"]:
        return asked, f"over {demand}", f"unknown, since it was killed for memory; try {next_time}"
    return asked, demand, next_time
