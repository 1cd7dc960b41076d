"""`jobfit check`: looks for mistakes in the policy and site.yaml, and runs the policy's examples."""

from __future__ import annotations

from argparse import Namespace

from esub.checkup import check_default_queue
from esub.pipeline import Pipeline
from jobcore import masking
from jobfit.admin.lint import contradictions, examples, names
from jobfit.context import Context
from jobfit.output import views


def execute(context: Context, arguments: Namespace) -> int:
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
