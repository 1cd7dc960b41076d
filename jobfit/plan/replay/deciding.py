"""Takes a past job through the real decision, and works out how it would then have run."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from esub.decision.decide import Decision, decide
from esub.decision.inputs import DecisionInputs, History, build_inputs, needs_stand_ins
from esub.decision.running import Bounds, bounds_of
from esub.policy.model import Actions
from esub.routing.placing import admit_and_size
from jobcache.learning import cpu_profile, margin
from jobcache.learning.samples import Sample
from jobcore.codec import changed
from jobcore.records import Kept, Outcome, Source, TypeReport
from jobcore.resources import Resources, number
from jobfit.plan.replay.learning import Answer, Learning
from jobfit.plan.replay.rows import Row, Rows, Shape, Size

_REMEMBERED = 4096  # grants
_NO_HISTORY = History()
_KEPT_TEXTS = {
    Kept.NOT_IN_POLICY: "no rule of the policy sizes it",
    Kept.POLICY_MINIMUM: "a minimum or a ratio of the policy holds it up",
    Kept.SCHEDULER_LIMITS: "the scheduler's own limits hold it up",
    Kept.TOO_FEW_RUNS: "too few runs of its kind had finished",
    Kept.AFTER_FAILURE: "an earlier run of its kind failed",
    Kept.LARGER: "it asks for more than its earlier runs did, or has more input",
    Kept.NO_REQUEST: "it names no memory",
    Kept.FREES_NOTHING: "less memory would free no part of a node",
    Kept.FITS: "it needs about what it asks for",
}


@dataclass
class Effects:
    """Counts the jobs of a replay that each rule refused, moved or warned, however they ended."""

    users: dict[tuple[str, str], collections.Counter[str]] = field(  # jobs per user, by rule and effect
        default_factory=lambda: collections.defaultdict(collections.Counter)
    )
    unjudged: dict[tuple[str, str], int] = field(default_factory=dict)  # as `Rows.unjudged` gives them

    def count(self, user: str, outcome: Outcome) -> None:
        if outcome.rejected:
            self.users[outcome.rejected_by or "", "refused"][user] += 1
            return
        for move in outcome.moves:
            self.users[move.rule, f"set {move.field} to {move.after}"][user] += 1
        for rule, _ in outcome.warnings:
            self.users[rule, "warned"][user] += 1

    def to_json(self, top: int) -> list[dict[str, Any]]:
        """Return a row for each rule and effect: the refusals first, and then by the number of jobs."""
        rows = [
            {
                "rule": rule,
                "effect": effect,
                "jobs": sum(users.values()),
                "users": len(users),
                "by_user": [{"user": user or None, "jobs": jobs} for user, jobs in users.most_common(top)],
            }
            for (rule, effect), users in self.users.items()
        ]
        return sorted(rows, key=lambda row: (row["effect"] != "refused", -int(row["jobs"]), row["rule"]))


class Basis(NamedTuple):
    """All that a decision was told of history. While none of it changes, deciding again would give the same."""

    answers: list[Answer]
    fresh_until: float  # after this time, the age of some runs counts
    time: float  # of the decision

    def holds(self, now: float) -> bool:
        if now > self.fresh_until and now != self.time:
            return False
        for source, question, answer in self.answers:  # noqa: SIM110 - all() takes three times as long
            if source.answer(question) != answer:
                return False
        return True


class Terms(NamedTuple):
    """What a job runs with."""

    size: Size
    own_cpus: Optional[int] = None  # see `Decision`
    given_less: bool = False  # this and the next are as in `Sample`
    saw_less: bool = False


class Grant(NamedTuple):
    """A decision, with what the scores and the runs need of it."""

    decision: Decision
    basis: Basis
    terms: Terms
    why_kept: Optional[str]  # None if it gets less than it asked for
    predicted_mib: Optional[int]
    has_effects: bool  # a rule refuses it, moves it or warns


class Decider:
    """Decides on the rows of past jobs, from what has been learned so far."""

    def __init__(self, rows: Rows, learning: Learning, *, swaps: Optional[bool]) -> None:
        """`swaps` is whether the nodes have swap, if that is known."""
        self._rows, self._learning, self._swaps = rows, learning, swaps
        self._grants: dict[Hashable, Grant] = {}

    def grant(self, row: Row, shape: Shape, now: float) -> Grant:
        """Return what a job is granted. Like jobs share a decision until something that it was based on changes."""
        own = self._learning.own[row.names[:2]].knowledge() if row.variant else None
        has_own_value = own and row.variant in [each.name for each in own.estimates[0].variants]
        key = (row.names, row.shape, row.variant if has_own_value else None, row.input_mib, row.floor_mib)
        if (grant := self._grants.get(key)) and grant.basis.holds(now):
            return grant
        if len(self._grants) >= _REMEMBERED:
            self._grants.clear()
        inputs, basis = self._inputs(row, shape, now)
        decision = admit_and_size(shape.route, self._rows.site, inputs).decision
        grant = self._grants[key] = _grant_of(shape, decision, basis)
        return grant

    def bounds(self, row: Row, shape: Shape, now: float, *, both_ways: bool) -> tuple[Bounds, Basis]:
        """Return the bounds within which the steward would keep the running job's reservation at this time."""
        request, site = shape.request, self._rows.site
        own = decide(request, shape.rules, site, DecisionInputs()).outcome
        inputs, basis = self._inputs(row, shape, now)
        actions, server_type = shape.rules.actions, shape.server_types[0]
        return bounds_of(request, actions, site, inputs, own, server_type, both_ways=both_ways), basis

    def _inputs(self, row: Row, shape: Shape, now: float) -> tuple[DecisionInputs, Basis]:
        """Return the inputs of a decision, and its basis. The priors add to that as they are asked."""
        learning, types, actions, identity = self._learning, shape.server_types, shape.rules.actions, shape.identity
        user, signature, family, pool = row.names
        if row.floor_mib != identity.floor_mib or row.input_mib != identity.input_mib:
            identity = changed(identity, floor_mib=row.floor_mib, input_mib=row.input_mib)
        sources = {"knowledge": learning.own[user, signature]}
        if needs_stand_ins(sources["knowledge"].knowledge(types), identity, actions, named=shape.named):
            if pool and actions.shares_runs:
                sources["pool"] = learning.pools[pool]
            if family and actions.starts_from_family:
                sources["family"] = learning.families[user, family]
        known: dict[str, Any] = {}
        answers: list[Answer] = []
        fresh_until = math.inf
        for name, runs in sources.items():
            answers.append((runs, None, runs.count))
            if knowledge := runs.knowledge(types):
                known[name] = knowledge
                fresh_until = min(fresh_until, margin.fresh_until(knowledge.estimates[0].latest))
        if actions.starts_from_prior:
            known["user_prior"], known["site_prior"] = learning.priors.ask(user, types, answers)
        if self._swaps is not None:
            known["reports"] = tuple([TypeReport(name, None if self._swaps else "there is no swap") for name in types])
        history = changed(_NO_HISTORY, variant=row.variant, node=shape.node, **known)
        inputs = build_inputs(shape.request, identity, actions, history, now=now, named=shape.named)
        return inputs, Basis(answers, fresh_until, now)

    def sample(self, row: Row, shape: Shape, terms: Terms) -> Sample:
        """Return the run that the job would have been on these terms."""
        asked_cpus, profile, elapsed_s = shape.asked.cpus, row.cpu_profile, row.elapsed_s
        cpus, own_cpus = terms.size.cpus, terms.own_cpus
        longer_s = elapsed_s * (cpu_profile.stretch(profile, asked_cpus, cpus) - 1) if cpus < asked_cpus else 0
        # Only the decision on a job with GPUs reads a run's extra times, and they take long to work out.
        with_gpus = self._rows.with_gpus
        has_extras = with_gpus and not with_gpus.isdisjoint(row.names)
        return Sample(
            outcome=row.outcome,
            demand_mib=row.peak_mib,
            started=row.started,
            ended=row.ended + longer_s,
            elapsed_s=elapsed_s + longer_s,
            asked_mib=shape.asked.mib or None,
            cpus=asked_cpus,
            saw_less=terms.saw_less,
            input_mib=row.input_mib,
            given_less=terms.given_less,
            variant=row.variant,
            cpu_use=cpu_profile.mean_use(profile, own_cpus or asked_cpus),
            cpu_extras=cpu_profile.extra_times(profile, asked_cpus, own_cpus or asked_cpus) if has_extras else (),
            shared_s=longer_s,
            is_whole=row.peak_mib > 0,
            walltime_s=shape.walltime_s,
        )


