"""`jobfit run`: decides on a job and runs it on this machine, measured, with no scheduler."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Optional

from esub.request import Unreadable
from esub.scheduler.messages import Submission
from jobcore import tag
from jobcore.errors import InputError
from jobcore.records import Run
from jobcore.site.model import Site
from jobfit.client.hook_emulation import Result, read_stdin, read_submission
from jobfit.context import Context
from jobfit.local import runner
from jobfit.output import files, views


def execute(context: Context, arguments: Namespace) -> int:
    if not arguments.words:
        raise InputError("run takes a command, such as: jobfit run -- bsub -M 4000 ./solve")
    report = Path(os.path.abspath(arguments.report)) if arguments.report else None
    environment = runner.original_environment()
    try:
        site: Optional[Site] = context.site
    except InputError as error:
        views.warn(f"{error}; the job runs unchanged and unmeasured")
        site = None
    try:
        submission = read_submission(arguments.words, site or Site(), environment, read_stdin)
    except Unreadable as error:
        raise InputError(f"the job's command cannot be found, since {error}") from None
    if not submission.argv and submission.script is None:
        raise InputError("no command was given; add one")
    result = runner.decide(context, submission) if site else Result(passed="site.yaml cannot be read")
    run: Optional[Run] = None
    if result.decision and result.decision.outcome.rejected:
        views.warn(result.decision.outcome.rejected)
        status = 1
    else:
        status, run = _run(context, submission, result, environment, measured=site is not None)
    if report:
        details = {**views.decision_json(result.decision, result.passed), **views.run_json(run)}
        if not details["rejected"]:
            details["usage"] = {**details["usage"], "exit_code": status}
        files.write(report, f"{json.dumps(details, indent=2)}\n".encode(), mode=None)
    return status


def _run(
    context: Context, submission: Submission, result: Result, environment: dict[str, str], *, measured: bool
) -> tuple[int, Optional[Run]]:
    """Run the job as decided, and tell a user at a terminal what jobfit did to it."""
    at_terminal = sys.stderr is not None and sys.stderr.isatty()
    if at_terminal and (result.notice or result.passed):
        print(result.notice or f"jobfit: the request is left as it is: {result.passed}", file=sys.stderr)
    if tag.VARIABLE in environment:  # the tag of a job that this command runs within
        environment[tag.VARIABLE] = ""
    environment.update(result.environment)
    status, run = runner.run_submission(context, submission, environment, measured=measured)
    if run and at_terminal and (unenforced := views.unenforced_limit(run)):
        views.warn(unenforced)
    return status, run
