"""Surrounds the pure decision with a job's signature, its history, the sweep cache, its record and its tag."""

from __future__ import annotations

import functools
import operator
import os
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Optional

from esub import sweeps
from esub.decision import recorded
from esub.decision.inputs import DecisionInputs, History, build_inputs, needs_stand_ins
from esub.decision.job_bounds import possible_server_types
from esub.decision.recorded import Lookup
from esub.policy.matching import MatchResult, MergedRules
from esub.policy.model import Actions, Sharing, Walltime
from esub.request import Request, Submitter
from esub.routing.facts import given
from esub.routing.placing import admission_digest, admit_and_size, is_admitted, is_repeat
from esub.routing.router import Route, Router
from esub.scheduler.messages import SubmitResult
from esub.settings import Settings
from esub.signature import imported
from esub.signature.digests import digest
from esub.signature.identify import Identity
from esub.signature.recent import RecentIdentities
from jobcache.learning.r_predict import Knowledge
from jobcore import codec
from jobcore import tag as tags
from jobcore.bounds import MOST_COUNT
from jobcore.memo import Memo
from jobcore.records import DecisionRecord, Outcome, Relatives, Reports
from jobcore.resources import Resources
from jobcore.tag import Controls, Tag

OWN_NAME = "JOBFIT_SIGNATURE"
HOT_RUNS_WANTED = 5
HOT_REFRESH_ONE_IN = 16
_MAX_SWEEPS = 1024
_MAX_GPU_TYPES = 8
_MAX_LICENCES = 32
_MAX_PLACE = 200  # characters of each name in a record
_ELAPSED, _HOT = operator.attrgetter("elapsed_s"), operator.attrgetter("hot_mib")
_NO_HISTORY = History()  # a copy is much quicker to make than a new one
_BLANK_TAG = Tag("", 0, "", Resources(), Resources())
_VARIANT_CHARS = 8  # it has to differ only within one signature


class _Sweep(NamedTuple):
    """The decision for one job, which is reused for every job that differs in nothing that matters."""

    record: DecisionRecord
    controls: Controls
    own_cpus: Optional[int]
    inputs: DecisionInputs
    has_kind: bool  # a job of no known kind has no bearing on its relatives
    placed: Request  # where the rules have put it
    environment: Mapping[str, str]  # of the rules there
    tag_json: dict[bool, str]  # the fields that all share, keyed by whether the job's hot set is sampled anew
    context: tuple[MatchResult, History]  # kept alive, since the cache's key holds their ids


