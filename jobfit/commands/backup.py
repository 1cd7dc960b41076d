"""`jobfit backup` and `jobfit restore`: copy the store and the keys to a file, and back."""

from __future__ import annotations

from argparse import Namespace

from jobcache.store import backup
from jobcore.errors import InputError
from jobfit.context import Context
from jobfit.output import files, views


def execute(context: Context, arguments: Namespace) -> int:
    context.require_state()
    aside = None
    if arguments.command == "restore":
        context.places.prepare()
        runs, aside = backup.restore(context.places, arguments.file)
        context.collect()
        text = f"Restored {runs} runs." + (f" The store that was here is now {aside}." if aside else "")
    else:
        if files.is_stdout(arguments.file) or files.is_stream(arguments.file):
            raise InputError(f"{arguments.file}: a backup is a database, and needs a plain file; name one")
        context.catch_up()
        runs = backup.back_up(context.places, arguments.file, context.site.retention_s)
        text = f"Wrote {runs} runs and the keys to {arguments.file}. Keep it as private as the store."
    if arguments.json:
        views.print_json({"file": str(arguments.file), "runs": runs, "set_aside": aside and str(aside)})
    else:
        print(text)
    return 0
