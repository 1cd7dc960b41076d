"""Takes a request through everything around the pure decision: signature, rules, look-up, record and tag."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Optional

from esub import sweeps
from esub.decision import recorded
from esub.decision.inputs import DecisionInputs, History, build_inputs, needs_stand_ins
from esub.decision.recorded import Lookup as Lookup
from esub.decision.server_types import possible_server_types
from esub.policy.matching import MatchResult, MergedRules
from esub.policy.model import Actions, Walltime
from esub.relatives import relatives_of, scope_of
from esub.request import Request, Submitter
from esub.routing.facts import given
from esub.routing.moves import describe_move
from esub.routing.placing import admit_and_size
from esub.routing.repeats import admission_digest, is_admitted, is_repeat
from esub.routing.router import Route, Router
from esub.scheduler.hook_call import SubmitResult
from esub.settings import Settings
from esub.signature import imported
from esub.signature.identify import Identity, digest
from esub.signature.recent import RecentIdentities
from jobcache.learning.r_predict import SwapLacks
from jobcore import codec
from jobcore import tag as tags
from jobcore.records import DecisionRecord, Outcome, Relatives
from jobcore.resources import WORDS, describe
from jobcore.tag import Controls, Tag

OWN_NAME = "JOBFIT_SIGNATURE"
HOT_RUNS_WANTED = 5
HOT_REFRESH_ONE_IN = 16
_MAX_SWEEPS = 1024
_MAX_GPU_TYPES = 8


@dataclass(frozen=True)
class _Sweep:
    """The decision for one job, which serves for every other that is like it."""

    record: DecisionRecord
    controls: Controls
    own_cpus: Optional[int]
    tag_json: dict[bool, str]  # less what is a job's own, by whether it is drawn to have its hot set sampled
    context: tuple[MatchResult, DecisionInputs]  # see `sweeps.likeness`
    placed: Request  # where the rules have put it
    environment: Mapping[str, str]  # of the rules there


class Pipeline:
    """With no key it makes no tag, so the job is measured but its run is not used for learning."""

    def __init__(
        self,
        settings: Settings,
        key: Optional[bytes] = None,
        lookup: Optional[Lookup] = None,
        swap_lacks: Callable[[], SwapLacks] = tuple,
        tag_keys: Sequence[bytes] = (),
    ) -> None:
        """The first of `tag_keys` seals tags, and any of them opens one. With none, `key` does both."""
        self.tag_keys = tag_keys
        self.settings, self.site = settings, settings.site
        self.key, self._lookup, self._swap_lacks = key, lookup, swap_lacks
        self.identities = RecentIdentities()
        self.router = Router(settings.policy)
        self._sweeps: dict[Hashable, _Sweep] = {}
        enforced = (rule for rule in settings.policy.rules if (rule.mode or settings.policy.mode) != "off")
        self.plans_walltimes = any(rule.actions.walltime == Walltime.PLANNED for rule in enforced)

    def process(self, request: Request, submitter: Submitter, identity: Identity, *, dry: bool = False) -> SubmitResult:
        """Decide on a request. A `dry` one is never held back for the control group."""
        environment = dict(request.work.environment)
        request = codec.changed(request, user=submitter.name)
        route = self.router.route(request, submitter, identity)
        matched, placed = route.matched, route.request
        sealed, keys = environment.get(tags.VARIABLE), self.tag_keys or ([self.key] if self.key else [])
        inherited = Tag.open_with_any(sealed, keys, submitter.uid) if sealed else None
        signature, named = self._signature(placed, identity, matched, environment.get(OWN_NAME), inherited)
        scope = scope_of(matched.active.actions.share, placed.project)
        relatives = relatives_of(identity, submitter.uid, scope, signature if named else None, self.key)
        if matched.mode == "off":
            history = History()
        else:
            history = self._history(
                request, submitter, identity, signature, relatives, matched.active.actions, named=named
            )
        inputs = build_inputs(
            placed,
            identity,
            matched.active.actions,
            history,
            now=time.time(),
            named=named,
            nested=bool(inherited),
            draw=random.random(),
        )
        sweep = self._sweep(route, submitter, identity, signature, inputs, dry=dry)
        record, controls = _own_record(sweep.record, inputs, relatives), sweep.controls
        if inherited and self._is_done(inherited, record, request):
            return _repeat(record, request, inherited)
        if record.outcome.rejected:
            return SubmitResult(record, {})
        values = {"decision": record.id, "user": submitter.name}
        added = {name: _fill(template, values) for name, template in sweep.environment.items()}
        if self.key and record.mode != "off":
            added[tags.VARIABLE] = tags.seal_json(self._own_tag(sweep, record, inputs), keys[0])
        elif sealed:
            added[tags.VARIABLE] = ""  # or the job would run under its parent's
        return SubmitResult(record, added, controls=controls, placed=sweep.placed)

    def _is_done(self, tag: Tag, record: DecisionRecord, request: Request) -> bool:
        """Whether this is the job that the tag was made for, as it was rewritten."""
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
            return History(swap_lacks=self._swap_lacks())
        history = History(self._lookup(submitter.uid, signature), self._swap_lacks(), relatives.variant)
        if not needs_stand_ins(history.knowledge, identity, actions, named=named):
            return history
        own_name = identity.own_name or dict(request.work.environment).get(OWN_NAME)
        kinds = map(self._sign, imported.of_submission(request.work, identity, own_name))
        earlier = self._sign(identity.earlier) if identity.earlier and not named else None
        return recorded.with_stand_ins(
            history, self._lookup, submitter.uid, actions, relatives, earlier=earlier, imported=kinds
        )

    def _sweep(
        self,
        route: Route,
        submitter: Submitter,
        identity: Identity,
        signature: str,
        inputs: DecisionInputs,
        *,
        dry: bool,
    ) -> _Sweep:
        drawn = not dry and random.random() < (route.matched.enforced.actions.control_share or 0)
        known, likeness = self._sweeps, sweeps.likeness(route.asked, route.matched, inputs)
        key = (submitter.uid, signature, identity.label, drawn, route.job, likeness)
        if (sweep := known.get(key)) is None:
            sweep = self._decide(route, submitter, identity, signature, inputs, drawn=drawn)
            if len(known) >= _MAX_SWEEPS:
                del known[next(iter(known))]
            known[key] = sweep
        return sweep

    def _decide(
        self,
        first: Route,
        submitter: Submitter,
        identity: Identity,
        signature: str,
        known: DecisionInputs,
        *,
        drawn: bool,
    ) -> _Sweep:
        """Decide under the enforced rules, and again with those in shadow mode where there are any."""
        actions = first.rules.actions
        control = drawn and actions.amends and not known.barrier(first.request, actions) and not known.probe
        enforced = known.under(actions) if first.matched.shadow else known
        decision, route, inputs = admit_and_size(
            first, self.site, replace(enforced, held_back=True) if control else enforced
        )
        shadow = None
        if control or first.has_shadow:
            shadow = admit_and_size(first.as_if_enforced(), self.site, known).decision.outcome
        request, matched = route.request, route.matched
        barrier = inputs.barrier(request, route.rules.actions)
        learns = route.rules.actions.amends and not barrier and not inputs.probe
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
            interactive=request.interactive,
            gpu_types=request.gpu_types[:_MAX_GPU_TYPES],
            given=tuple(given(first.asked)),
            **_placed(request),
        )
        return _Sweep(record, controls, decision.own_cpus, {}, (first.matched, known), request, route.rules.environment)

    def notice(self, result: SubmitResult) -> str:
        """One line for a user at a terminal."""
        asked, granted = result.record.requested, result.outcome.granted
        if not self.settings.policy.notices or not (result.outcome.changes or result.outcome.moves):
            return ""
        changes = [f"{move.field} {describe_move(move)}" for move in result.outcome.moves]
        changes += (
            f"{WORDS[field]} {describe(field, getattr(asked, field))} -> {describe(field, getattr(granted, field))}"
            for field in dict.fromkeys(change.field for change in result.outcome.changes)
        )
        return f"jobfit: {', '.join(changes)}" + (f" (jobfit why {result.record.id})" if self.key else "")

    def match(self, request: Request, submitter: Submitter, identity: Identity) -> MatchResult:
        """The policy's rules that apply to this job, where it goes before it is sized."""
        return self.router.route(request, submitter, identity).matched

    def _signature(
        self,
        request: Request,
        identity: Identity,
        matched: MatchResult,
        variable: Optional[str],
        inherited: Optional[Tag],
    ) -> tuple[str, bool]:
        """The signature, and whether the user or the policy named it."""
        if identity.own_name:
            return self._sign(digest("user", identity.own_name)), True
        if variable:
            signature = self._sign(digest("user", variable))
            # A job that submits others passes the variable on, but they are not of its kind.
            if not inherited or inherited.signature != signature or is_repeat(inherited, signature, request):
                return signature, True
        if name := policy_name(matched.active, request, identity):
            return self._sign(name), True
        return self._sign(identity.digest), False

    def _sign(self, text: str) -> str:
        return imported.sign(text, self.key)

    def _own_tag(self, sweep: _Sweep, record: DecisionRecord, inputs: DecisionInputs) -> str:
        """The JSON of this job's tag."""
        refresh = int(record.id, 16) % HOT_REFRESH_ONE_IN == 0
        if refresh not in sweep.tag_json:
            tag = self._tag(record, sweep.placed, sweep.controls, inputs, refresh)
            admitted = admission_digest(self.settings.policy, sweep.placed, record.outcome)
            tag = codec.changed(tag, own_cpus=sweep.own_cpus, admitted=admitted)
            sweep.tag_json[refresh] = codec.dumps_without(tag, "decision_id", "input_mib")
        # A job that can get no learned value has no bearing on its relatives.
        relatives = record.context.relatives if record.context else None
        return codec.with_fields(
            sweep.tag_json[refresh], decision_id=record.id, input_mib=inputs.input_mib, relatives=relatives
        )

    def _tag(
        self, record: DecisionRecord, request: Request, controls: Controls, inputs: DecisionInputs, refresh: bool
    ) -> Tag:
        knowledge = inputs.knowledge or inputs.earlier
        estimates = [knowledge and knowledge.on(name) for name in possible_server_types(self.site, request.placement)]
        hot_wanted = any(not estimate or estimate.hot_runs < HOT_RUNS_WANTED for estimate in estimates)
        hot_wanted |= refresh
        tells_memory = request.traits.tells_reservation and record.outcome.granted.memory_mib
        return Tag(
            decision_id=record.id,
            uid=record.uid,
            signature=record.signature,
            requested=record.requested,
            granted=record.outcome.granted,
            controls=controls,
            enforced=record.mode == "enforce",
            freezable=not (request.interactive or request.holds_licence or request.keeps_request),
            # A probe below its demand would give no true reading, and a window makes the kernel evict hot pages too.
            sample_hot=not record.barrier and (inputs.probe.kind == "fits" if inputs.probe else hot_wanted),
            expected_s=max((estimate.elapsed_s or 0 for estimate in estimates if estimate), default=0) or None,
            hot_mib=max((estimate.hot_mib or 0 for estimate in estimates if estimate), default=0) or None,
            input_mib=inputs.input_mib,
            amendable=bool(record.outcome.attempts or (record.context and record.context.resizable)),
            reruns=inputs.reruns,
            attempts=record.outcome.attempts,
            memory_per=request.notation.reservation.per if tells_memory else None,
        )

    rule, plans = process, match  # released names


