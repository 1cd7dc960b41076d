"""`jobfit backup` and `jobfit restore`: copy the store and the keys to a file, and back."""

from __future__ import annotations

from argparse import Namespace

from jobcache.errors import JobfitError
from jobcache.store import backup
from jobfit import views
from jobfit.context import Context


def execute(context: Context, arguments: Namespace) -> int:
    if not context.owns_state:
        raise JobfitError(f"{context.places.state} is another user's; do this as root or the jobfit account")
    context.places.prepare()
    aside = None
    if arguments.command == "restore":
        runs, aside = backup.restore(context.places, arguments.file)
        context.collect()
        text = f"Restored {runs} runs." + (f" The store that was here is now {aside}." if aside else "")
    else:
        context.collect()
        runs = backup.back_up(context.places, arguments.file)
        text = f"Wrote {runs} runs and the keys to {arguments.file}. Keep it as private as the store."
    if arguments.json:
        views.print_json({"file": str(arguments.file), "runs": runs, "set_aside": aside and str(aside)})
    else:
        print(text)
    return 0
