"""Takes a past job through the real routing and decision, and works out how it would then have run."""

from __future__ import annotations

import collections
import functools
import json
import operator
import shlex
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Optional, Union

from esub.decision.decide import Decision, decide
from esub.decision.inputs import DecisionInputs, History, build_inputs, needs_stand_ins
from esub.decision.job_bounds import possible_server_types
from esub.decision.running import Bounds, bounds_of, may_follow
from esub.pipeline import policy_name, scope_of
from esub.policy.matching import MergedRules, needs
from esub.policy.model import GIVEN_KEYS, Actions, Policy
from esub.request import Request, Submitter, Work
from esub.routing import facts
from esub.routing.facts import given
from esub.routing.placing import admit_and_size
from esub.routing.router import Route, Router
from esub.settings import Settings
from esub.signature import imported
from esub.signature.digests import digest
from esub.signature.identify import Identity
from esub.submitters import submitter_of
from jobcache.learning import cpu_profile, margin
from jobcache.learning.r_predict import MIN_RUNS, Estimate, Knowledge
from jobcache.learning.samples import KILLED, Sample, outcome_of
from jobcore.codec import changed
from jobcore.cost import Node
from jobcore.records import Kept, Outcome, TypeReport
from jobcore.resources import ABSENT, Missing, Resources, number
from jobcore.site.model import DEFAULT_SERVER_TYPE
from jobfit.logs.importing import NO_ACCOUNT, uid_of
from jobfit.logs.past_job import PastJob
from jobfit.plan.replay.learning import Learning, Names, Runs

# A scheduler writes its defaults into its log, so no log tells what a user typed.
_DOUBTFUL = frozenset({*GIVEN_KEYS, "given", "name", "command", "workdir", "arguments", "group"}) - {"cpus", "hosts"}
_FOLLOWS = {"cpus_per_gpu": "gpus"}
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
    unjudged: dict[tuple[str, str], int] = field(default_factory=dict)  # as `PastRouter.unjudged` gives them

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


class PastRouter:
    """Leaves out, for each job, the rules that need something which its log does not show."""

    def __init__(self, policy: Policy) -> None:
        self._router = Router(policy)
        self._needed = _DOUBTFUL.union(_FOLLOWS).intersection(key for rule in policy.rules for key in needs(rule))
        self._unseen = collections.Counter[frozenset[str]]()

    def route(self, job: PastJob, submitter: Submitter) -> Route:
        request = job.request
        if self._needed:
            unseen = _unseen(self._needed, frozenset(_seen(job, submitter)))
            self._unseen[unseen] += 1
            request = changed(request, unseen=unseen)
        return self._router.route(request, submitter, job.identity, shadow=True)

    def unjudged(self) -> dict[tuple[str, str], int]:
        """Return the number of jobs so far for which a rule was left out, by the rule and a key that it needs."""
        matcher, counts = self._router.matcher, collections.Counter[tuple[str, str]]()
        for unseen, jobs in self._unseen.items():
            for rule in matcher.rules(matcher.blind(unseen)):
                counts[rule.name, min(needs(rule) & unseen)] += jobs
        return counts


def _seen(job: PastJob, submitter: Submitter) -> list[str]:
    work = job.request.work
    has = {"name": work.name, "command": work.text, "workdir": work.cwd, "group": submitter.groups}
    return [*job.shows, *facts.given(job.request), *(key for key, value in has.items() if value)]


@functools.lru_cache(maxsize=1024)
def _unseen(needed: frozenset[str], seen: frozenset[str]) -> frozenset[str]:
    return frozenset(key for key in needed if _FOLLOWS.get(key, key) not in seen)


