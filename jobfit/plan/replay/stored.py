"""Scores the decisions that were in fact made for the store's runs."""

from __future__ import annotations

from jobcache.learning.cpu_profile import stretch
from jobcache.learning.samples import is_usable
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.cost import DEFAULT_NODE, Holding, Node
from jobcore.resources import number
from jobfit.logs.stored import SHADOW, group_of
from jobfit.plan.replay import following
from jobfit.plan.replay.score import Piece, Score
from jobfit.plan.replay.timelines import spans_of


def score_recorded(job_history: JobHistory, scores: dict[str, Score], node: Node = DEFAULT_NODE) -> None:
    """A job in shadow mode counts with what it would have got. One in the control group counts as it ran."""
    run, decision, group = job_history.run, job_history.decision, group_of(job_history)
    if not (run and decision and group and is_usable(run)) or not (asked_mib := decision.requested.memory_mib):
        return
    granted = decision.shadow.granted if group == SHADOW and decision.shadow else run.granted
    granted_mib = (granted and granted.memory_mib) or asked_mib
    score, peak_mib, elapsed_s = scores.setdefault(group, Score()), run.usage.demand_mib or 0, run.usage.elapsed_s or 0
    score.count(asked_mib, granted_mib, peak_mib, elapsed_s)
    asked_cpus = number(decision.requested.cpus) or 1
    had, cpus = ((number(side.cpus) if side else None) or asked_cpus for side in (run.granted, granted))
    asked_s, granted_s = (elapsed_s * stretch(run.cpu_profile, had, count) for count in (asked_cpus, cpus))
    held_mib = max(granted_mib, min(peak_mib, asked_mib))
    asked, held = Holding(asked_cpus, asked_mib, asked_s), Holding(cpus, held_mib, granted_s)
    score.count_nodes(node, asked, held)
    pieces = [Piece(granted_s, granted_mib, peak_mib)]
    if run.reservations and elapsed_s and (spans := spans_of([(*step, None) for step in run.timeline], elapsed_s)):
        pieces = list(following.pieces(spans, [(0, granted_mib), *run.reservations], granted_s / elapsed_s))
        score.count_following(node, asked, held, pieces, len(run.reservations))
    score.count_held(asked, pieces)