class Pipeline:
    """Decides jobs under one policy. With no key it makes no tag, so a job is measured but nothing is learned."""

    def __init__(
        self,
        settings: Settings,
        key: Optional[bytes] = None,
        lookup: Optional[Lookup] = None,
        reports: Callable[[], Reports] = tuple,
        tag_keys: Sequence[bytes] = (),
    ) -> None:
        """Set up the caches. The first of `tag_keys` seals tags and any opens one; with none, `key` does both."""
        self.tag_keys = tag_keys
        self.settings, self.site = settings, settings.site
        self.key, self._lookup, self._reports = key, lookup, reports
        self.identities = RecentIdentities()
        self.router = Router(settings.policy)
        self._sweeps: Memo[_Sweep] = Memo(_MAX_SWEEPS)
        self._seen: Memo[None] = Memo(_MAX_SWEEPS)  # signatures. The first job of one is not worth remembering
        enforced = (rule for rule in settings.policy.rules if (rule.mode or settings.policy.mode) != "off")
        self.plans_walltimes = any(rule.actions.walltime == Walltime.PLANNED for rule in enforced)

    def decide(self, route: Route, submitter: Submitter, identity: Identity, *, dry: bool = False) -> SubmitResult:
        """Look up a routed job's history, size the job and seal its tag. A `dry` job never joins the control group."""
        request, environment = route.asked, dict(route.asked.work.environment)
        matched, placed = route.matched, route.request
        actions = matched.active.actions
        sealed, keys = environment.get(tags.VARIABLE), self.tag_keys or ([self.key] if self.key else [])
        inherited = Tag.open_with_any(sealed, keys, submitter.uid) if sealed else None
        signature, named = self._signature(
            placed, submitter.uid, identity, matched, environment.get(OWN_NAME), inherited
        )
        scope = scope_of(actions.share, placed.project)
        relatives = relatives_of(identity, submitter.uid, scope, signature if named else None, self.key)
        if matched.mode == "off":
            history = History()
        else:
            history = self._history(request, submitter, identity, signature, relatives, actions, named=named)
        now, draw = time.time(), random.random()
        drawn = not dry and random.random() < (matched.enforced.actions.control_share or 0)
        key = None
        if signature in self._seen:
            likeness = sweeps.likeness(request, identity, matched, history, now, draw)
            key = (submitter.uid, signature, named, bool(inherited), drawn, route.job, likeness)
        if (sweep := self._sweeps.get(key)) is None:
            inputs = build_inputs(
                placed, identity, actions, history, now=now, named=named, nested=bool(inherited), draw=draw
            )
            sweep = self._decide_anew(route, submitter, identity, signature, history, inputs, drawn=drawn)
            if key:
                self._sweeps.keep(key, sweep)
            else:
                self._seen.keep(signature, None)
        record, controls = _own_record(sweep.record, now, identity.input_mib, relatives), sweep.controls
        if inherited and self._is_done(inherited, record, request):
            return _repeat(record, request, inherited)
        if record.outcome.rejected:
            return SubmitResult(record, {})
        added = {}
        for name, template in sweep.environment.items():
            added[name] = _fill(template, {"decision": record.id, "user": submitter.name})
        if self.key and record.mode != "off":
            added[tags.VARIABLE] = tags.seal_json(self._own_tag(sweep, record, identity.input_mib), keys[0])
        elif sealed:
            added[tags.VARIABLE] = ""  # or the job would run under its parent's
        return SubmitResult(record, added, controls=controls, placed=sweep.placed, own_cpus=sweep.own_cpus)

    def _is_done(self, tag: Tag, record: DecisionRecord, request: Request) -> bool:
        """Return whether the request is the one that the tag was made for, already rewritten."""
        if not (record.outcome.rejected or record.outcome.moves) and is_repeat(tag, record.signature, request):
            return True
        return tag.signature == record.signature and is_admitted(tag, self.settings.policy, request)

    def _history(
        self,
        request: Request,
        submitter: Submitter,
        identity: Identity,
        signature: str,
        relatives: Relatives,
        actions: Actions,
        *,
        named: bool,
    ) -> History:
        if self._lookup is None:
            return History(reports=self._reports())
        own = self._lookup(submitter.uid, signature)
        history = codec.changed(_NO_HISTORY, knowledge=own, reports=self._reports(), variant=relatives.variant)
        history = recorded.with_priors(history, self._lookup, submitter.uid, actions)
        if not needs_stand_ins(history.knowledge, identity, actions, named=named):
            return history
        own_name = identity.own_name or dict(request.work.environment).get(OWN_NAME)
        kinds = map(self._sign, imported.of_submission(request.work, identity, own_name))
        earlier = None if named else self._earlier(submitter.uid, identity)
        return recorded.with_stand_ins(
            history, self._lookup, submitter.uid, actions, relatives, earlier=earlier, imported=kinds
        )

    def _earlier(self, uid: int, identity: Identity) -> Optional[str]:
        """Return the latest of the job's former signatures that has a learned value, or else the latest with runs."""
        known = [found for former in identity.former_digests if (found := self._known(uid, former))]
        learned = [each for each in known if any(estimate.predict_mib for estimate in each.estimates)]
        return (learned or known)[0].signature if known else None

    def _known(self, uid: int, text: str) -> Optional[Knowledge]:
        return self._lookup(uid, self._sign(text)) if self._lookup else None

    def _decide_anew(
        self,
        first: Route,
        submitter: Submitter,
        identity: Identity,
        signature: str,
        history: History,
        all_inputs: DecisionInputs,
        *,
        drawn: bool,
    ) -> _Sweep:
        """Decide under the enforced rules, and again with those in shadow mode where there are any."""
        actions, first_matched = first.rules.actions, first.matched
        control = drawn and actions.amends and not (all_inputs.barrier(first.request, actions) or all_inputs.probe)
        enforced = all_inputs.under(actions) if first_matched.shadow else all_inputs
        decision, route, inputs = admit_and_size(
            first, self.site, replace(enforced, held_back=True) if control else enforced
        )
        shadow = None
        if control or first.has_shadow:
            shadow = admit_and_size(first.as_if_enforced(), self.site, all_inputs).decision.outcome
        request, matched, rules = route.request, route.matched, route.rules
        barrier = inputs.barrier(request, rules.actions)
        learns = rules.actions.amends and not barrier and not inputs.probe
        outcome, controls = decision.outcome, decision.controls
        if matched.mode != "enforce":  # the job is only measured
            outcome, controls = replace(outcome, ceiling_mib=None), Controls()
        record = DecisionRecord(
            id="",
            time=0.0,
            uid=submitter.uid,
            scheduler=request.scheduler,
            signature=signature,
            label=identity.label,
            mode=matched.mode,
            policy=self.settings.policy.version,
            requested=request.resources,
            outcome=outcome,
            shadow=shadow if shadow and shadow != decision.outcome else None,
            control=control,
            barrier=barrier,
            context=None
            if barrier
            else recorded.context_of(request, matched, inputs, resizable=learns and not control),
            notation=recorded.notation_of(request),
            idle_rules=matched.matched if matched.enforced.actions.idle or matched.active.actions.idle else (),
            interactive=request.interactive,
            gpu_types=request.gpu_types[:_MAX_GPU_TYPES],
            licences=_licences(request),
            given=tuple(given(first.asked)),
            **_placed(request),
        )
        has_kind = bool(record.context and not all_inputs.why_no_signature(request))
        environment, context = rules.environment, (first_matched, history)
        return _Sweep(record, controls, decision.own_cpus, all_inputs, has_kind, request, environment, {}, context)

    def _signature(
        self,
        request: Request,
        uid: int,
        identity: Identity,
        matched: MatchResult,
        variable: Optional[str],
        inherited: Optional[Tag],
    ) -> tuple[str, bool]:
        """Return the job's signature, and whether the user or the policy named it."""
        if identity.own_name:
            return self._sign(digest("user", identity.own_name)), True
        if variable:
            signature = self._sign(digest("user", variable))
            # A job that submits others passes the variable on, but they are not of its kind.
            if not inherited or inherited.signature != signature or is_repeat(inherited, signature, request):
                return signature, True
        if matched.active.actions.signature and (name := policy_name(matched.active, request, identity)):
            return self._sign(name), True
        if identity.previous and (known := self._known(uid, identity.previous)) and known.pinned_mib:
            return self._sign(identity.previous), False  # a pin has to outlast the runs that stand in
        return _own_signature(identity.digest, self.key), False

    def _sign(self, text: str) -> str:
        return imported.sign(text, self.key)

    def _own_tag(self, sweep: _Sweep, record: DecisionRecord, input_mib: Optional[float]) -> str:
        """Return the JSON of this job's tag."""
        refresh = int(record.id, 16) % HOT_REFRESH_ONE_IN == 0
        if (shared := sweep.tag_json.get(refresh)) is None:
            shared = sweep.tag_json[refresh] = codec.dumps_without(self._shared_tag(sweep, refresh), "decision_id")
        relatives = record.context.relatives if record.context and sweep.has_kind else None
        return codec.with_fields(shared, decision_id=record.id, input_mib=input_mib, relatives=relatives)

    def _shared_tag(self, sweep: _Sweep, refresh: bool) -> Tag:
        """Return the tag of a sweep's jobs, without what is each job's own."""
        record, request, inputs = sweep.record, sweep.placed, sweep.inputs
        knowledge = inputs.knowledge or inputs.earlier
        server_types = possible_server_types(self.site, request.placement)
        on_types = [knowledge.on(name) if knowledge else None for name in server_types]
        estimates = list(filter(None, on_types))
        if inputs.probe:
            # A probe below its demand would give no true reading, and a window makes the kernel evict hot pages too.
            hot_wanted = inputs.probe.kind == "fits"
        else:
            hot_wanted = refresh or any(not each or each.hot_runs < HOT_RUNS_WANTED for each in on_types)
        tells_memory = request.traits.tells_reservation and record.outcome.granted.memory_mib
        return codec.changed(
            _BLANK_TAG,
            uid=record.uid,
            signature=record.signature,
            requested=record.requested,
            granted=record.outcome.granted,
            controls=sweep.controls,
            own_cpus=sweep.own_cpus,
            admitted=admission_digest(self.settings.policy, request, record.outcome),
            enforced=record.mode == "enforce",
            freezable=_may_wait(request, record.outcome.granted),
            sample_hot=hot_wanted and sweep.has_kind,
            expected_s=max(filter(None, map(_ELAPSED, estimates)), default=None),
            hot_mib=max(filter(None, map(_HOT, estimates)), default=None),
            amendable=bool(record.outcome.attempts or (record.context and record.context.resizable)),
            reruns=inputs.reruns,
            attempts=record.outcome.attempts,
            memory_per=request.notation.reservation.per if tells_memory else None,
            may_requeue=bool(record.context and record.context.may_requeue),
            estimate_s=record.outcome.estimate_s,
            lasting=request.interactive or inputs.lasting,
        )


