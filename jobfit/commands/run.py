"""`jobfit run`: decides on a job and runs it on this machine, measured, with no scheduler."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Optional

from esub.request import Unreadable
from esub.scheduler.messages import Submission
from esub.settings import Settings, load_compiled, save_compiled
from jobcore import tag
from jobcore.errors import InputError, JobfitError
from jobcore.records import Run
from jobcore.site.model import Site
from jobfit.client.hook_emulation import Result, read_stdin, read_submission, submit
from jobfit.client.service_client import decision_transport
from jobfit.context import Context
from jobfit.local import runner
from jobfit.output import files, views


def execute(context: Context, arguments: Namespace) -> int:
    if not arguments.words:
        raise InputError("run takes a command, such as: jobfit run -- bsub -M 4000 ./solve")
    report = arguments.report and Path(os.path.abspath(arguments.report))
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
    result = _decide(context, submission) if site else Result(passed="site.yaml cannot be read")
    run: Optional[Run] = None
    if result.decision and result.decision.outcome.rejected:
        views.warn(result.decision.outcome.rejected)
        status = 1
    else:
        if sys.stderr and sys.stderr.isatty() and (result.notice or result.passed):
            print(result.notice or f"jobfit: the request is left as it is: {result.passed}", file=sys.stderr)
        environment.update({tag.VARIABLE: ""} if tag.VARIABLE in environment else {}, **result.environment)
        status, run = _run(context, submission, environment, measured=site is not None)
        if run and sys.stderr and sys.stderr.isatty() and (unenforced := views.unenforced_limit(run)):
            views.warn(unenforced)
    if report:
        details = {**views.decision_json(result.decision, result.passed), **views.run_json(run)}
        if not details["rejected"]:
            details["usage"] = {**details["usage"], "exit_code": status}
        files.write(report, f"{json.dumps(details, indent=2)}\n".encode(), mode=None)
    return status


def _decide(context: Context, submission: Submission) -> Result:
    try:
        return submit(submission, decision_transport(context, _settings(context), views.warn), dry=False)
    except Exception as error:  # noqa: BLE001 - a fault of ours must not cost the job
        views.warn(f"{error}; the job runs unchanged")
        return Result(passed=str(error))


def _settings(context: Context) -> Settings:
    """The settings, or the last good ones of `jobfit run` if the policy is broken.

    Those are kept apart from the installed hooks' copy, which trying out a policy must not replace.
    """
    path = context.places.private / "run-compiled.json"
    last_good = load_compiled(path)
    try:
        settings = context.settings
    except InputError as error:
        if last_good is None or str(context.sources.policy) not in (name for name, _, _ in last_good.stamps):
            raise
        views.warn(f"{error}; using the last good policy")
        return last_good
    if settings != last_good and context.owns_state:
        with contextlib.suppress(OSError):
            context.places.prepare()
            with context.places.as_account():
                save_compiled(path, settings)
    return settings


def _run(
    context: Context, submission: Submission, environment: dict[str, str], *, measured: bool
) -> tuple[int, Optional[Run]]:
    with contextlib.ExitStack() as stack:
        socket = None
        if measured:
            try:
                socket = stack.enter_context(runner.sidecar_socket(context))
            except (OSError, JobfitError) as error:
                views.warn(f"{error}; the job runs unmeasured")
        argv = stack.enter_context(_command(submission, context.places.private if socket else None))
        if submission.directory:
            os.chdir(submission.directory)
        status, run = runner.run_job(context, argv, environment, socket)
    if run and context.owns_state:
        with contextlib.suppress(OSError, JobfitError):  # the run waits in the spool, and the next command says why
            context.collect()
    return status, run


@contextlib.contextmanager
def _command(submission: Submission, directory: Optional[Path]) -> Iterator[list[str]]:
    """Yield the job's argv.

    A script runs from a copy, as under a scheduler, and through its interpreter, since the copy may be on a noexec
    filesystem.
    """
    if submission.script is None:
        yield list(submission.argv)
        return
    first_line = submission.script.partition("\n")[0]
    interpreter = first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []
    writable = directory if directory and os.access(directory, os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="job-", dir=writable) as file:
        file.write(os.fsencode(submission.script))
        file.flush()
        yield [*(interpreter or ["/bin/sh"]), file.name, *submission.argv]
