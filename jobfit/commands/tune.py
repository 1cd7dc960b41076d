"""`jobfit tune`: runs a set of jobs, and searches for their R_opt with the first of them."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from jobcore.errors import InputError, JobfitError
from jobfit.context import Context
from jobfit.local.tuning import tune
from jobfit.local.tuning.jobset import JobSet, read_jobs
from jobfit.local.tuning.opening import open_backend
from jobfit.local.tuning.session import Method
from jobfit.output import views


def execute(context: Context, arguments: Namespace) -> int:
    jobs = read_jobs(arguments.jobs)
    if arguments.strategy != "sweep" and (arguments.repeats or arguments.lowest):
        raise InputError("--repeats and --lowest belong to the sweep; add --strategy sweep")
    if arguments.stagger and arguments.on != "local":
        raise InputError("a scheduler decides itself when and where jobs start; leave out --stagger")
    home = Path(os.path.abspath(arguments.workdir or f"{arguments.jobs}.tune"))
    method = Method(
        *(arguments.strategy, arguments.scheme == "cap", arguments.repeats or 1),
        *(arguments.lowest, arguments.reservation, arguments.retune, arguments.stagger),
    )
    with tune.only_tune_of(home), open_backend(context, arguments, arguments.node) as backend:
        jobset = JobSet(jobs, home, arguments.on, restart=arguments.restart)
        try:
            summary = tune.run(jobset, backend, method)
        except (KeyboardInterrupt, JobfitError):
            views.warn("stopped. Jobs that have started will finish; run the same command again to carry on")
            raise
    if arguments.json:
        views.print_json(summary)
    else:
        print(tune.as_text(summary))
    return 1 if summary["failed"] else 0