def _may_wait(request: Request, granted: Resources) -> bool:
    """Return whether the job can be stopped for a while with no harm to a person, a licence or its other hosts."""
    has_licence = request.holds_licence or request.placement.licences
    return granted.hosts == 1 and not (request.interactive or has_licence or request.keeps_request)


def _own_record(record: DecisionRecord, now: float, input_mib: Optional[float], relatives: Relatives) -> DecisionRecord:
    """Return the sweep's record with this job's id, time, input size and relatives."""
    context = record.context and codec.changed(record.context, input_mib=input_mib, relatives=relatives)
    return codec.changed(record, id=os.urandom(8).hex(), time=round(now, 3), context=context, family=relatives.family)


def relatives_of(
    identity: Identity, uid: int, scope: Optional[str], name: Optional[str], key: Optional[bytes]
) -> Relatives:
    """Return the keys of a job's family, pool and variant. `name` is its signature if the user or policy named it."""
    portable = name or identity.portable
    return Relatives(
        family=identity.family and _signed(key, "family", str(uid), identity.family),
        pool=_signed(key, "pool", scope, portable) if scope and portable else None,
        variant=identity.variant and imported.sign(identity.variant, key)[:_VARIANT_CHARS],
    )


def scope_of(share: Optional[Sharing], project: Optional[str]) -> Optional[str]:
    """Return with whom a job shares its runs. None is nobody, such as under `share: project` with no project."""
    if share is Sharing.SITE:
        return "site"
    return f"project {project[:200]}" if share is Sharing.PROJECT and project else None


