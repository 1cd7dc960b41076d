"""`jobfit off` and `jobfit on`: switch jobfit for the whole site. `off --restore` restores waiting jobs."""

from __future__ import annotations

import collections
import time
from argparse import Namespace
from collections.abc import Sequence

from esub.policy.model import Policy
from esub.scheduler.cluster_watch import ask_and_apply
from esub.settings import VERSION, Settings, load_compiled
from jobcache.shared_fs import ledger, off_switch
from jobcore.errors import InputError, JobfitError
from jobcore.resources import JSON_KEYS, WORDS, describe, number
from jobfit.context import Context
from jobfit.output import views
from jobfit.steward.planners.restoring import Restoration, Result
from jobfit.steward.restoring import restore_all, restore_one

_RESTORED_FIELDS = ("cpus", "reservation_mib", "limit_mib", "walltime_s")
_FOLLOW_S = 5  # within which the services of other machines follow the switch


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


def _restore_all(context: Context, *, others_follow: bool, as_json: bool) -> int:
    again_at = time.monotonic() + _FOLLOW_S if others_follow else None
    done, errors = restore_all(context, ask_and_apply(_settings(context)), again_at)
    if as_json:
        _print_json(done, errors, off=True)
    elif done or not errors:
        print(_text(done) if done else "No waiting job has less than it asked for.")
    for text in errors:
        views.warn(f"jobfit is off, but waiting jobs could not be listed: {text}")
    return 1 if errors or any(each.result is Result.FAILED for each in done) else 0


def _restore_one(context: Context, job_id: str, *, as_json: bool) -> int:
    """Restore one waiting job, array or element for good, and leave the switch as it is."""
    if not ledger.JOB_ID.fullmatch(job_id):
        raise InputError(f"{job_id[:40]!r} is no job id; give one such as 4711, 4711_3 or '4711[3]'")
    done = restore_one(context, ask_and_apply(_settings(context)), job_id)
    if as_json:
        _print_json(done, [], off=off_switch.is_off(context.places))
    else:
        print(_text(done) if done else f"Job {job_id} has all that it asked for, and keeps it.")
    return 0 if all(each.result is Result.RESTORED for each in done) else 1


def _print_json(done: Sequence[Restoration], errors: Sequence[str], *, off: bool) -> None:
    lists = {result.value: [_json(each) for each in done if each.result is result] for result in Result}
    views.print_json({"off": off, **lists, "errors": list(errors)})


def _settings(context: Context) -> Settings:
    """Return the settings. A broken policy may be the reason for switching off, so the last good one stands in."""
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
    if each.error:
        changes.append(f"NOT restored: {each.error}")
    return ", ".join(changes)


def _text(done: Sequence[Restoration]) -> str:
    """Return a line for each job, or for the elements of an array that fared alike, and then the totals."""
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
