"""`jobfit off` and `jobfit on`: switch jobfit for the whole site. `off --restore` restores waiting jobs."""

from __future__ import annotations

import collections
import time
from argparse import Namespace
from collections.abc import Sequence

from esub.policy.model import Policy
from esub.scheduler import registry
from esub.scheduler.attempts import State
from esub.scheduler.cluster_watch import ask_and_apply
from esub.scheduler.interface import Scheduler
from esub.scheduler.queue import Stage
from esub.settings import VERSION, Settings, load_compiled
from jobcache.shared_fs import ledger, off_switch
from jobcore.errors import InputError, JobfitError
from jobcore.resources import JSON_KEYS, WORDS, describe, number
from jobfit.context import Context
from jobfit.output import views
from jobfit.steward.owners import restorer_for
from jobfit.steward.planners.restoring import Restoration, Result
from jobfit.steward.restoring import restore

_RESTORED_FIELDS = ("cpus", "reservation_mib", "limit_mib", "walltime_s")
_FOLLOW_S = 5  # within which the services of other machines follow the switch
_NO_SCHEDULER = "neither squeue nor bjobs is on PATH; run this where the scheduler's commands work"


def execute(context: Context, arguments: Namespace) -> int:
    off, restores = arguments.command == "off", getattr(arguments, "restore", False)
    if isinstance(restores, str):
        return _restore_one(context, restores, as_json=arguments.json)
    if not context.owns_state:
        hint = "; to restore one job of your own, run: jobfit off --restore JOBID" if restores else ""
        raise JobfitError(
            f"only root and the owner of {context.places.state} can switch jobfit {arguments.command}{hint}"
        )
    context.places.prepare()
    was_off = off_switch.is_off(context.places)
    off_switch.turn(context.places, off=off)
    if not arguments.json:
        print(f"jobfit is {arguments.command} here. The services on other machines follow within {_FOLLOW_S} seconds.")
    if restores:
        return _restore_all(
            context, others_follow=not was_off and bool(context.site.directories.shared), as_json=arguments.json
        )
    if arguments.json:
        views.print_json({"off": off})
    elif off:
        print("Waiting jobs stay lowered. To give them their own requests back, run: jobfit off --restore")
    return 0


def _schedulers(settings: Settings) -> list[Scheduler]:
    return [each for each in registry.every().values() if each.is_here(settings.site)]


def _restore_all(context: Context, *, others_follow: bool, as_json: bool) -> int:
    """Restore every waiting job, and again once the other machines have followed and lower no more of them."""
    followed_at = time.monotonic() + _FOLLOW_S
    settings = ask_and_apply(_settings(context))
    done, errors = _sweep(context, settings)
    if others_follow and not errors:
        time.sleep(max(followed_at - time.monotonic(), 0))
        later, errors = _sweep(context, settings)
        restored = [each for each in done if each.result is Result.RESTORED or each.job.stage is not Stage.WAITING]
        done = list({each.job.job_id: each for each in (*(done if errors else restored), *later)}.values())
    if as_json:
        _print_json(done, errors, off=True)
    elif done or not errors:
        print(_text(done) if done else "No waiting job has less than it asked for.")
    for text in errors:
        views.warn(f"jobfit is off, but waiting jobs could not be listed: {text}")
    return int(bool(errors) or any(each.result is Result.FAILED for each in done))


def _sweep(context: Context, settings: Settings) -> tuple[list[Restoration], list[str]]:
    done: list[Restoration] = []
    errors = [] if _schedulers(settings) else [_NO_SCHEDULER]
    for each in _schedulers(settings):
        try:
            with context.places.as_account():
                done += restore(settings, context.places, each.queue(settings.site))
        except (JobfitError, OSError) as error:
            errors.append(str(error))
    return done, errors


