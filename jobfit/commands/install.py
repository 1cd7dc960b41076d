"""`jobfit install`: writes a scheduler's hooks, and prints the steps that are left to the admin."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from jobfit.admin.install import closed_directories, install
from jobfit.context import Context
from jobfit.output import views


def execute(context: Context, arguments: Namespace) -> int:
    directory = Path(os.path.abspath(arguments.directory))
    written, kept, steps = install(context, arguments.scheduler, directory)
    if arguments.json:
        views.print_json({"written": list(map(str, written)), "kept": kept, "steps": steps})
    else:
        print("\n".join([*(f"Wrote {path}" for path in written), *steps]))
    for closed in closed_directories(context, directory):
        views.warn(
            f"other users cannot enter {closed}, so their jobs would pass unchanged;"
            " keep the hooks, the state and jobfit's Python where they can"
        )
    return 0
