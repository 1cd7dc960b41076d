"""Predicts a job's run time for the scheduler's backfill, under `time_estimate: predicted`. It can never end a job."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.decision.sizing import prior
from esub.decision.sizing.memory import Grounds, whose_runs
from esub.policy.model import Actions, TimeEstimate
from jobcore.resources import number
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.units import format_seconds, round_up


def estimate_s(
    rewrite: Rewrite, actions: Actions, site: Site, inputs: DecisionInputs, grounds: dict[str, Grounds]
) -> Optional[int]:
    """Return the estimate in whole minutes and note its reason. None unless it is shorter than the job's walltime.

    A job that breaks a limit of the site gets none, since Slurm would then check its estimate in place of its walltime.
    """
    request, walltime_s = rewrite.request, number(rewrite.now.walltime_s)
    if actions.time_estimate != TimeEstimate.PREDICTED or not walltime_s or request.has_time_estimate:
        return None
    if inputs.held_back or inputs.out_of_bounds or inputs.barrier(request, actions):
        return None
    if obstacle := _obstacle(site, request.scheduler, inputs, grounds):
        rewrite.notes.append(f"no time estimate: {obstacle}")
        return None
    each = [_predicted(rewrite, inputs, each) for each in grounds.values()]
    if None in each:
        return None
    seconds, reason = max(filter(None, each))
    seconds = round_up(max(seconds, 1), 60)
    if seconds >= walltime_s:
        return None
    rewrite.notes.append(f"backfill expects it to run for {format_seconds(seconds)} ({reason})")
    return seconds


def _obstacle(site: Site, scheduler: str, inputs: DecisionInputs, server_types: Iterable[str]) -> Optional[str]:
    """Return why an estimate could end a job here, or None. A node gives back a limit that was cut all the same."""
    if inputs.node:  # a replay or a simulation, whose scheduler takes any estimate
        return None
    cluster = site.cluster(scheduler) or Cluster(scheduler)
    reports = filter(None, map(inputs.report_of, server_types))
    lacking = next((f"no time can be added to a job on {each.no_credit}" for each in reports if each.no_credit), None)
    return cluster.no_time_estimate or lacking


def _predicted(rewrite: Rewrite, inputs: DecisionInputs, grounds: Grounds) -> Optional[tuple[int, str]]:
    """Return the seconds and their reason by the runs that size the job, or else by the prior."""
    request, (chosen, refusal) = rewrite.request, grounds
    if chosen and chosen.estimate.elapsed_s and not refusal:
        return chosen.estimate.elapsed_s, f"the longest of {whose_runs(chosen.estimate.runs, chosen.basis)}"
    guessed, walltime_s = prior.guess(request.resources, inputs, "walltime"), number(request.resources.walltime_s)
    return (math.ceil(guessed.share * walltime_s), guessed.reason("time")) if guessed and walltime_s else None
