"""Takes past jobs through the real routing, and reduces each to a row of plain values."""

from __future__ import annotations

import collections
import functools
import operator
import shlex
from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from typing import Any, NamedTuple, Optional, Union

from esub.decision.job_bounds import possible_server_types
from esub.pipeline import policy_name, scope_of
from esub.policy.matching import MergedRules, needs
from esub.policy.model import GIVEN_KEYS, Policy, TimeEstimate
from esub.request import Request, Submitter, Work
from esub.routing import facts
from esub.routing.router import Route, Router
from esub.settings import Settings
from esub.signature import imported
from esub.signature.digests import digest
from esub.signature.identify import Identity
from esub.submitters import submitter_of
from jobcache.learning.cpu_profile import Profile
from jobcache.learning.samples import KILLED, outcome_of
from jobcore.codec import changed
from jobcore.cost import Node
from jobcore.resources import ABSENT, Missing, Resources, number
from jobfit.logs.importing import NO_ACCOUNT, uid_of
from jobfit.logs.past_job import PastJob
from jobfit.plan.replay.learning import Names

# A scheduler writes its defaults into its log, so no log tells what a user typed.
_DOUBTFUL = frozenset({*GIVEN_KEYS, "given", "name", "command", "workdir", "arguments", "group"}) - {"cpus", "hosts"}
_FOLLOWS = {"cpus_per_gpu": "gpus"}
_OF_WORK = frozenset({"name", "command", "workdir", "arguments"})  # the keys of `match` that read what a job runs
_REMEMBERED = 20_000  # routes, shapes and lists of arguments
_NO_WORK = Work()
_Amounts = tuple[Union[int, str], ...]  # the fields of Resources, but for the GPUs, which are part of a job's setting
_amounts_of = operator.attrgetter(*(each.name for each in fields(Resources) if each.name != "gpus"))


class Row(NamedTuple):
    """A past job in plain values, so that a million can be sorted on disk."""

    names: Names
    shape: tuple[int, _Amounts]  # see `Rows.shape`
    variant: Optional[str]
    input_mib: Optional[float]
    floor_mib: Optional[int]
    job_id: str
    submitted: float
    started: float
    ended: float
    elapsed_s: float
    outcome: int
    peak_mib: float
    cpu_profile: Profile
    name: str
    project: str

    @property
    def decision_key(self) -> Hashable:
        """Return a key that is equal for jobs which get the same decision from the same history."""
        return self[:5]


class Size(NamedTuple):
    """What a job holds, and how much of a node that keeps from others."""

    cpus: int
    mib: int
    gpus: int
    taken: float

    @classmethod
    def on(cls, node: Node, cpus: int, mib: int, gpus: int) -> Size:
        return cls(cpus, mib, gpus, node.taken(cpus, mib, gpus))


class Shape(NamedTuple):
    """A request with its route, which many jobs share."""

    request: Request  # after the moves of the policy's `set`
    route: Route
    rules: MergedRules
    identity: Identity  # of one of the jobs
    named: bool
    server_types: tuple[str, ...]
    may_resize: bool  # the steward would decide on the jobs again while they wait
    is_assumed: bool  # they made no request for memory, and are given `Rows.assumed_mib`
    node: Node  # that their cost is counted in
    asked: Size
    walltime_s: Optional[int]
    on_one_host: bool


class _Setting(NamedTuple):
    """What jobs share that differ at most in their amounts."""

    route: Route
    identity: Identity
    named: bool


class _Routed(NamedTuple):
    """What the routing gives for all jobs that are alike to the policy."""

    route: Route
    rules: MergedRules
    shape: tuple[int, _Amounts]
    unseen: frozenset[str]
    scope: Optional[str]  # of its pool
    has_family: bool
    sizes_for_gpus: bool  # it has GPUs, and its CPUs are sized
    may_resize: bool


