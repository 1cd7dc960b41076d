"""`jobfit off` and `jobfit on`: switch jobfit for the whole site. `off --restore` also restores waiting jobs."""

from __future__ import annotations

import collections
from argparse import Namespace
from collections.abc import Sequence

from esub import scheduler
from esub.policy import Policy
from esub.settings import VERSION, Settings, load_compiled
from jobcache.errors import InputError, JobfitError
from jobcache.resources import JSON_KEYS, WORDS, describe, number
from jobcache.shared_fs import off_switch
from jobfit import views
from jobfit.context import Context
from jobfit.steward.restoring import Restoration, Result, restore

_RESTORED_FIELDS = ("cpus", "reservation_mib", "limit_mib", "walltime_s")


def execute(context: Context, arguments: Namespace) -> int:
    if not context.owns_state:
        raise JobfitError(f"only root and the owner of {context.places.state} can switch jobfit {arguments.command}")
    off, restores = arguments.command == "off", getattr(arguments, "restore", False)
    context.places.prepare()
    off_switch.turn(context.places, off=off)
    if not arguments.json:
        print(f"jobfit is {arguments.command} here. The services on other machines follow within 5 seconds.")
    if restores:
        return _restore(context, as_json=arguments.json)
    if arguments.json:
        views.print_json({"off": off})
    elif off:
        print("Waiting jobs stay lowered. To give them their own requests back, run: jobfit off --restore")
    return 0


def _restore(context: Context, *, as_json: bool) -> int:
    settings, errors = _settings(context), []
    done: list[Restoration] = []
    queues = [each.queue(settings.site) for each in scheduler.every().values() if each.is_here(settings.site)]
    if not queues:
        errors.append("neither squeue nor bjobs is on PATH; run this where the scheduler's commands work")
    for queue in queues:
        try:
            with context.places.as_account():
                done += restore(settings, context.places, queue)
        except JobfitError as error:
            errors.append(str(error))
    if as_json:
        lists = {result.value: [_json(each) for each in done if each.result is result] for result in Result}
        views.print_json({"off": True, **lists, "errors": errors})
    elif done or not errors:
        print(_text(done))
    for text in errors:
        views.warn(f"jobfit is off, but waiting jobs could not be listed: {text}")
    return int(bool(errors) or any(each.result is Result.FAILED for each in done))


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
    changes = [
        {
            "field": JSON_KEYS[name],
            "before": number(getattr(each.before, name)),
            "after": number(getattr(each.after, name)),
        }
        for name in _changed_fields(each)
    ]
    job = each.job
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
    return ", ".join([*changes, *([f"NOT restored: {each.error}"] if each.error else [])])


def _text(done: Sequence[Restoration]) -> str:
    """A line for each job, or for the elements of an array that fared alike, and then the totals."""
    if not done:
        return "No waiting job has less than it asked for."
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
