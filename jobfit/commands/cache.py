"""`jobfit cache`: lists, shows, pins and forgets what has been learned."""

from __future__ import annotations

import contextlib
import json
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Optional

from esub.decision.sizing import below_demand
from esub.service.job_search import MAX_HISTORIES
from esub.service.queries import MAX_LISTED
from esub.submitters import submitter_of
from jobcache.learning.r_predict import MIN_RUNS, Estimate, Knowledge
from jobcache.shared_fs.mirror import Mirror
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec, masking
from jobcore.errors import InputError
from jobcore.site.model import DEFAULT_SERVER_TYPE
from jobcore.units import format_seconds, parse_mib
from jobfit.client.service_client import consult, whose
from jobfit.context import Context
from jobfit.output import views

_IDLE_BELOW_MIB = 8
_HEADERS = (
    *("user", "signature", "program", "last job", "ended", "asked", "longest", "server type"),
    *("runs", "demand", "hot set", "R_predict", "R_opt", "pinned", "note"),
)


def execute(context: Context, arguments: Namespace) -> int:
    if arguments.action == "list":
        print_list(_listed(context, arguments.user), _fewest_runs(context), arguments.json)
        return 0
    message = {"op": arguments.action, "signature": getattr(arguments, "signature", ""), **whose(arguments.user)}
    if arguments.action == "pin" and arguments.size != "off":
        try:
            message["mib"] = str(parse_mib(arguments.size))
        except ValueError as error:
            raise InputError(str(error)) from None
    found, *job_histories = json.loads(consult(context, message, views.warn))
    knowledge = codec.decode(Knowledge, found[0])
    if arguments.action == "show":
        shown = [codec.decode(JobHistory, job_history) for job_history in job_histories[0]]
        print_signature(knowledge, shown, _fewest_runs(context), arguments.json)
    elif arguments.json:
        views.print_json({"signature": knowledge.signature, "pinned_mib": int(message.get("mib", 0)) or None})
    else:
        pinned = f"pinned at {views.size(int(message['mib']))}" if "mib" in message else "no longer pinned"
        done = "forgotten" if arguments.action == "forget" else pinned
        print(masking.one_line(f"{knowledge.signature} ({knowledge.label}): {done}"))
    return 0


def _listed(context: Context, user: Optional[str]) -> dict[int, list[Knowledge]]:
    """Return the signatures by uid: the named user's, or else everybody's for an admin, or else the caller's."""
    uid = int(whose(user)["uid"]) if user else os.getuid()
    by_uid = {uid: _of_user(context, uid)}
    if user is None and context.owns_state:
        with context.places.as_account(), contextlib.closing(Mirror(context.places)) as mirror:
            by_uid = {each: mirror.of_user(each) for each in mirror.users()}
    return {uid: list(filter(_has_taught, signatures)) for uid, signatures in by_uid.items()}


def _of_user(context: Context, uid: int) -> list[Knowledge]:
    signatures: list[Knowledge] = []
    while True:
        message = {"op": "list", "uid": str(uid), "after": signatures[-1].signature if signatures else ""}
        (found,) = json.loads(consult(context, message, views.warn))
        signatures += [codec.decode(Knowledge, entry) for entry in found]
        if len(found) < MAX_LISTED:
            return signatures


def _has_taught(knowledge: Knowledge) -> bool:
    """Return whether a signature has a pin or an estimate. One whose jobs have all failed has neither."""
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


def rows_of(knowledge: Knowledge, fewest_runs: int = MIN_RUNS) -> Iterator[tuple[object, ...]]:
    """Yield a signature's rows, one for each server type, with every column but the user."""
    pinned = views.size(knowledge.pinned_mib, "-")
    for estimate in knowledge.estimates:
        found = (
            estimate.demand_mib,
            estimate.hot_mib,
            estimate.predict_mib or estimate.early_mib,
            r_opt_mib(estimate),
        )
        sizes = (views.size(mib, "-") for mib in found)
        note = ", ".join(_notes(estimate, fewest_runs))
        kind = knowledge.signature, knowledge.label, *_marks_of_kind(estimate)
        yield *kind, estimate.server_type, estimate.runs, *sizes, pinned, note
    if not knowledge.estimates:
        yield knowledge.signature, knowledge.label, *"-----", 0, *"----", pinned, ""


def _marks_of_kind(estimate: Estimate) -> tuple[str, ...]:
    """Return the cells that tell two signatures of one program apart. No command line or job name is stored."""
    cpus = f", {estimate.cpus} CPUs" if (estimate.cpus or 1) > 1 else ""
    return (
        estimate.latest_job or "-",
        views.when(estimate.latest)[:-3] if estimate.latest else "-",
        views.size(estimate.usual_mib, "-") + cpus,
        format_seconds(estimate.elapsed_s) if estimate.elapsed_s else "-",
    )


