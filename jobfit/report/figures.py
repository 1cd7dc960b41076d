"""Puts together the figures of a period's measured runs. Every form of the report shows these same figures."""

from __future__ import annotations

import collections
import json
import time
from collections.abc import Collection

from esub.submitters import name_of
from jobcache.accounting.reasons import BY_OWNER, WAS_SENT_BACK
from jobcore.records import Fault
from jobcore.service.faults import by_teller
from jobcore.site.model import Site
from jobfit.output.views import Json
from jobfit.report.advice import advise
from jobfit.report.cluster import ClusterFacts
from jobfit.report.control import against_control
from jobfit.report.efficiency import efficiency_of
from jobfit.report.tallied import Tallied
from jobfit.report.totals import NODE_HOURS, Row, Scope, Totals, has

_COUNTED_TRAITS = (
    *("lowered", "resized", "undersized", "undersized_if_enforced", "killed_for_memory", "outgrew_request"),
    *("requeued", "followed", "frozen", "held", "sent_back", "harmed"),
)
_MEMORY = ("memory_jobs", "asked_gibh", "granted_gibh", "demand_gibh", "hot_gibh", "sampled_gibh")
_OVER_TIME = ("measured_cpu_hours", "used_cpu_hours", "measured_gpu_hours", "used_gpu_hours")
_AS_THEY_ARE = (
    *("first", "last", "jobs", "node_hours", "held_s", "shared_s", "credited_s", "saved_gibh", "above_gibh"),
    *("shadow_gibh", "uncounted_gpu_hours"),
)
ACCOUNT = (
    *("jobs", "wall_hours", "cpu_hours", "gib_hours", "unit_hours", "asked_unit_hours", "asked_cpu_hours"),
    *("asked_gib_hours", "node_hours", "asked_node_hours", "unused_node_hours", "used_cpu_hours", "gpu_hours"),
    *("measured_gpu_hours", "used_gpu_hours"),
)


def gather(site: Site, tallied: Tallied, scope: Scope, cluster: ClusterFacts, unit_mib: int, top: int) -> Json:
    """Return the whole report on the runs in `scope`, with advice if they are one user's."""
    totals = Totals(tallied.db, scope, site, cluster, unit_mib)
    node = cluster.usual_node
    return {
        **_headline(totals),
        "node": {"cpus": node.cpus, "memory_mib": node.mib, **({"gpus": node.gpus} if node.gpus else {})},
        "warnings": cluster.doubts,
        "imported": tallied.imported,
        **_money(totals),
        "currency": site.currency,
        **efficiency_of(totals, top),
        "not_lowered": _not_lowered(totals),
        "against_control": against_control(totals),
        "series": _series(totals),
        "server_types": _server_types(totals),
        "wasters": _wasters(totals, top),
        "harmed_jobs": _listed(totals, "harmed", "ended DESC, serial"),
        "outgrown_jobs": _listed(totals, "outgrew_request", f"ended DESC, serial DESC LIMIT {top}"),
        "undersized_jobs": _listed(totals, "undersized", f"overrun DESC, ended DESC LIMIT {top}"),
        **_faults(tallied.source.faults),
        "unit_mib": unit_mib,
        "top": top,
        "accounts": _accounts(totals),
        "user": None if scope.uid is None else name_of(scope.uid),
        "advice": [] if scope.uid is None else advise(site, totals, tallied, scope.uid),
        "cut_short": [name_of(uid) for uid in tallied.source.cut_short],
    }


def _headline(totals: Totals) -> Json:
    (sums,) = totals.by((), [*_AS_THEY_ARE, *_MEMORY, "asked_node_hours", "longest_held_s"])
    (shadowed,) = totals.by((), ["node_hours", "enforced_node_hours"], has("shadowed"))
    counts: collections.Counter[str] = collections.Counter()
    for row in totals.by(["traits"], ["jobs"]):
        counts.update(dict.fromkeys(row["traits"].split(), row["jobs"]))
    return {
        **{name: sums[name] for name in _AS_THEY_ARE},
        "requested_node_hours": sums["asked_node_hours"],
        "saved_node_hours": sums["asked_node_hours"] - sums["node_hours"],
        "shadow_node_hours": shadowed["node_hours"] - shadowed["enforced_node_hours"],
        **{trait: counts[trait] for trait in _COUNTED_TRAITS},
        "without_request_or_demand": sums["jobs"] - sums["memory_jobs"],
        "longest_held_s": sums["longest_held_s"] or 0.0,
        "memory": _memory(sums),
    }


def _memory(sums: Row) -> Json:
    """Return the GiB-hours, with the hot set of all jobs estimated from the jobs that were sampled."""
    hot = sums["demand_gibh"] * sums["hot_gibh"] / sums["sampled_gibh"] if sums["sampled_gibh"] else None
    return {"jobs": sums["memory_jobs"], **{name: sums[name] for name in _MEMORY[1:]}, "hot_gibh": hot}


