"""jobfit cache: lists, shows, pins and forgets what has been learned."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator

from esub.queries import MAX_LISTED, MAX_STORIES
from jobcache import codec
from jobcache.errors import InputError
from jobcache.learning.cpus import USUAL_BUDGETS
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.shared_fs.snapshot import JobHistory
from jobcache.site import DEFAULT_SERVER_TYPE
from jobcache.units import format_seconds, parse_mib
from jobfit import views
from jobfit.context import Context
from jobfit.service_client import consult, whose

_HEADERS = (
    *("signature", "program", "last job", "ended", "asked", "longest", "server type"),
    *("runs", "demand", "hot set", "R_predict", "R_opt", "pinned", "note"),
)


def execute(context: Context, arguments: Namespace) -> int:
    message = {"op": arguments.action, "signature": getattr(arguments, "signature", ""), **whose(arguments.user)}
    if arguments.action == "pin" and arguments.size != "off":
        try:
            message["mib"] = str(parse_mib(arguments.size))
        except ValueError as error:
            raise InputError(str(error)) from None
    found, *stories = json.loads(consult(context, message, views.warn))
    known = [codec.decode(Knowledge, entry) for entry in found]
    if arguments.action == "list":
        while len(found) == MAX_LISTED:
            (found,) = json.loads(consult(context, {**message, "after": known[-1].signature}, views.warn))
            known += [codec.decode(Knowledge, entry) for entry in found]
        _list(known, arguments.json)
    elif arguments.action == "show":
        _show(known[0], [codec.decode(JobHistory, story) for story in stories[0]], arguments.json)
    elif arguments.json:
        views.print_json({"signature": known[0].signature, "pinned_mib": int(message.get("mib", 0)) or None})
    else:
        pinned = f"pinned at {views.size(int(message['mib']))}" if "mib" in message else "no longer pinned"
        done = "forgotten" if arguments.action == "forget" else pinned
        print(views.one_line(f"{known[0].signature} ({known[0].label}): {done}"))
    return 0


def _rows(knowledge: Knowledge) -> Iterator[tuple[object, ...]]:
    pinned = views.size(knowledge.pinned_mib, "-")
    for estimate in knowledge.estimates:
        found = (
            estimate.demand_mib,
            estimate.hot_mib,
            estimate.predict_mib or estimate.early_mib,
            views.r_opt_mib(estimate),
        )
        sizes = (views.size(mib, "-") for mib in found)
        marks = (estimate.verdict, "suspended" * estimate.suspended, "imported" * estimate.imported)
        note = ", ".join(filter(None, [*marks, *_qualifiers(estimate)]))
        kind = knowledge.signature, knowledge.label, *_marks_of_kind(estimate)
        yield *kind, estimate.server_type, estimate.runs, *sizes, pinned, note
    if not knowledge.estimates:
        yield knowledge.signature, knowledge.label, *"-----", 0, *"----", pinned, ""


def _marks_of_kind(estimate: Estimate) -> tuple[str, ...]:
    """What tells two signatures of one program apart, since no command line, path or job name is stored."""
    cpus = f", {estimate.cpus} CPUs" if (estimate.cpus or 1) > 1 else ""
    return (
        estimate.latest_job or "-",
        views.when(estimate.latest)[:-3] if estimate.latest else "-",
        views.size(estimate.usual_mib, "-") + cpus,
        format_seconds(estimate.elapsed_s) if estimate.elapsed_s else "-",
    )


def _table(rows: Iterable[tuple[object, ...]]) -> str:
    """Without the columns that are empty in every row."""
    columns = [column for column in zip(_HEADERS, *rows) if set(column[1:]) - {"-", "", DEFAULT_SERVER_TYPE}]
    headers, *cells = zip(*columns)
    return views.table(cells, headers)


def _qualifiers(estimate: Estimate) -> Iterator[str]:
    """The CPUs are those at the default budget; `explain` shows what the policy's own makes of them."""
    if estimate.early_mib:
        yield f"used only with `min_runs: {estimate.runs}`"
    if (first_mib := views.first_r_opt_mib(estimate)) and not estimate.evidence:
        yield f"with {estimate.swap_tier or 'swap'}, R_opt may be near {views.size(first_mib)}"
    if estimate.fit:
        yield "follows its input"
    if estimate.variants:
        least, most = (views.size(pick(each.predict_mib for each in estimate.variants)) for pick in (min, max))
        yield f"{len(estimate.variants)} variants get {least} to {most}"
    if estimate.cpu_need and (cpus := estimate.cpu_need.fewest(*USUAL_BUDGETS)) < (estimate.cpus or 0):
        yield f"needs {cpus} of {estimate.cpus} CPUs"


def _list(known: list[Knowledge], as_json: bool) -> None:
    known.sort(key=lambda each: (each.label, -max((estimate.latest or 0 for estimate in each.estimates), default=0)))
    if as_json:
        views.print_json({"signatures": [views.knowledge_json(knowledge) for knowledge in known]})
    else:
        rows = [row for knowledge in known for row in _rows(knowledge)]
        print(_table(rows) if rows else "Nothing has been learned yet.")


def _show(knowledge: Knowledge, stories: list[JobHistory], as_json: bool) -> None:
    runs = [story.run for story in stories if story.run]
    if as_json:
        views.print_json({**views.knowledge_json(knowledge), "runs": [views.run_json(run) for run in runs]})
        return
    print(_table(_rows(knowledge)))
    for estimate in knowledge.estimates:
        if estimate.early_mib:
            print(f"On {estimate.server_type}, unless the policy says `min_runs`: {estimate.withheld}.")
        elif estimate.withheld:
            print(f"No R_predict on {estimate.server_type}: {estimate.withheld}.")
    rows = [
        (
            run.listed_id,
            views.when(run.started),
            *(views.size(side.memory_mib if side else None, "-") for side in (run.requested, run.granted)),
            views.size(run.usage.demand_mib),
            views.ending_text(run),
        )
        for run in runs
    ]
    if rows:
        print("\n" + views.table(rows, ("job", "started", "asked", "granted", "demand", "ended")))
    if len(rows) == MAX_STORIES:
        print(f"These are its latest {MAX_STORIES} runs.")
