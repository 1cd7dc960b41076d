"""`jobfit why`: shows the decision on a job, what the scheduler held for it, and how it ran."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import replace
from typing import Optional

from esub.submitters import submitter_of
from jobfit.context import Context
from jobfit.output import views
from jobfit.why import forms
from jobfit.why.finding import find_jobs
from jobfit.why.job_record import JobRecord


def execute(context: Context, arguments: Namespace) -> int:
    jobs = find_jobs(context, arguments.job, arguments.user, views.warn)
    if arguments.json:
        first, *others = ({**forms.as_json(job), "user": _user_name(job)} for job in jobs)
        views.print_json({**first, "other_users_jobs": others})
        return 0
    if len(jobs) > 1 or (not arguments.user and jobs[0].uid not in (None, os.getuid())):
        jobs = [replace(job, notes=[f"It is {_user_name(job)}'s.", *job.notes]) for job in jobs]
    print("\n\n".join(map(forms.as_text, jobs)))
    return 0


def _user_name(job: JobRecord) -> Optional[str]:
    return None if job.uid is None else submitter_of(job.uid).name
