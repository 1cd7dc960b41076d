"""The commands that set a site up: `jobfit check`, `schema`, `install` and `doctor`."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from esub.checkup import check_default_queue
from esub.pipeline import Pipeline
from esub.policy.loader import POLICY
from jobcore import masking
from jobcore.masking import one_line
from jobcore.site.loader import SITE
from jobcore.site.shapes import document_schema
from jobfit.admin.install import closed_directories, install
from jobfit.admin.lint import contradictions, examples, names
from jobfit.context import Context
from jobfit.doctor import examine
from jobfit.output import views


def check(context: Context, arguments: Namespace) -> int:
    """Look for mistakes in the policy and site.yaml, and run the policy's examples."""
    settings = context.settings
    policy, pipeline, site = settings.policy, Pipeline(settings), names.with_queues(settings)
    findings = [
        *(finding for rule in policy.rules for finding in contradictions.of_rule(rule)),
        *contradictions.of_site(site),
        *contradictions.dead_rules(policy),
        *contradictions.routing_loops(policy),
        *names.find(policy.rules, site),
        *(miss for example in policy.examples for miss in examples.misses(pipeline, example)),
    ]
    for remark in check_default_queue(settings):
        views.warn(f"{remark.text}. {remark.remedy}")
    for text in names.unsized_destinations(policy.rules, site):
        views.warn(text)
    if arguments.json:
        summary = {"policy": policy.version, "mode": policy.mode, "rules": len(policy.rules)}
        views.print_json({"ok": not findings, "findings": findings, "examples": len(policy.examples), **summary})
    elif findings:
        print(masking.lines(findings))
    else:
        counts = f"rules: {len(policy.rules)}, examples passed: {len(policy.examples)}"
        print(f"{context.sources.policy}: ok (policy {policy.version}, mode {policy.mode}, {counts})")
    return 1 if findings else 0


def schema(context: Context, arguments: Namespace) -> int:
    """Print the JSON Schema of the policy or of the site file, for an editor."""
    shape, title = (POLICY, "jobfit policy") if arguments.file == "policy" else (SITE, "jobfit site file")
    views.print_json(document_schema(shape, title))
    return 0


def install_hooks(context: Context, arguments: Namespace) -> int:
    """Write a scheduler's hooks, and print the steps that are left to the admin."""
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


def doctor(context: Context, arguments: Namespace) -> int:
    """Check this machine, its services and its scheduler."""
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
