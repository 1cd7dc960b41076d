"""Formats the report as metrics for Prometheus. etc/grafana/jobfit.json charts them."""

from __future__ import annotations

import collections
import heapq
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

from jobcore.service.faults import MEANINGS
from jobfit.output.views import Json
from jobfit.report.forms import AMOUNTS

_EVENTS = (
    *("lowered", "resized", "followed", "undersized", "undersized_if_enforced", "killed_for_memory", "requeued"),
    *("frozen", "harmed", "held", "sent_back"),
)
_MOST_NAMES = 100  # of users, projects, queues or licences, since each makes several series
# The figures that there are for all jobs, and for each user, project and queue: the metric's name and meaning, its
# label, and the key of the figure for each value of that label.
_OF_A_ROW = (
    (
        "asked_hours",
        "What jobs asked for, times hours. Memory is in GiB, and GPUs are as held.",
        "resource",
        {"node": "asked_node_hours", "cpu": "asked_cpu_hours", "memory": "asked_gib_hours", "gpu": "gpu_hours"},
    ),
    (
        "unused_hours",
        "The part of that which was measured to be unused.",
        "resource",
        {"node": "unused_node_hours", "cpu": "unused_cpu_hours", "memory": "unused_gib_hours", "gpu": "idle_gpu_hours"},
    ),
    (
        "efficiency_ratio",
        "What jobs used, over what they asked for.",
        "resource",
        {"cpu": "cpu_efficiency", "memory": "memory_efficiency", "gpu": "gpu_efficiency"},
    ),
    ("wait_seconds", "From submission to start.", "statistic", {"mean": "wait_s", "longest": "longest_wait_s"}),
)


class _Family(NamedTuple):
    """A metric, with its value for each set of values of its labels."""

    name: str
    meaning: str
    labels: tuple[str, ...]
    values: Mapping[tuple[str, ...], Optional[float]]


def as_prometheus(report: Json) -> str:
    """Return gauges over the report's period."""
    families = [*_of_savings(report), *_of_efficiency(report)]
    return "".join(line for family in families for line in _lines(family))


def _of_savings(report: Json) -> Iterator[_Family]:
    users: dict[str, float] = collections.defaultdict(float)
    for account in report["accounts"]:
        users[account["user"]] += account["unit_hours"]
    busiest = {user: users[user] for user in heapq.nlargest(_MOST_NAMES, users, key=users.__getitem__)}
    reasons: collections.Counter[str] = collections.Counter()
    for row in report["not_lowered"]:
        reasons[row["reason"]] += row["jobs"]
    node_hours = {"asked": report["requested_node_hours"], "taken": report["node_hours"]}
    amounts = {key.removesuffix("_gibh"): report["memory"][key] for key in AMOUNTS}
    lost = {"held": report["held_s"], "shared": report["shared_s"]}
    delays = {each["name"]: each["delay_share"] for each in report["server_types"]}

    def saved(key: str) -> dict[str, Optional[float]]:
        return {"request": report[key], "control": (report["against_control"] or {}).get(key)}

    families: list[tuple[str, str, str, Mapping[str, Optional[float]]]] = [
        ("node_hours", "The largest share of a node's CPUs, memory or GPUs, times hours.", "amount", node_hours),
        ("not_lowered_jobs", "Jobs that were not lowered.", "reason", reasons),
        ("jobs", "Measured jobs that ended.", "", {"": report["jobs"]}),
        ("job_events", "Jobs to which this happened.", "event", {event: report[event] for event in _EVENTS}),
        ("lost_seconds", "Time that jobs waited for memory, or lost to sharing CPUs.", "cause", lost),
        ("longest_held_seconds", "The most that one job waited for memory.", "", {"": report["longest_held_s"]}),
        ("credited_seconds", "Time added to jobs' limits.", "", {"": report["credited_s"]}),
        ("memory_gib_hours", "Memory times wall-clock time.", "amount", amounts),
        ("saved_gib_hours", "Reservation saved.", "against", saved("saved_gibh")),
        ("saved_money", "At the prices of site.yaml.", "against", saved("saved_money")),
        ("shadow_gib_hours", "What the rules in shadow mode would save.", "", {"": report["shadow_gibh"]}),
        ("swap_delay_ratio", "Time spent waiting for memory.", "server_type", delays),
        ("unit_hours", "Units of one CPU and its memory, times hours.", "user", busiest),
        ("faults_total", "Faults since the store began.", "kind", {**dict.fromkeys(MEANINGS, 0), **report["faults"]}),
        ("last_run_timestamp_seconds", "When the latest run ended.", "", {"": report["last"]}),
        ("report_timestamp_seconds", "When this file was written.", "", {"": round(time.time())}),
    ]
    for name, meaning, label, values in families:
        yield _Family(name, meaning, (label,) if label else (), {(key,): value for key, value in values.items()})


def _of_efficiency(report: Json) -> Iterator[_Family]:
    values: dict[tuple[str, ...], Optional[float]]
    for name, meaning, label, keys in _OF_A_ROW:
        yield _Family(name, meaning, (label,), {(text,): report["efficiency"][key] for text, key in keys.items()})
        for whose in ("user", "project", "queue"):
            rows: Sequence[Json] = report[f"{whose}s"][:_MOST_NAMES]
            values = {(row["name"], text): row[key] for row in rows for text, key in keys.items()}
            yield _Family(f"{whose}_{name}", meaning, (whose, label), values)
    states = {"used": "used_gpu_hours", "idle": "idle_gpu_hours", "unmeasured": "unmeasured_gpu_hours"}
    values = {(state,): report["efficiency"][key] for state, key in states.items()}
    yield _Family("gpu_hours", "GPUs times the hours for which jobs held them.", ("state",), values)
    licences = report["licences"][:_MOST_NAMES]
    values = {(row["name"], state): row[f"{state}_hours"] for row in licences for state in ("held", "measured", "idle")}
    yield _Family("licence_hours", "Licences times the hours for which jobs held them.", ("licence", "state"), values)


def _lines(family: _Family) -> Iterator[str]:
    name = f"jobfit_{family.name}"
    yield f"# HELP {name} {family.meaning}\n# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for texts, value in family.values.items():
        if value is not None:
            labels = ",".join(f'{label}="{_escaped(text)}"' for label, text in zip(family.labels, texts))
            yield f"{name}{{{labels}}} {value}\n" if labels else f"{name} {value}\n"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
