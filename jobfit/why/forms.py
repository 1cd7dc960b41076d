"""Formats the record of a job as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from esub.scheduler.attempts import State
from jobcore import masking
from jobcore.records import DecisionRecord, Ending, Run, Source
from jobcore.resources import JSON_KEYS, WORDS, Resources, describe, number
from jobcore.schedulers.traits import traits_of
from jobcore.units import format_mib, format_seconds
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.top.forms import job_json, note_json
from jobfit.why import use
from jobfit.why.holding import STEWARDS_ACTIONS, Holding, held_by, holding_of, text_of
from jobfit.why.job_record import CANCELLED, SENT_BACK, JobAttempt, JobRecord

_FAR_OVER, _LEAST_EXCESS_MIB = 1.5, 16
_MOST_OTHERS = 20
_LOST_TIME = ("held_s", "shared_s", "credited_s")
_OUTSIDE = "outside jobfit: by its owner, an admin or the scheduler"


def as_text(job: JobRecord) -> str:
    attempt, holding = job.latest, holding_of(job)
    parts: list[str] = [
        masking.lines([_heading(job), *job.notes, _request_text(job, holding), *_change_lines(job, holding)])
    ]
    if run := attempt.run:
        # The amendments above say the same, with their times.
        actions = [each for each in run.actions if not (holding.amendments and each.kind in STEWARDS_ACTIONS)]
        parts.append(views.run_text(replace(run, actions=tuple(actions)), _outcome_text(attempt)))
        parts += filter(None, [use.chart(run, run.usage.elapsed_s or 0)])
    elif job.now and job.curves:
        parts += filter(None, [use.now_text(job.now), use.chart(job.curves, job.now.elapsed_s)])
    elif attempt.started and attempt.ended:
        parts.append("It was not measured, or its run has not reached this machine.")
    parts += filter(None, [_remark(job, holding), _others_text(job)])
    return masking.lines(parts, "\n\n")


def as_json(job: JobRecord) -> Json:
    attempt, holding = job.latest, holding_of(job)
    decided = views.decision_json(job.decision)
    moved = holding.outcome.moves[len(decided["moves"]) :]
    return {
        **decided,
        "at_submission": decided["granted"],
        **views.resources_json("granted", holding.outcome.granted),
        "placement": {**decided["placement"], **{move.field: move.after for move in moved}},
        "ceiling_mib": holding.outcome.ceiling_mib,
        **_attempt_details(attempt, holding.outcome.granted),
        **_now_json(job),
        "idle_actions": list(map(note_json, job.idle_notes)),
        "other_runs": [_attempt_details(other, held_by(other)) for other in job.others if other.run],
        "other_attempts": [_attempt_json(other) for other in job.others],
        "amendments": [vars(amendment) for amendment in holding.amendments],
        "followed": holding.followed,
        "changed_outside": [
            {"field": JSON_KEYS.get(each.field, each.field), "before": number(each.before), "after": number(each.after)}
            for each in holding.outside
        ],
        "remarks": [*job.notes, *filter(None, [_remark(job, holding)])],
    }


def _now_json(job: JobRecord) -> Json:
    """Return the key `now`, and for a running job also the keys that a run would have, with its figures so far."""
    if not (job.now and job.curves):
        return {"now": None}
    so_far = {key: getattr(job.now, key) for key in ("job_id", "held_s", "credited_s", "gpu_util_pct", "gpu_mem_mib")}
    curves = {key: getattr(job.curves, key) for key in ("timeline", "cpu_timeline", "gpu_timeline")}
    return {"now": job_json(job.now), **so_far, **curves}


def _attempt_details(attempt: JobAttempt, held: Resources) -> Json:
    """Return an attempt as JSON. If its reservation changed while it ran, the first one is given."""
    told, of_run = attempt.told, views.run_json(attempt.run)
    return {
        **of_run,
        "job_id": of_run["job_id"] or attempt.job_id,
        "started": attempt.started,
        "ended": attempt.ended,
        "ending": attempt.ending,
        **{key: attempt.run and getattr(attempt.run.usage, key) for key in _LOST_TIME},
        "reservation_mib": of_run["reservation_mib"] if of_run.get("reservations") else number(held.reservation_mib),
        "cpus": number(held.cpus),
        "walltime_s": number(held.walltime_s),
        "state": told and told.state.value,
        "scheduler_state": told and told.word,
        "exit_code": _exit_code(attempt),
        "cancelled_by": told.cancelled_by if told and told.state is State.CANCELLED else None,
        "waits_for": told and told.waits_for,
    }


def _attempt_json(attempt: JobAttempt) -> Json:
    whole = _attempt_details(attempt, held_by(attempt))
    kept = ("state", "scheduler_state", "started", "ended", "ending", "exit_code", "cancelled_by", *_LOST_TIME)
    return {
        "job_id": attempt.job_id,
        **{key: whole[key] for key in kept},
        **views.resources_json("granted", held_by(attempt)),
        "demand_mib": attempt.run and attempt.run.usage.demand_mib,
    }


def _exit_code(attempt: JobAttempt) -> Optional[int]:
    if attempt.told and attempt.told.exit_code is not None:
        return attempt.told.exit_code
    return attempt.run.usage.exit_code if attempt.run else None


def _heading(job: JobRecord) -> str:
    attempt = job.latest
    if job.now and not attempt.told:
        return f"Job {job.now.job_id}: {job.now.state}, as its node reports"
    if attempt.told:
        scheduler = traits_of(attempt.told.scheduler).title
        return f"Job {attempt.job_id}: {_outcome_text(attempt)}; {scheduler} says {attempt.told.word}"
    return f"Job {attempt.job_id}" if attempt.run else "The job has not finished, or was not measured."


def _outcome_text(attempt: JobAttempt) -> str:
    """Describe an attempt's state, or how it ended."""
    told, run, ending = attempt.told, attempt.run, attempt.ending
    if told and told.state is State.WAITING:
        return f"waiting ({told.waits_for})" if told.waits_for else "waiting"
    if told and not told.state.is_over:
        return told.state.value + (f", started {views.when(told.started)}" if told.started else "")
    if told and ending == CANCELLED:
        by = f" by {told.cancelled_by}" if told.cancelled_by else ""
        return f"cancelled{by}{'' if attempt.started else ' while it waited'}"
    if run and ending == SENT_BACK:
        return views.ending_text(run)
    text = views.ending_words(Ending(ending), _exit_code(attempt)) if ending else ""
    if told and told.state in (State.REQUEUED, State.INTERRUPTED):
        cause = "requeued" if told.state is State.REQUEUED else "stopped by the scheduler"
        return f"{text}, and {cause}" if run and run.ending not in (Ending.SIGNALLED, Ending.UNKNOWN) else cause
    if run and run.ending.for_memory and ending != run.ending.value:
        return f"{text}, though a part of it was {views.ending_words(run.ending)}"
    return text


