"""Gives a job that may be run again the sequence of walltimes that the collector has planned for its kind."""

from __future__ import annotations

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.decision.server_types import possible_server_types
from jobcache.learning.walltime.planning import MIN_JOBS
from jobcore.resources import number
from jobcore.site.model import Site
from jobcore.units import format_seconds, round_up

Attempts = tuple[tuple[int, bool], ...]


def in_minutes(planned: Attempts, own_s: int) -> Attempts:
    """The attempts as a scheduler takes them, up to the first that is as long as the job's own walltime."""
    attempts: list[tuple[int, bool]] = []
    for request_s, checkpoint in planned:
        minutes_s = round_up(request_s, 60)
        if minutes_s >= own_s:
            break
        if not attempts or attempts[-1][1] or minutes_s > attempts[-1][0]:  # rounding can make two the same
            attempts.append((minutes_s, checkpoint))
    return tuple(attempts)


def plan_walltime(
    rewrite: Rewrite, rule: str, site: Site, inputs: DecisionInputs, by_memory: Attempts = ()
) -> Attempts:
    """Asks for the first length of the collector's plan. Returns every attempt, the last at the walltime as it was.

    `by_memory` takes the place of the plan's own attempts.
    """
    own_s = number(rewrite.now.walltime_s)
    knowledge = inputs.knowledge or inputs.earlier
    estimates = [knowledge and knowledge.on(name) for name in possible_server_types(site, rewrite.request.placement)]
    plans = [e.walltime for e in estimates if e and e.walltime and e.walltime.reruns == inputs.reruns]
    if own_s is None or len(plans) < len(estimates):
        lack = "it asks for no walltime to end at" if own_s is None else f"it takes {MIN_JOBS} jobs like it to make one"
        rewrite.notes.append(f"no walltime plan: {lack}")
        return ()
    slowest = max(plans, key=lambda plan: plan.attempts[:1] or ((own_s, False),))
    attempts = list(in_minutes(by_memory or slowest.attempts, own_s))
    if not attempts:
        rewrite.notes.append("no walltime plan: its own request is cheapest")
        return ()
    attempts.append((own_s, False))
    listed = ", ".join(format_seconds(seconds) + " with a checkpoint" * checkpoint for seconds, checkpoint in attempts)
    reason = f"the first of a sequence planned from {slowest.jobs} jobs: {listed}"
    return tuple(attempts) if rewrite.set("walltime_s", attempts[0][0], rule, reason) else ()
