"""Writes the results of a replay as JSON and as text, and the doubts that go with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Optional

from jobcore.cost import Node
from jobcore.units import format_mib
from jobfit.logs import stored
from jobfit.logs.log import Log
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.plan.replay.result import Result
from jobfit.plan.replay.score import Price, Score, Share, largest_first
from jobfit.plan.replay.timelines import Timelines

_NAMED_USERS = 5


def _leading_users(result: Result, top: int) -> list[str]:
    return sorted(result.users, key=lambda user: -result.users[user].requested_waste_gbh)[:top]


def as_json(result: Result, policy: Path, top: int) -> Json:
    return {
        **result.total.to_json(),
        "policy": str(policy),
        "signatures": result.signatures,
        "with_timeline": result.with_timeline,
        "verdicts": dict(result.verdicts),
        "left_out": dict(result.left_out),
        "all_jobs": result.shares.all.jobs,
        "all_requested_node_hours": round(result.shares.all.requested_node_hours, 6),
        "all_node_hours": round(result.shares.all.node_hours, 6),
        "bound_node_hours": round(result.shares.bound_node_hours, 6),
        "all_extra_time_pct": round(100 * result.extra_time, 4),
        "kept": [
            {"reason": reason, "jobs": share.jobs, "requested_node_hours": round(share.requested_node_hours, 6)}
            for reason, share in largest_first(result.shares.kept)
        ],
        "effects": result.effects.to_json(top),
        "unjudged": [{"rule": rule, "key": key, "jobs": jobs} for (rule, key), jobs in result.effects.unjudged.items()],
        "assumed_requests": result.assumed,
        "assumed_request_mib": result.assumed_mib if result.assumed else None,
        "by_user": [{"user": user or None, **result.users[user].to_json()} for user in _leading_users(result, top)],
        "by_signature": [
            {"user": user or None, "signature": signature, "name": name, "verdict": verdict, **score.to_json()}
            for user, signature, name, verdict, score, _ in result.kinds
        ],
    }


def _gbh(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _part(part: float, whole: float) -> str:
    return _gbh(part) + (f" ({part / whole:.0%})" if whole else "")


def _node_hours(share: Share) -> str:
    return _part(share.node_hours, share.requested_node_hours)


def _reserved_gbh(result: Result) -> float:
    """Return the GB-hours that all jobs held. A job with no score counts as unchanged."""
    return result.shares.requested_gbh - result.every.requested_gbh + result.every.reserved_gbh


def _reserved(result: Result) -> str:
    return _part(_reserved_gbh(result), result.shares.requested_gbh)


def _above(result: Result) -> str:
    return f"{result.every.above_gbh / _reserved_gbh(result):.2%}" if _reserved_gbh(result) else "-"


def _share(count: int, whole: int) -> str:
    return f"{count:,} ({count / whole:.2%})" if whole else "-"


def as_text(
    results: Sequence[Result],
    policies: Sequence[Path],
    recorded: dict[str, Score],
    logs: Sequence[Log],
    top: int,
    node: Node,
    *,
    timed: bool,
    price: Price,
) -> str:
    first = results[0]
    skipped = sum((log.skipped for log in logs), type(first.left_out)())
    notes = [f"Counted with no saving, {cause}: {share.jobs:,}" for cause, share in first.shares.left_out.items()]
    notes += [f"Left out, {cause}: {count:,}" for cause, count in skipped.most_common()]
    if not first.every.jobs:
        nothing = "\n".join(["No job has both a request and a peak, so there is nothing to replay.", *notes])
        return "\n\n".join([nothing, *_effects(results, policies, top)])
    names, asked, every = [policy.stem for policy in policies], first.total, first.shares.all
    signatures = f"{first.signatures:,}" + "".join(f", {n:,} {verdict}" for verdict, n in first.verdicts.items())
    parts = [
        "\n".join(
            [
                f"{views.counted(every.jobs, 'job')} ran, and each share is of them all.",
                f"{views.counted(asked.jobs, 'job')} ended well with a request and a peak, "
                f"and used {_gbh(asked.used_gbh)} GB-hours.",
                f"Their signatures: {signatures}.",
                f"A node is {described(node)}{', with no swap' if first.no_swap else ''}.",
                *notes,
            ]
        ),
        _figures(results, names, price, timed=timed),
    ]
    if kept := largest_first(first.shares.kept):
        reasons = ([reason, f"{share.jobs:,}", _gbh(share.requested_node_hours)] for reason, share in kept)
        parts.append(views.table(reasons, [f"kept as asked by {names[0]}", "jobs", "node-hours"]))
    parts += _effects(results, policies, top)
    if list(first.users) != [""]:
        rows = ([user, *_cells([result.users[user] for result in results])] for user in _leading_users(first, top))
        parts.append(views.table(rows, ["user", *_headers(names)]))
    kinds = ([kind.name[-60:], kind.user or "-", *_cells([kind.score]), kind.verdict or ""] for kind in first.kinds)
    parts.append(views.table(kinds, ["most wasteful or hurt", "user", *_headers(names[:1]), ""]))
    if recorded:
        groups = ([group, *_cells([recorded[group]])] for group in stored.GROUPS if group in recorded)
        parts.append(views.table(groups, ["as recorded", *_headers(["as decided"])]))
    return "\n\n".join(parts)


def described(node: Node) -> str:
    if node.gpus:
        return f"{node.cpus} CPUs, {format_mib(node.mib)} and {views.counted(node.gpus, 'GPU')}"
    return f"{node.cpus} CPUs and {format_mib(node.mib)}"


def _figures(results: Sequence[Result], names: Sequence[str], price: Price, *, timed: bool) -> str:
    """Return the table of totals, with a column for the jobs as asked and one for each policy."""
    first = results[0]
    asked, every = first.every, first.shares.all

    def jobs(count: int) -> str:
        return _share(count, every.jobs)

    figures: dict[str, tuple[str, Callable[[Result], str]]] = {
        "node-hours": (_gbh(every.requested_node_hours), lambda r: _node_hours(r.shares.all)),
        "  if each job were known": ("", lambda r: _part(r.shares.bound_node_hours, every.requested_node_hours)),
        "node-hours saved": ("", lambda r: _part(r.shares.all.saved_node_hours, every.requested_node_hours)),
        _worth(price): ("", lambda r: price.of(r.shares.all.saved_node_hours)),
        "extra run time": ("", lambda r: f"{r.extra_time:.2%}"),
        "jobs with fewer CPUs": ("", lambda r: jobs(r.every.fewer_cpus)),
        "wasted GB-hours": (_gbh(asked.requested_waste_gbh), lambda r: _gbh(r.every.waste_gbh)),
        "freed GB-hours": ("", lambda r: _gbh(r.every.freed_gbh)),
        "jobs undersized": (jobs(asked.requested_undersized), lambda r: jobs(r.every.undersized)),
        "undersized by the policy": ("", lambda r: jobs(r.every.newly_undersized)),
        "killed for that": ("", lambda r: jobs(r.every.killed)),
        "jobs with less memory": ("", lambda r: jobs(r.every.lowered)),
        "jobs with more memory": ("", lambda r: jobs(r.every.raised)),
        "jobs rejected": ("", lambda r: jobs(r.every.rejected)),
        "of predictions, in the band": ("", lambda r: _share(r.every.in_band, r.every.predictions)),
    }
    if timed:
        figures["reserved GB-hours"] = (_gbh(first.shares.requested_gbh), _reserved)
        figures["  use above that"] = ("", _above)
        figures["jobs changed while running"] = ("", lambda r: jobs(r.every.followed))
        figures["  changes"] = ("", lambda r: f"{r.every.changes:,}")
    rows = ([name, cell, *map(show, results)] for name, (cell, show) in figures.items())
    return views.table(rows, ["", "as asked", *names])


def _worth(price: Price) -> str:
    assumed = "an assumed " if price.source == "assumed" else ""
    return f"saved, at {assumed}{price.of(1)} each"


def _headers(names: Sequence[str]) -> list[str]:
    return ["jobs", "waste as asked", *(title for name in names for title in (f"waste, {name}", "undersized"))]


def _cells(scores: Sequence[Score]) -> list[str]:
    each = (cell for score in scores for cell in (_gbh(score.waste_gbh), f"{score.undersized:,}"))
    return [f"{scores[0].jobs:,}", _gbh(scores[0].requested_waste_gbh), *each]


def _effects(results: Sequence[Result], policies: Sequence[Path], top: int) -> Iterator[str]:
    """Yield, for each policy that refuses, moves or warns, a table of the users whom it affects."""
    for result, policy in zip(results, policies):
        rows = []
        for each in result.effects.to_json(min(top, _NAMED_USERS)):
            named = [f"{user['user']} ({user['jobs']:,})" for user in each["by_user"] if user["user"]]
            more = [f"{each['users'] - len(named):,} more"] if named and each["users"] > len(named) else []
            rows.append([each["rule"], each["effect"], f"{each['jobs']:,}", ", ".join(named + more) or "-"])
        if rows:
            yield views.table(rows, [f"rule of {policy.stem}", "would have", "jobs", "users"])


def doubts_of_results(results: Sequence[Result], *, request_given: bool) -> Iterator[str]:
    """Yield what the replay had to assume or could not judge."""
    first = results[0]
    if first.assumed and not request_given:
        yield (
            "no job has a memory request, so each is taken to have asked for 16 GB; set that with --request, "
            "or name the file's column request_mib"
        )
    if count := first.without_cpu_use:
        yield (
            f"no CPU use is recorded for {views.counted(count, 'job')} with several CPUs, so they count as "
            "never slowed; if the log has none at all, add TotalCPU to sacct's fields, or a column %cpu or cpu_time"
        )
    if count := first.above_node:
        yield f"larger than the node, and so counted as more than one: {views.counted(count, 'job')}; see --node"
    if count := first.uncounted_gpus:
        yield (
            f"the GPUs of {views.counted(count, 'job')} are not counted, since the node has none, so the saving may "
            "be too high; give the node's GPUs, as in --node 64:256GiB:4"
        )
    for (rule, key), count in (entry for result in results for entry in result.effects.unjudged.items()):
        yield f'rule "{rule}" is left out for {views.counted(count, "job")}, whose `{key}` is not recorded'


def doubts_of_timelines(timelines: Timelines, results: Sequence[Result], follow: Optional[str]) -> Iterator[str]:
    """Yield the reasons why jobs were not followed while they ran."""
    first = results[0]
    if without := max(first.total.jobs + sum(first.left_out.values()) - first.with_timeline, 0):
        yield f"{timelines.path}: no samples of {views.counted(without, 'job')}; its ids must be those of the log"
    if not follow:
        yield "no running job is changed; for that, add --follow both or --follow down"
    elif first.with_timeline and not any(result.followable for result in results):
        yield "no job is followed; that takes a rule with `follow_running: true`, as in the policy lean"