class Row(NamedTuple):
    """A past job in plain values, so that a million can be sorted on disk."""

    user: str
    signature: str
    family: Optional[str]
    pool: Optional[str]
    variant: Optional[str]
    job_id: str
    submitted: float
    decided: float
    started: float
    ended: float
    elapsed_s: float
    outcome: int
    peak_mib: float
    cpu_profile: Optional[str]  # as JSON
    input_mib: Optional[float]
    floor_mib: Optional[int]
    name: str
    project: str
    setting: int  # a position in the Decider's list of settings
    cpus: Union[int, str]  # from here on, the fields of the job's Resources
    reservation_mib: Union[int, str]
    limit_mib: Union[int, str]
    walltime_s: Union[int, str]
    hosts: Union[int, str]
    host_reservation_mib: Union[int, str]

    @property
    def names(self) -> Names:
        return Names._make(self[:4])

    @property
    def decision_key(self) -> tuple[Hashable, ...]:
        """Return a key that is equal for jobs which get the same decision from the same history."""
        return (*self[:5], self.input_mib, self.floor_mib, *self[-7:])


class _Setting(NamedTuple):
    """The route and the facts that many jobs share, kept once so that a row stays small."""

    request: Request  # after the moves of the policy's `set`
    rules: MergedRules
    route: Route
    identity: Identity
    named: bool
    server_types: tuple[str, ...]


_amounts = operator.attrgetter(*Row._fields[-6:])  # a job's GPUs are part of its setting


@functools.lru_cache(maxsize=100_000)
def _submitter(user: str) -> Submitter:
    uid = uid_of(user)
    return Submitter(uid, user) if uid >= NO_ACCOUNT else submitter_of(uid)


@functools.lru_cache(maxsize=4096)
def _with_arguments(script: Identity, arguments: str) -> Identity:
    """Return a script's identity as the hooks give it: a signature for each way to call it, all in one family."""
    called = imported.without_files(Work(shlex.join(["./script", *arguments.split()])))
    return changed(script, digest=digest(script.digest, called.digest), family=script.digest, variant=called.variant)


