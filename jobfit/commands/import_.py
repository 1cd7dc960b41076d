"""`jobfit import`: learns from the logs of a scheduler or a workflow engine."""

from __future__ import annotations

import gc
import os
from argparse import Namespace

from jobcache.shared_fs import keys
from jobcore import masking
from jobcore.errors import JobfitError
from jobfit.client.service_client import whose
from jobfit.context import Context
from jobfit.logs.importing import Imported, import_log
from jobfit.logs.log import Log
from jobfit.output import views

_YOUNG_OBJECTS = 200_000  # between two searches for cycles, of which a chunk of runs has none


def execute(context: Context, arguments: Namespace) -> int:
    places, default_uid = context.places, int(whose(arguments.user).get("uid", os.getuid()))
    if not context.owns_state:
        raise JobfitError(f"{places.state} is another user's; import as root or the jobfit account, or add --state DIR")
    places.prepare()
    key, results = keys.shared_key(places), []
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        for path in arguments.files:
            log = Log(path, context.site, arguments.dates, arguments.format)
            with views.progress(0, "job") as (advance, _):
                results.append((log, import_log(log, places, key, default_uid, advance)))
            log.warn()
    finally:
        gc.set_threshold(*thresholds)
        context.collect()
    if arguments.json:
        files = [
            {**log.to_json(), "jobs": done.runs, "new": done.new, "not_learned": dict(done.weak)}
            for log, done in results
        ]
        totals = {name: sum(file[name] for file in files) for name in ("jobs", "bad_rows")}
        new = None if files[0]["new"] is None else sum(file["new"] for file in files)
        views.print_json({**totals, "new": new, "files": files})
    else:
        print(masking.lines(line for log, done in results for line in _lines(log, done)))
    return 0


def _lines(log: Log, done: Imported) -> list[str]:
    new = "sent to the collector" if done.new is None else f"{done.new} of them new"
    lines = [f"{log.path}: {done.runs} jobs in the format {log.format}, {new}; {log.bad} bad rows."]
    lines += [f"  Skipped, {cause}: {count}" for cause, count in log.skipped.most_common()]
    lines += [f"  Kept, but teaching no signature, {cause}: {count}" for cause, count in done.weak.most_common()]
    if done.strangers:
        names = ", ".join(sorted(done.strangers)[:5])
        lines.append(f"  Users with no account here, whose jobs serve only `replay`: {len(done.strangers)} ({names})")
    return lines