def _restore_one(context: Context, job_id: str, *, as_json: bool) -> int:
    """Restore one waiting job, array or element for good, and leave the switch as it is."""
    if not ledger.JOB_ID.fullmatch(job_id):
        raise InputError(f"{job_id[:40]!r} is no job id; give one such as 4711, 4711_3 or '4711[3]'")
    done = _opt_out(context, job_id)
    if as_json:
        _print_json(done, [], off=off_switch.is_off(context.places))
    else:
        print(_text(done) if done else f"Job {job_id} has all that it asked for, and keeps it.")
    return int(any(each.result is not Result.RESTORED for each in done))


def _opt_out(context: Context, job_id: str) -> list[Restoration]:
    settings = ask_and_apply(_settings(context))
    if not _schedulers(settings):
        raise JobfitError(_NO_SCHEDULER)
    for each in _schedulers(settings):
        queue = each.queue(settings.site)
        jobs = queue.look(job_id)
        if waiting := [job for job in jobs if job.stage is Stage.WAITING]:
            with restorer_for(context, settings, queue, waiting[0]) as restorer:
                return restorer.opt_out(job_id, waiting)
        if not jobs and any(attempt.state is State.WAITING for attempt in each.attempts(settings.site, job_id)):
            return []  # it never went through jobfit
    raise JobfitError(f"no job {job_id} is waiting, and only a waiting job can be restored; see: jobfit why {job_id}")


def _print_json(done: Sequence[Restoration], errors: Sequence[str], *, off: bool) -> None:
    lists = {result.value: [_json(each) for each in done if each.result is result] for result in Result}
    views.print_json({"off": off, **lists, "errors": list(errors)})


def _settings(context: Context) -> Settings:
    """The settings, with the last good policy or none if it is broken.

    A broken policy may be the reason for switching off, so it must not prevent that.
    """
    try:
        return context.settings
    except InputError as error:
        last_good = load_compiled(context.places.compiled)
        views.warn(f"{error}; going on with {'the last good' if last_good else 'no'} policy")
        return Settings(VERSION, context.site, last_good.policy if last_good else Policy())


def _changed_fields(each: Restoration) -> list[str]:
    return [name for name in _RESTORED_FIELDS if each.after and getattr(each.before, name) != getattr(each.after, name)]


def _json(each: Restoration) -> views.Json:
    changes: list[views.Json] = [
        {
            "field": JSON_KEYS[name],
            "before": number(getattr(each.before, name)),
            "after": number(getattr(each.after, name)),
        }
        for name in _changed_fields(each)
    ]
    job = each.job
    changes += [
        {"field": key, "before": job.queue if key == "queue" else None, "after": value or None}
        for key, value in each.place
    ]
    return {
        "job_id": job.job_id,
        "uid": job.uid,
        "decision_id": job.decision_id,
        "changes": changes,
        "error": each.error,
    }


def _what_happened(each: Restoration) -> str:
    if each.result is Result.CHANGED_BY_OWNER:
        return "left alone, since its owner has changed it"
    changes = [
        f"{WORDS[name]} {describe(name, getattr(each.before, name))} -> {describe(name, getattr(each.after, name))}"
        for name in _changed_fields(each)
    ]
    changes += [f"{key} back to {value or 'the default'}" for key, value in each.place]
    return ", ".join([*changes, *([f"NOT restored: {each.error}"] if each.error else [])])


def _text(done: Sequence[Restoration]) -> str:
    """A line for each job, or for the elements of an array that fared alike, and then the totals."""
    alike = collections.defaultdict(list)
    for each in done:
        alike[each.job.array_id, _what_happened(each)].append(each.job.job_id)
    rows = [
        (ids[0] if len(ids) == 1 else f"{array} ({len(ids):,} elements)", what) for (array, what), ids in alike.items()
    ]
    counts = collections.Counter(each.result for each in done)
    totals = [f"Restored {views.counted(counts[Result.RESTORED], 'waiting job')}."]
    if counts[Result.CHANGED_BY_OWNER]:
        totals.append(f"Left {counts[Result.CHANGED_BY_OWNER]:,} as changed by the owner.")
    if counts[Result.FAILED]:
        totals.append(f"Could not restore {counts[Result.FAILED]:,}; it is safe to run this again.")
    return f"{views.table(rows)}\n{' '.join(totals)}"
