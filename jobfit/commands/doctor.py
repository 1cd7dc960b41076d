"""`jobfit doctor`: checks this machine, its services and its scheduler."""

from __future__ import annotations

from argparse import Namespace

from jobcore.masking import one_line
from jobfit.context import Context
from jobfit.doctor import examine
from jobfit.output import views


def execute(context: Context, arguments: Namespace) -> int:
    findings = examine(context)
    is_healthy = not any(finding.level == "problem" for finding in findings)
    if arguments.json:
        views.print_json({"ok": is_healthy, "findings": [vars(finding) for finding in findings]})
    else:
        for finding in findings:
            print(one_line(f"{finding.level:8}{finding.text}"))
            if finding.remedy:
                print(one_line(f"{'':8}-> {finding.remedy}"))
    return 0 if is_healthy else 1