class Decider:
    """Decides on past jobs under one policy. Rules in shadow mode count as enforced."""

    def __init__(
        self, settings: Settings, node_of: Callable[[Request], Node], *, resize_pending: bool, swaps: Optional[bool]
    ) -> None:
        """`node_of` gives the node that a cost is counted in, and `swaps` is whether nodes have swap, if known."""
        self._node_of, self._swaps = node_of, swaps
        self.uses_prior = False  # for any job so far
        self.assumed_mib: Optional[int] = None  # for the jobs that made no request; set it before deciding
        self.router = PastRouter(settings.policy)
        self._site, self._resize_pending = settings.site, resize_pending
        self._settings: list[_Setting] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._request = functools.lru_cache(maxsize=4096)(self._make_request)
        self._last: Optional[tuple[Hashable, Decision]] = None

    def row(self, job: PastJob, times: tuple[float, float, float], *, named: bool = False) -> Row:
        """Route a job and return its row. A `named` job keeps its signature, whatever the policy would call it."""
        route, asked = self.router.route(job, _submitter(job.user)), job.request.resources
        identity = _with_arguments(job.identity, job.arguments) if job.arguments else job.identity
        request, rules = route.request, route.rules
        signature = None if named else policy_name(rules, request, identity)
        scope, portable = scope_of(rules.actions.share, request.project), signature or identity.portable
        submitted, started, ended = times
        outcome = outcome_of(job.ending, whole=job.peak_mib is not None)
        self.uses_prior |= rules.actions.starts_from_prior
        setting = self._setting_of(route, identity, named=bool(signature))
        return Row(
            job.user,
            signature or identity.digest,
            identity.family if rules.actions.starts_from_family or scope else None,
            f"{scope} {portable}" if scope and portable else None,
            identity.variant,
            job.log_id or job.job_id,
            *(submitted, max(submitted, started) if self._is_resized(route) else submitted, started, ended),
            job.elapsed_s,
            outcome,
            max(job.peak_mib or 0, (asked.memory_mib or 0) if outcome == KILLED and not named else 0),
            json.dumps(job.cpu_profile) if job.cpu_profile else None,
            identity.input_mib,
            identity.floor_mib,
            (job.name or identity.label)[:200],
            (job.request.project or "")[:200],
            setting,
            *[amount if isinstance(amount, int) else amount.value for amount in _amounts(asked)],
        )

    def is_resized(self, row: Row) -> bool:
        """Return whether the job is decided on again while it waits."""
        return self._is_resized(self._settings[row.setting].route)

    def _is_resized(self, route: Route) -> bool:
        """Return whether the steward resizes jobs on this route. It moves no job, so it leaves any that may move."""
        may_move = route.undecided & route.matcher.setting
        return self._resize_pending and route.rules.actions.resize_pending is not False and not may_move

    def _setting_of(self, route: Route, identity: Identity, *, named: bool) -> int:
        request, rules = route.request, route.rules
        of_route = (route.chosen, route.moves, route.notes, tuple(given(request)) if rules.admitting else ())
        onward = route.undecided and (route.job, route.user, request.project, request.layout, request.default_memory)
        of_request = (request.interactive, request.keeps_request, request.not_understood, request.notation)
        of_command = (identity.unlearnable, identity.opted_out, identity.in_workflow, named)
        key = (of_route, onward, request.scheduler, request.placement, request.resources.gpus, of_request, of_command)
        if (setting := self._numbers.setdefault(key, len(self._settings))) == len(self._settings):
            types = possible_server_types(self._site, request.placement)
            bare = replace(request, work=Work())
            self._settings.append(
                _Setting(bare, rules, route._replace(asked=bare, request=bare), identity, named, types)
            )
        return setting

    def request(self, row: Row) -> Request:
        return self._request(row.setting, row[-6:])[0]

    def is_assumed(self, row: Row) -> bool:
        """Return whether the job made no request for memory, and is given `assumed_mib`."""
        return self._request(row.setting, row[-6:])[1]

    def _make_request(self, setting: int, amounts: tuple[Any, ...]) -> tuple[Request, bool]:
        asked = Resources(*(amount if isinstance(amount, int) else Missing(amount) for amount in amounts))
        asked = replace(asked, gpus=self._settings[setting].request.resources.gpus)
        assumes = bool(self.assumed_mib) and asked.reservation_mib is ABSENT and not asked.memory_mib
        asked = replace(asked, reservation_mib=self.assumed_mib or ABSENT) if assumes else asked
        return replace(self._settings[setting].request, resources=asked), assumes

    def state(self, row: Row, learning: Learning, now: float) -> Hashable:
        """Return a key for all of history and the clock that bears on the job. Equal keys give equal decisions."""
        names, actions = row.names, self._settings[row.setting].rules.actions
        own = learning.own(names)
        estimate = own.estimate
        age = margin.staleness(estimate.latest if estimate else None, now)
        priors = tuple(learning.priors.shares_for(row.user, self.request(row).resources)) if self.uses_prior else None
        if estimate and estimate.runs - estimate.cut_short >= (actions.min_runs or MIN_RUNS):
            return own.count, age, priors
        return own.count, age, priors, learning.family(names).count, learning.pool(names).count

    def decide(self, row: Row, learning: Learning, now: float) -> Decision:
        """Return the decision on a job, reusing the last decision for the like jobs of a burst."""
        key = (row.decision_key, self.state(row, learning, now))
        if self._last is None or self._last[0] != key:
            self._last = key, self._decide(row, learning, now)
        return self._last[1]

    def why_kept(self, row: Row, decision: Decision) -> Optional[str]:
        """Return why the job gets no less than it asked for, or None if it does get less."""
        actions = self._settings[row.setting].route.rules.actions
        return why_kept(self.request(row).resources, decision.outcome, actions)

    def follows(self, row: Row, decision: Decision, *, both_ways: bool) -> bool:
        """Return whether the steward would follow the job while it runs."""
        actions = self._settings[row.setting].rules.actions
        return may_follow(self.request(row), actions, decision.outcome, both_ways=both_ways)

    def bounds(self, row: Row, learning: Learning, now: float, *, both_ways: bool) -> Bounds:
        """Return the bounds within which the steward would keep the running job's reservation at this time."""
        setting, request = self._settings[row.setting], self.request(row)
        own = decide(request, setting.rules, self._site, DecisionInputs()).outcome
        inputs, server_type = self._inputs(row, learning, now), setting.server_types[0]
        return bounds_of(request, setting.rules.actions, self._site, inputs, own, server_type, both_ways=both_ways)

    def _decide(self, row: Row, learning: Learning, now: float) -> Decision:
        route = self._settings[row.setting].route._replace(request=self.request(row))
        return admit_and_size(route, self._site, self._inputs(row, learning, now)).decision

    def _inputs(self, row: Row, learning: Learning, now: float) -> DecisionInputs:
        setting, request, names = self._settings[row.setting], self.request(row), row.names

        def knowledge_of(runs: Runs) -> Optional[Knowledge]:
            if (estimate := runs.estimate) is None:
                return None
            types = setting.server_types
            each = [estimate if name == DEFAULT_SERVER_TYPE else replace(estimate, server_type=name) for name in types]
            return Knowledge(row.signature, estimates=tuple(each))

        identity = setting.identity
        if (row.floor_mib, row.input_mib) != (identity.floor_mib, identity.input_mib):
            identity = replace(identity, floor_mib=row.floor_mib, input_mib=row.input_mib)
        lack = None if self._swaps else "there is no swap"
        reports = () if self._swaps is None else tuple(TypeReport(name, lack) for name in setting.server_types)
        history = History(knowledge_of(learning.own(names)), reports, row.variant, node=self._node_of(request))
        if setting.rules.actions.starts_from_prior:
            of_user, of_site = learning.priors.for_user(row.user)
            measured = tuple(Estimate(name, 0) for name in setting.server_types)
            history = changed(
                history, user_prior=Knowledge("", prior=of_user), site_prior=Knowledge("", "", measured, prior=of_site)
            )
        if needs_stand_ins(history.knowledge, identity, setting.rules.actions, named=setting.named):
            pool, family = knowledge_of(learning.pool(names)), knowledge_of(learning.family(names))
            history = changed(history, pool=pool, family=family)
        return build_inputs(request, identity, setting.rules.actions, history, now=now, named=setting.named)