class Rows:
    """Makes the rows of past jobs under one policy. Rules in shadow mode count as enforced.

    For each job, the rules that need something which its log does not show are left out.
    """

    def __init__(self, settings: Settings, node_of: Callable[[Request], Node], *, backfills: bool = False) -> None:
        """`node_of` gives the node that a cost is counted in. Only a scheduler that `backfills` gets time estimates."""
        policy = settings.policy if backfills else _without_time_estimates(settings.policy)
        self.site, self._node_of, self._router = settings.site, node_of, Router(policy)
        self.assumed_mib: Optional[int] = None  # for the jobs that made no request; set it before asking for a shape
        self.any_request = self.uses_prior = self.uses_families = False  # for any job so far
        self.with_gpus: set[Optional[str]] = set()  # the signatures, families and pools that size a GPU job's CPUs
        self.shape = functools.lru_cache(maxsize=_REMEMBERED)(self._shape)
        self._needed = _DOUBTFUL.union(_FOLLOWS).intersection(key for rule in policy.rules for key in needs(rule))
        self._reads_work = not _OF_WORK.isdisjoint(self._router.matcher.keys | self._needed)
        self._unseen = collections.Counter[frozenset[str]]()
        self._routed: dict[Hashable, _Routed] = {}
        self._settings: list[_Setting] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._last: tuple[Any, ...] = (None,) * 4

    def values(self, job: PastJob, times: tuple[float, float, float], named: bool) -> tuple[tuple[Any, ...], bool]:
        """Return the fields of a job's row, and whether the steward may resize it.

        A `named` job keeps its signature, whatever the policy would call it.
        """
        request, identity, user = job.request, job.identity, job.user
        like = (user, job.arguments, job.shows, named)
        if request is not self._last[0] or identity is not self._last[1] or like != self._last[2]:
            self._last = (request, identity, like, *self._kind_of(job, named=named))
        routed, kind = self._last[3:]
        if self._needed:
            self._unseen[routed.unseen] += 1
        outcome, peak_mib = outcome_of(job.ending, whole=job.peak_mib is not None), job.peak_mib or 0
        if outcome == KILLED and not named:
            peak_mib = max(peak_mib, request.resources.memory_mib or 0)
        name, project = (job.name or identity.label)[:200], (request.project or "")[:200]
        run = (job.log_id or job.job_id, *times, job.elapsed_s, outcome, peak_mib, job.cpu_profile, name, project)
        return kind + run, routed.may_resize

    def unjudged(self) -> dict[tuple[str, str], int]:
        """Return the number of jobs so far for which a rule was left out, by the rule and a key that it needs."""
        matcher, counts = self._router.matcher, collections.Counter[tuple[str, str]]()
        for unseen, jobs in self._unseen.items():
            for rule in matcher.rules(matcher.blind(unseen)):
                counts[rule.name, min(needs(rule) & unseen)] += jobs
        return counts

    def _kind_of(self, job: PastJob, *, named: bool) -> tuple[_Routed, tuple[Any, ...]]:
        """Return a job's routing, and the fields of its row that the decision reads."""
        identity = _with_arguments(job.identity, job.arguments) if job.arguments else job.identity
        of_request = {**vars(job.request), "work": None}
        work = self._reads_work and (job.request.work, job.identity.programs, job.identity.commands)
        of_command = (identity.unlearnable, identity.opted_out, identity.in_workflow, named)
        key = (job.user, job.shows, work, of_command, *of_request.values())
        if (routed := self._routed.get(key)) is None:
            if len(self._routed) >= _REMEMBERED:
                self._routed.clear()
            routed = self._routed[key] = self._route(job, identity, named=named)
        signature = None
        if routed.rules.actions.signature and not named:
            signature = policy_name(routed.rules, changed(routed.route.request, work=job.request.work), identity)
        portable = signature or identity.portable
        family = identity.family if routed.has_family else None
        pool = f"{routed.scope} {portable}" if routed.scope and portable else None
        names = (job.user, signature or identity.digest, family, pool)
        if routed.sizes_for_gpus:
            self.with_gpus.update(filter(None, names[1:]))
        return routed, (names, routed.shape, identity.variant, identity.input_mib, identity.floor_mib)

    def _route(self, job: PastJob, identity: Identity, *, named: bool) -> _Routed:
        request, submitter, unseen = job.request, _submitter(job.user), frozenset[str]()
        if self._needed:
            seen = _seen(job, submitter)
            unseen = frozenset(key for key in self._needed if _FOLLOWS.get(key, key) not in seen)
            request = changed(request, unseen=unseen)
        route, asked = self._router.route(request, submitter, job.identity, shadow=True), request.resources
        actions = route.rules.actions
        self.any_request |= bool(asked.memory_mib)
        self.uses_prior |= actions.starts_from_prior
        self.uses_families |= actions.starts_from_family
        setting = self._setting_of(route, identity, named=bool(actions.signature) and not named)
        amounts = [each if isinstance(each, int) else each.value for each in _amounts_of(asked)]
        scope = scope_of(actions.share, route.request.project)
        has_family = actions.starts_from_family or bool(scope)
        for_gpus = actions.sizes_cpus and asked.gpus not in (ABSENT, 0)
        shape = (setting, tuple(amounts))
        return _Routed(route, route.rules, shape, unseen, scope, has_family, for_gpus, _may_resize(route))

    def _setting_of(self, route: Route, identity: Identity, *, named: bool) -> int:
        request, rules = route.request, route.rules
        of_route = (route.chosen, route.moves, route.notes, tuple(facts.given(request)) if rules.admitting else ())
        onward = route.undecided and (route.job, route.user, request.project, request.layout, request.default_memory)
        of_request = (request.interactive, request.keeps_request, request.not_understood, request.notation)
        of_command = (identity.unlearnable, identity.opted_out, identity.in_workflow, named)
        key = (of_route, onward, request.scheduler, request.placement, request.resources.gpus, of_request, of_command)
        if (setting := self._numbers.setdefault(key, len(self._settings))) == len(self._settings):
            bare = changed(request, work=_NO_WORK)
            self._settings.append(_Setting(route._replace(asked=bare, request=bare), identity, named))
        return setting

    def _shape(self, key: tuple[int, _Amounts]) -> Shape:
        """Return the shape that a row names."""
        route, identity, named = self._settings[key[0]]
        amounts = [amount if isinstance(amount, int) else Missing(amount) for amount in key[1]]
        asked = changed(Resources(*amounts), gpus=route.request.resources.gpus)
        assumes = bool(self.assumed_mib) and asked.reservation_mib is ABSENT and not asked.memory_mib
        if assumes:
            asked = changed(asked, reservation_mib=self.assumed_mib)
        request = changed(route.request, resources=asked)
        node = self._node_of(request)
        return Shape(
            request=request,
            route=route._replace(request=request),
            rules=route.rules,
            identity=identity,
            named=named,
            server_types=possible_server_types(self.site, request.placement),
            may_resize=_may_resize(route),
            is_assumed=assumes,
            node=node,
            asked=Size.on(node, number(asked.cpus) or 1, asked.memory_mib or 0, number(asked.gpus) or 0),
            walltime_s=number(asked.walltime_s),
            on_one_host=asked.hosts == 1,
        )