def _money(totals: Totals) -> Json:
    """Return the saving at the nodes' prices, with the number of jobs whose node has no price or no known size."""
    result: Json = {"saved_money": None, "unpriced": 0, "on_default_node": 0}
    for row in totals.by(["scheduler", "server_type"], ["jobs", "asked_node_hours", "node_hours"]):
        if totals.is_node_assumed(row["scheduler"], row["server_type"]):
            result["on_default_node"] += row["jobs"]
        if (price := totals.price_of(row["scheduler"], row["server_type"])) is None:
            result["unpriced"] += row["jobs"]
        else:
            result["saved_money"] = (result["saved_money"] or 0) + (row["asked_node_hours"] - row["node_hours"]) * price
    return result


def _not_lowered(totals: Totals) -> list[Json]:
    """Return the reasons why jobs were not lowered, the commonest first."""
    rows = totals.by(["reason", "reason_text"], ["jobs", "node_hours"], "reason != ''")
    shares = {(row["reason"], row["reason_text"]): (row["jobs"], row["node_hours"]) for row in rows}
    if BY_OWNER in shares and (reruns := _reruns_node_hours(totals)):
        jobs, node_hours = shares[BY_OWNER]
        shares[BY_OWNER] = jobs - len(reruns), node_hours - sum(reruns)
        shares[WAS_SENT_BACK] = len(reruns), sum(reruns)
    return [
        {"reason": key, "text": text, "jobs": jobs, "node_hours": node_hours}
        for (key, text), (jobs, node_hours) in sorted(shares.items(), key=lambda item: (-item[1][0], item[0]))
        if jobs
    ]


def _reruns_node_hours(totals: Totals) -> list[float]:
    """Return the node-hours of each run that seems changed by its owner, but whose job a node had sent back."""

    def job_of(row: Row) -> tuple[str, str]:
        return json.loads(row["listing"])["decision_id"], row["job_id"]

    if not (sent_back := set(map(job_of, totals.runs("listing, job_id", has("sent_back"))))):
        return []
    columns = f"max(listing) AS listing, max(job_id) AS job_id, total({NODE_HOURS}) AS node_hours"
    changed = totals.priced_runs(columns, f"reason = '{BY_OWNER.key}'")
    return [row["node_hours"] for row in changed if job_of(row) in sent_back]


def _series(totals: Totals) -> list[Json]:
    """Return the use over time: by the hour for up to two days, and otherwise by the day."""
    (span,), figures = totals.by((), ["first", "last"]), (*_MEMORY, *_OVER_TIME)
    layout = "%Y-%m-%d %H:00" if (span["last"] or 0) - (span["first"] or 0) <= 2 * 86400 else "%Y-%m-%d"
    columns = ", ".join(f"sum({name}) AS {name}" for name in figures)
    points: dict[str, Row] = collections.defaultdict(lambda: dict.fromkeys(figures, 0))
    for row in totals.runs(f"CAST(ended / 3600 AS INTEGER) AS hour, {columns}", rest="GROUP BY 1 ORDER BY 1"):
        point = points[time.strftime(layout, time.localtime(row["hour"] * 3600))]
        for name in figures:
            point[name] += row[name]
    return [
        {"when": when, **_memory(point), **{name: point[name] for name in _OVER_TIME}} for when, point in points.items()
    ]


def _server_types(totals: Totals) -> list[Json]:
    """Return how long each server type's jobs waited for memory."""
    measured, below = (
        {row["server_type"]: row["jobs"] for row in totals.by(["server_type"], ["jobs"], has(trait))}
        for trait in ("delay_measured", "below_demand")
    )
    return [
        {
            "name": (name := row.pop("server_type")),
            **row,
            "measured": measured.get(name, 0),
            "below_demand": below.get(name, 0),
            "delay_share": row["stalled_s"] / row["elapsed_s"] if row["elapsed_s"] else None,
        }
        for row in totals.by(["server_type"], ["jobs", "elapsed_s", "stalled_s"], order="ORDER BY server_type")
    ]


def _wasters(totals: Totals, top: int) -> list[Json]:
    """Return the kinds of job that ask for most memory that they do not use."""
    order = f"ORDER BY sum(asked_gibh - demand_gibh) DESC LIMIT {top}"
    return [
        {"user": name_of(row["uid"]), "signature": row["signature"], "label": row["label"], **_memory(row)}
        for row in totals.by(["uid", "signature", "label"], _MEMORY, order=order)
        if row["asked_gibh"] > row["demand_gibh"]
    ]


def _listed(totals: Totals, trait: str, order: str) -> list[Json]:
    """Return the single runs that have a trait."""
    rows = []
    for run in totals.runs("uid, job_id, label, listing", has(trait), f"ORDER BY {order}"):
        listing, names = json.loads(run["listing"]), {"job_id": run["job_id"], "user": name_of(run["uid"])}
        rows.append({**names, "label": run["label"], **listing["row"], **listing.get(trait, {})})
    return rows


def _faults(faults: Collection[Fault]) -> Json:
    by_kind: collections.Counter[str] = collections.Counter()
    for fault in faults:
        by_kind[fault.kind] += fault.count
    return {"faults": dict(by_kind.most_common()), "faults_by_user": by_teller(faults, name_of)}


def _accounts(totals: Totals) -> list[Json]:
    """Return each user's and project's totals. A unit is one CPU with its memory, as on SARA's Teras."""
    rows = [{"user": name_of(row.pop("uid")), **row} for row in totals.by(["uid", "project"], ACCOUNT)]
    return sorted(rows, key=lambda row: (row["user"], row["project"]))