def _table(rows: Iterable[tuple[object, ...]]) -> str:
    """Format rows as a table, without the columns that are empty in every row."""
    columns = [column for column in zip(_HEADERS, *rows) if set(column[1:]) - {"-", "", DEFAULT_SERVER_TYPE}]
    headers, *cells = zip(*columns)
    return views.table(cells, headers)


def _notes(estimate: Estimate, fewest_runs: int) -> Iterator[str]:
    """Yield the phrases of the "note" column. The CPUs needed are at the default budget, and not the policy's."""
    if estimate.verdict:
        yield estimate.verdict
    if estimate.suspended:
        yield "suspended"
    if estimate.imported:
        yield "imported"
    if estimate.early_mib and estimate.runs < fewest_runs:
        yield f"used after {fewest_runs} good runs or with `min_runs: {estimate.runs}`"
    if (first_mib := first_r_opt_mib(estimate)) and not estimate.evidence:
        yield f"with {estimate.swap_tier or 'swap'}, R_opt may be near {views.size(first_mib)}"
    if estimate.fit:
        yield "follows its input"
    if estimate.variants:
        least, most = (views.size(pick(each.predict_mib for each in estimate.variants)) for pick in (min, max))
        yield f"{len(estimate.variants)} variants get {least} to {most}"
    cpus = estimate.cpu_need and estimate.cpu_need.to_reserve(below_demand.DEFAULT_BUDGET)
    if cpus and cpus < (estimate.cpus or 0):
        yield f"needs {cpus} of {estimate.cpus} CPUs"


def print_list(by_uid: dict[int, list[Knowledge]], fewest_runs: int, as_json: bool) -> None:
    """Print every signature of these users. A learned value is used after `fewest_runs` good runs."""

    def order(entry: tuple[str, Knowledge]) -> tuple[str, str, int]:
        user, knowledge = entry
        return user, knowledge.label, -max((estimate.latest or 0 for estimate in knowledge.estimates), default=0)

    named = sorted(((submitter_of(uid).name, each) for uid in by_uid for each in by_uid[uid]), key=order)
    if as_json:
        views.print_json({"signatures": [{"user": user, **_knowledge_json(each)} for user, each in named]})
        return
    has_others = any(signatures and uid != os.getuid() for uid, signatures in by_uid.items())
    rows = [(user if has_others else "", *row) for user, each in named for row in rows_of(each, fewest_runs)]
    print(_table(rows) if rows else "Nothing has been learned yet.")
    if has_others:
        print("\nTo show, pin or forget another user's signature, add --user NAME.")


def print_signature(knowledge: Knowledge, job_histories: list[JobHistory], fewest_runs: int, as_json: bool) -> None:
    """Print one signature and its latest runs."""
    runs = [job_history.run for job_history in job_histories if job_history.run]
    if as_json:
        views.print_json({**_knowledge_json(knowledge), "runs": [views.run_json(run) for run in runs]})
        return
    print(_table(("", *row) for row in rows_of(knowledge, fewest_runs)))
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
    if len(rows) == MAX_HISTORIES:
        print(f"These are its latest {MAX_HISTORIES} runs.")


def r_opt_mib(estimate: Estimate) -> Optional[int]:
    """Return R_opt at the default slowdown budget, which may not be the policy's."""
    found = below_demand.optimum(estimate, below_demand.DEFAULT_BUDGET)
    return found.mib if found else None


def first_r_opt_mib(estimate: Estimate) -> Optional[int]:
    """Return the R_opt that a signature's ordinary runs suggest, at the default slowdown budget, or None.

    A job that touched next to nothing was only waiting while it was sampled, which says nothing of its work.
    """
    if (estimate.hot_mib or 0) < _IDLE_BELOW_MIB:
        return None
    return below_demand.first_estimate_mib(estimate, below_demand.DEFAULT_BUDGET)


def _knowledge_json(knowledge: Knowledge) -> views.Json:
    return {
        **{name: value for name, value in vars(knowledge).items() if name != "prior"},
        "estimates": [
            {
                **asdict(estimate),
                "scheduler_limits": estimate.scheduler_limits.value,
                "r_opt_mib": r_opt_mib(estimate),
                "first_r_opt_mib": first_r_opt_mib(estimate),
                # Released keys stay, with the values that mean "not known" and "no bound".
                "steps": None,
                "cpu_need": estimate.cpu_need and {**asdict(estimate.cpu_need), "least": 1, "starved": 0.0},
            }
            for estimate in knowledge.estimates
        ],
    }