def _without_time_estimates(policy: Policy) -> Policy:
    rules = (
        replace(rule, actions=replace(rule.actions, time_estimate=TimeEstimate.KEEP))
        if rule.actions.time_estimate
        else rule
        for rule in policy.rules
    )
    return replace(policy, rules=tuple(rules))


def _may_resize(route: Route) -> bool:
    """Return whether the steward resizes jobs on this route. It moves no job, so it leaves any that may move."""
    return route.rules.actions.resize_pending is not False and not route.undecided & route.matcher.setting


def _seen(job: PastJob, submitter: Submitter) -> list[str]:
    work = job.request.work
    has = {"name": work.name, "command": work.text, "workdir": work.cwd, "group": submitter.groups}
    return [*job.shows, *facts.given(job.request), *(key for key, value in has.items() if value)]


@functools.lru_cache(maxsize=100_000)
def _submitter(user: str) -> Submitter:
    uid = uid_of(user)
    return Submitter(uid, user) if uid >= NO_ACCOUNT else submitter_of(uid)


def _with_arguments(script: Identity, arguments: str) -> Identity:
    """Return a script's identity as the hooks give it: a signature for each way to call it, all in one family."""
    of_call, variant = _called_with(arguments)
    return changed(script, digest=digest(script.digest, of_call), family=script.digest, variant=variant)


@functools.lru_cache(maxsize=_REMEMBERED)
def _called_with(arguments: str) -> tuple[str, Optional[str]]:
    """Return the digest and the variant of any script that is called with these arguments."""
    called = imported.without_files(Work(shlex.join(["./script", *arguments.split()])))
    return called.digest, called.variant
