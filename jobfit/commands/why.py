"""`jobfit why`: shows the decision on a job, what the scheduler held for it, and how it ran."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from dataclasses import replace
from typing import Optional

from esub.scheduler.attempts import JOB_ID
from esub.submitters import submitter_of
from jobfit.client.service_client import consult
from jobfit.context import Context
from jobfit.output import views
from jobfit.why import forms
from jobfit.why.case import Case
from jobfit.why.finding import Finder


def execute(context: Context, arguments: Namespace) -> int:
    cases = [Finder(context, arguments.user, views.warn).find(arguments.job)]
    if not arguments.user:
        cases += _of_other_users(context, arguments.job, cases[0])
    if arguments.json:
        first, *others = ({**forms.as_json(case), "user": _user_name(case)} for case in cases)
        views.print_json({**first, "other_users_jobs": others})
        return 0
    if len(cases) > 1 or (not arguments.user and cases[0].uid not in (None, os.getuid())):
        cases = [replace(case, notes=[f"It is {_user_name(case)}'s.", *case.notes]) for case in cases]
    print("\n\n".join(map(forms.as_text, cases)))
    return 0


def _of_other_users(context: Context, job: str, case: Case) -> list[Case]:
    """Find the other users' jobs with this id, unless the scheduler has said whose it is."""
    is_own = case.uid == os.getuid() and not context.owns_state
    if case.latest.told or is_own or not JOB_ID.fullmatch(job):
        return []
    (uids,) = json.loads(consult(context, {"op": "claimants", "job": job}, views.warn))
    return [Finder(context, str(uid), views.warn).find(job) for uid in uids if uid != case.uid]


def _user_name(case: Case) -> Optional[str]:
    return None if case.uid is None else submitter_of(case.uid).name