_own_signature = functools.lru_cache(maxsize=256)(imported.sign)


@functools.lru_cache(maxsize=4096)
def _signed(key: Optional[bytes], *tokens: str) -> str:
    return imported.sign(digest(*tokens), key)


def policy_name(rules: MergedRules, request: Request, identity: Identity) -> Optional[str]:
    """Return the digest of the name that the policy gives this kind of job, if it gives one."""
    if not rules.actions.signature:
        return None
    values = {
        "name": request.work.name,
        "program": identity.full_label or identity.label,
        "project": request.project or "",
        "queue": " ".join(request.placement.queues),
    }
    return digest("policy", _fill(rules.actions.signature, values))


def _repeat(record: DecisionRecord, request: Request, tag: Tag) -> SubmitResult:
    """Return the result for a job that was already rewritten, which stays where it is and keeps its tag."""
    unchanged = Outcome(request.resources, notes=("already rewritten by jobfit",), ceiling_mib=tag.controls.ceiling_mib)
    record = replace(record, id=tag.decision_id, requested=request.resources, outcome=unchanged, **_placed(request))
    return SubmitResult(record, {}, True, tag.controls)


def _placed(request: Request) -> dict[str, Any]:
    """Return the fields of a decision's record that say where the job is."""
    placement = request.placement
    return {
        "queue": " ".join(placement.queues)[:_MAX_PLACE] or None,
        "project": (request.project or "")[:_MAX_PLACE] or None,
        "qos": (placement.qos or "")[:_MAX_PLACE] or None,
        "constraint": (placement.constraint or "")[:_MAX_PLACE] or None,
    }


def _licences(request: Request) -> tuple[tuple[str, int], ...]:
    """Return the job's licences, cut to the bounds of a decision's record."""
    return tuple(
        [(name[:_MAX_PLACE], min(count, MOST_COUNT)) for name, count in request.placement.licences[:_MAX_LICENCES]]
    )


def _fill(template: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)