def _request_text(job: JobRecord, holding: Holding) -> str:
    told, held = job.latest.told, holding.outcome.granted
    if job.decision:
        run = job.latest.run
        outcome = replace(holding.outcome, ceiling_mib=None) if run and views.unenforced_limit(run) else holding.outcome
        return views.decision_text(job.decision, outcome)
    text = "No decision is recorded for it."
    if told and told.decision_id:
        text = f"Its decision, {told.decision_id}, has not reached this machine, or is no longer kept."
    elif told and not told.state.is_over:
        text = "No decision is linked to it: jobfit did not see it, or it has a description of its own."
    rows = [(word, describe(field, value)) for field, word in WORDS.items() if number(value := getattr(held, field))]
    return masking.lines([text, "", views.table(rows, ("", "held"))]) if rows else text


def _change_lines(job: JobRecord, holding: Holding) -> Iterator[str]:
    for amendment in holding.amendments[-_MOST_OTHERS:]:
        which = f"For job {amendment.job_id}" if amendment.job_id else "While it waited"
        yield f"{which}, at {views.when(amendment.time)}, {amendment}"
    yield from filter(None, [text_of(list(holding.followed), list(job.followed))])
    if (run := job.sent_back) and run is not job.latest.run:
        waited = f", after a wait of {format_seconds(round(run.usage.held_s))}" if run.usage.held_s >= 1 else ""
        yield f"At {views.when(run.ended)}, its node sent it back to the queue with its own request{waited}"
    for note in job.idle_notes:
        yield f"At {views.when(note.time)}, {note}"
    if longer := holding.may_be_credit:
        before, after = (describe(longer.field, amount) for amount in (longer.before, longer.after))
        yield f"Its walltime went from {before} to {after}: credit for time that it lost, or an admin's change"
    for change in holding.outside:
        before, after = (describe(change.field, amount) for amount in (change.before, change.after))
        yield f"Its {WORDS[change.field]} went from {before} to {after} {_OUTSIDE}"
    for move in holding.outcome.moves[len(job.decision.outcome.moves) :] if job.decision else ():
        yield f"It went from queue {move.before} to {move.after} {_OUTSIDE}"