def sample_under(row: Row, request: Request, decision: Optional[Decision]) -> Sample:
    """Return the run that the job would have been under this decision or, with no decision, as it asked."""
    asked = request.resources
    granted = decision.outcome.granted if decision else asked
    asked_cpus, profile = number(asked.cpus) or 1, json.loads(row.cpu_profile) if row.cpu_profile else ()
    cpus, own_cpus = number(granted.cpus) or asked_cpus, decision.own_cpus if decision else None
    longer_s = row.elapsed_s * (cpu_profile.stretch(profile, asked_cpus, cpus) - 1) if cpus < asked_cpus else 0
    less_memory = 0 < (granted.memory_mib or 0) < (asked.memory_mib or 0)
    return Sample(
        outcome=row.outcome,
        demand_mib=row.peak_mib,
        started=row.started,
        ended=row.ended + longer_s,
        elapsed_s=row.elapsed_s + longer_s,
        asked_mib=asked.memory_mib,
        cpus=asked_cpus,
        saw_less=less_memory and request.traits.tells_reservation,
        input_mib=row.input_mib,
        given_less=less_memory or cpus < (own_cpus or 0),
        variant=row.variant,
        cpu_use=cpu_profile.mean_use(profile, own_cpus or asked_cpus),
        cpu_extras=cpu_profile.extra_times(profile, asked_cpus, own_cpus or asked_cpus),
        shared_s=longer_s,
        is_whole=bool(row.peak_mib),
        walltime_s=number(asked.walltime_s),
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
