"""jobfit cache: lists, shows, pins and forgets what has been learned."""

from __future__ import annotations

import contextlib
import json
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Optional

from esub.service.queries import MAX_LISTED, MAX_STORIES
from esub.submitters import submitter_of
from jobcache.learning.cpus import USUAL_BUDGETS
from jobcache.learning.r_predict import MIN_RUNS, Estimate, Knowledge
from jobcache.shared_fs.mirror import Mirror
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.errors import InputError
from jobcore.site.model import DEFAULT_SERVER_TYPE
from jobcore.units import format_seconds, parse_mib
from jobfit.client.service_client import consult, whose
from jobfit.context import Context
from jobfit.output import views

_HEADERS = (
    *("user", "signature", "program", "last job", "ended", "asked", "longest", "server type"),
    *("runs", "demand", "hot set", "R_predict", "R_opt", "pinned", "note"),
)


def execute(context: Context, arguments: Namespace) -> int:
    if arguments.action == "list":
        _list(_listed(context, arguments.user), _fewest_runs(context), arguments.json)
        return 0
    message = {"op": arguments.action, "signature": getattr(arguments, "signature", ""), **whose(arguments.user)}
    if arguments.action == "pin" and arguments.size != "off":
        try:
            message["mib"] = str(parse_mib(arguments.size))
        except ValueError as error:
            raise InputError(str(error)) from None
    found, *job_histories = json.loads(consult(context, message, views.warn))
    known = [codec.decode(Knowledge, entry) for entry in found]
    if arguments.action == "show":
        shown = [codec.decode(JobHistory, job_history) for job_history in job_histories[0]]
        _show(known[0], shown, _fewest_runs(context), arguments.json)
    elif arguments.json:
        views.print_json({"signature": known[0].signature, "pinned_mib": int(message.get("mib", 0)) or None})
    else:
        pinned = f"pinned at {views.size(int(message['mib']))}" if "mib" in message else "no longer pinned"
        done = "forgotten" if arguments.action == "forget" else pinned
        print(views.one_line(f"{known[0].signature} ({known[0].label}): {done}"))
    return 0


def _listed(context: Context, user: Optional[str]) -> dict[int, list[Knowledge]]:
    """Return what is learned, by uid: of the named user, or else of all for an admin, or else of the caller."""
    uid = int(whose(user)["uid"]) if user else os.getuid()
    known = {uid: _of_user(context, uid)}
    if user is None and context.owns_state:
        with context.places.as_account(), contextlib.closing(Mirror(context.places)) as mirror:
            known = {each: mirror.of_user(each) for each in mirror.users()}
    return {uid: list(filter(_has_taught, signatures)) for uid, signatures in known.items()}


def _of_user(context: Context, uid: int) -> list[Knowledge]:
    known: list[Knowledge] = []
    while True:
        message = {"op": "list", "uid": str(uid), "after": known[-1].signature if known else ""}
        (found,) = json.loads(consult(context, message, views.warn))
        known += [codec.decode(Knowledge, entry) for entry in found]
        if len(found) < MAX_LISTED:
            return known


def _has_taught(knowledge: Knowledge) -> bool:
    """Return whether a job of this kind could be sized by anything, as one that has only ever failed cannot."""
    return bool(knowledge.pinned_mib) or any(
        estimate.demand_mib is not None or estimate.walltime for estimate in knowledge.estimates
    )


def _fewest_runs(context: Context) -> int:
    """Return the fewest good runs after which some rule of the policy uses a learned value."""
    try:
        return min(
            (rule.actions.min_runs for rule in context.settings.policy.rules if rule.actions.min_runs), default=MIN_RUNS
        )
    except InputError as error:
        views.warn(f"{error}; the notes are for the default policy")
        return MIN_RUNS


def _rows(knowledge: Knowledge, fewest_runs: int = MIN_RUNS) -> Iterator[tuple[object, ...]]:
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
        note = ", ".join(filter(None, [*marks, *_qualifiers(estimate, fewest_runs)]))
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


def _qualifiers(estimate: Estimate, fewest_runs: int) -> Iterator[str]:
    """The CPUs are those at the default budget; `explain` shows what the policy's own makes of them."""
    if estimate.early_mib and estimate.runs < fewest_runs:
        yield f"used after {fewest_runs} good runs or with `min_runs: {estimate.runs}`"
    if (first_mib := views.first_r_opt_mib(estimate)) and not estimate.evidence:
        yield f"with {estimate.swap_tier or 'swap'}, R_opt may be near {views.size(first_mib)}"
    if estimate.fit:
        yield "follows its input"
    if estimate.variants:
        least, most = (views.size(pick(each.predict_mib for each in estimate.variants)) for pick in (min, max))
        yield f"{len(estimate.variants)} variants get {least} to {most}"
    if estimate.cpu_need and (cpus := estimate.cpu_need.fewest(*USUAL_BUDGETS)) < (estimate.cpus or 0):
        yield f"needs {cpus} of {estimate.cpus} CPUs"


def _list(by_uid: dict[int, list[Knowledge]], fewest_runs: int, as_json: bool) -> None:
    def order(entry: tuple[str, Knowledge]) -> tuple[str, str, int]:
        user, knowledge = entry
        return user, knowledge.label, -max((estimate.latest or 0 for estimate in knowledge.estimates), default=0)

    known = sorted(((submitter_of(uid).name, each) for uid in by_uid for each in by_uid[uid]), key=order)
    if as_json:
        views.print_json({"signatures": [{"user": user, **views.knowledge_json(each)} for user, each in known]})
        return
    has_others = any(signatures and uid != os.getuid() for uid, signatures in by_uid.items())
    rows = [(user if has_others else "", *row) for user, each in known for row in _rows(each, fewest_runs)]
    print(_table(rows) if rows else "Nothing has been learned yet.")
    if has_others:
        print("\nTo show, pin or forget another user's signature, add --user NAME.")


def _show(knowledge: Knowledge, job_histories: list[JobHistory], fewest_runs: int, as_json: bool) -> None:
    runs = [job_history.run for job_history in job_histories if job_history.run]
    if as_json:
        views.print_json({**views.knowledge_json(knowledge), "runs": [views.run_json(run) for run in runs]})
        return
    print(_table(("", *row) for row in _rows(knowledge, fewest_runs)))
    for estimate in knowledge.estimates:
        if estimate.early_mib and estimate.runs < fewest_runs:
            print(f"On {estimate.server_type}: {estimate.runs} of the {fewest_runs} good runs needed.")
        elif estimate.withheld and not estimate.early_mib:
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