def _grant_of(shape: Shape, decision: Decision, basis: Basis) -> Grant:
    outcome, asked = decision.outcome, shape.asked
    granted, mib = outcome.granted, outcome.granted.memory_mib or 0
    size = Size.on(shape.node, number(granted.cpus) or asked.cpus, mib or asked.mib, number(granted.gpus) or 0)
    predicted = [each.after for each in outcome.changes if each.source is Source.PREDICTED and each.field != "cpus"]
    less_memory = 0 < mib < asked.mib
    given_less = less_memory or size.cpus < (decision.own_cpus or 0)
    return Grant(
        decision,
        basis,
        Terms(size, decision.own_cpus, given_less, less_memory and shape.request.traits.tells_reservation),
        why_kept(shape.request.resources, outcome, shape.rules.actions),
        number(predicted[0]) if predicted else None,
        bool(outcome.rejected or outcome.moves or outcome.warnings),
    )


def why_kept(asked: Resources, outcome: Outcome, actions: Actions) -> Optional[str]:
    """Return why the job gets no less than it asked for, or None if it gets less memory or fewer CPUs."""
    if outcome.rejected:
        return "the policy refuses it"
    if outcome.kept is None or (number(outcome.granted.cpus) or 1) < (number(asked.cpus) or 1):
        return None
    if outcome.kept is Kept.NOT_IN_POLICY and actions.sizes_cpus:
        return "no rule of the policy sizes its memory, and it keeps its CPUs"
    return outcome.kept_detail or _KEPT_TEXTS[outcome.kept]