def _remark(job: JobRecord, holding: Holding) -> Optional[str]:
    """Return a remark on a run whose demand was far over its largest reservation, or None for any other."""
    run, held = job.latest.run, holding.outcome.granted
    demand_mib, mib = run and run.usage.demand_mib, number(held.reservation_mib)
    if not (run and demand_mib and mib):
        return None
    if run.reservations:
        mib = max([mib, (run.granted and run.granted.memory_mib) or 0, *(each for _, each in run.reservations)])
    if demand_mib < max(_FAR_OVER * mib, mib + _LEAST_EXCESS_MIB):
        return None
    text = (
        f"Its demand of {format_mib(demand_mib)} was {demand_mib / mib:.1f} times its reservation of {format_mib(mib)}."
    )
    return f"{text} {_explain_excess(job.decision, holding, run, mib)}"


def _explain_excess(decision: Optional[DecisionRecord], holding: Holding, run: Run, mib: int) -> str:
    """Say who chose the reservation of `mib` that a run went over, and what the user can do."""
    sources = {change.source for change in decision.outcome.changes} if decision else set()
    asked_mib = (run.requested and run.requested.memory_mib) or 0
    risk = "On a full node, a job that is past its own request is the first to be killed."
    wait = "On a full node it waits for that memory."
    if any(change.field == "reservation_mib" for change in holding.outside) or 0 < asked_mib <= mib:
        return f"{risk} Ask for more than that demand."
    if sources & {Source.OPTIMAL, Source.PROBED}:
        return "That was meant: the rest could go to swap."
    if Source.PINNED in sources:
        return f"{wait} The reservation was pinned; see `jobfit cache pin`."
    if not asked_mib:
        return risk
    if (run.usage.demand_mib or 0) <= asked_mib:
        return f"That is within the {format_mib(asked_mib)} that it asked for. {wait}"
    return f"That is also over the {format_mib(asked_mib)} that it asked for. {risk}"


def _others_text(job: JobRecord) -> Optional[str]:
    if not job.others:
        return None
    rows = []
    for attempt in job.others[:_MOST_OTHERS]:
        held, run = held_by(attempt), attempt.run
        rows.append(
            (
                attempt.job_id,
                views.when(attempt.started) if attempt.started else "-",
                *(describe(field, getattr(held, field)) for field in ("cpus", "reservation_mib", "walltime_s")),
                views.size(run.ceiling_mib if run else None, "-"),
                views.size(run.usage.demand_mib if run else None, "-"),
                _outcome_text(attempt),
            )
        )
    headers = ("job", "started", "CPUs", "reservation", "walltime", "ceiling", "demand", "outcome")
    more = len(job.others) - len(rows)
    rest = [f"There are {more:,} more. Give an element's id to see it."] if more else []
    return masking.lines(["Other elements and attempts:", views.table(rows, headers), *rest])