def _own_record(record: DecisionRecord, inputs: DecisionInputs, relatives: Relatives) -> DecisionRecord:
    """The sweep's record, with what is this job's own."""
    context = record.context and codec.changed(record.context, input_mib=inputs.input_mib, relatives=relatives)
    return codec.changed(
        record, id=os.urandom(8).hex(), time=round(time.time(), 3), context=context, family=relatives.family
    )


def policy_name(rules: MergedRules, request: Request, identity: Identity) -> Optional[str]:
    """The digest of the name that the policy gives this kind of job, if it gives one."""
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
    """A job that was already rewritten stays where it is, and keeps its tag."""
    unchanged = Outcome(request.resources, notes=("already rewritten by jobfit",), ceiling_mib=tag.controls.ceiling_mib)
    record = replace(record, id=tag.decision_id, requested=request.resources, outcome=unchanged, **_placed(request))
    return SubmitResult(record, {}, True, tag.controls)


def _placed(request: Request) -> dict[str, Any]:
    """The fields of a decision's record that say where the job is."""
    placement = request.placement
    texts = {"queue": " ".join(placement.queues), "project": request.project, "qos": placement.qos}
    return {name: text[:200] if text else None for name, text in {**texts, "constraint": placement.constraint}.items()}


def _fill(template: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)


# Released names.
Desk = Pipeline
Ruling = SubmitResult
