"""`jobfit explain`: shows what a submission would be granted and why, without submitting it."""

from __future__ import annotations

import os
from argparse import Namespace

from esub.request import Unreadable
from esub.signature import directives
from jobcore import masking
from jobcore.errors import InputError
from jobcore.schedulers.traits import submit_commands
from jobfit.client.hook_emulation import Result, read_stdin, read_submission, submit
from jobfit.client.service_client import decision_transport
from jobfit.context import Context
from jobfit.output import views


def execute(context: Context, arguments: Namespace) -> int:
    if not arguments.words or os.path.basename(arguments.words[0]) not in submit_commands():
        raise InputError("explain takes a submission, such as: jobfit explain -- bsub -n 4 ./solve")
    transport = decision_transport(context, context.settings, views.warn)
    try:
        submission = read_submission(arguments.words, context.site, os.environ, read_stdin)
        for word in sorted(directives.read_directives(submission.script or "").keys() - directives.WORDS):
            views.warn(f"`#JOBFIT {word}` does nothing; the words are {', '.join(directives.WORDS)}")
        result = submit(submission, transport, dry=True)
    except Unreadable as error:
        result = Result(passed=str(error))
    edits = {name: value for name, value in result.edits.items() if not value.startswith("jobfit=")}
    if arguments.json:
        views.print_json({**views.decision_json(result.decision, result.passed), "edits": edits})
    elif result.decision is None:
        print(masking.one_line(f"It passes through untouched: {result.passed}."))
    else:
        print(views.decision_text(result.decision))
        if edits:
            print("\nThe hook would set:\n" + views.table(("", *edit) for edit in edits.items()))
    return 1 if result.decision and result.decision.outcome.rejected else 0
