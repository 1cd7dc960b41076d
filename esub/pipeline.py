"""Takes a request through everything around the pure decision: signature, rules, look-up, record and tag."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision import decide, probe, walltime
from esub.decision.learned import DecisionInputs, possible_server_types, unfit_shape
from esub.decision.probe import Probe
from esub.policy.matching import Matcher, MatchResult, MergedRules
from esub.request import Request, Submitter
from esub.settings import Settings
from esub.signature import imported
from esub.signature.identify import OPEN_ENDED, Identity, digest
from jobcache import tag as tags
from jobcache.learning.r_predict import MIN_RUNS, Knowledge
from jobcache.records import DecisionContext, DecisionRecord, Outcome
from jobcache.resources import UNKNOWN, WORDS, describe
from jobcache.tag import Controls, Tag

OPT_OUT, OWN_NAME = "JOBFIT_OPT_OUT", "JOBFIT_SIGNATURE"
HOT_RUNS_WANTED = 5
HOT_REFRESH_ONE_IN = 16
Lookup = Callable[[int, str], Optional[Knowledge]]


@dataclass(frozen=True)
class Processed:
    record: DecisionRecord
    environment: Mapping[str, str]  # to add to the job's
    repeat: bool = False  # the request was already rewritten, and keeps its tag
    controls: Controls = Controls()

    @property
    def outcome(self) -> Outcome:
        return self.record.outcome


class Pipeline:
    """With no key it makes no tag, so the job is measured but teaches nothing."""

    def __init__(
        self,
        settings: Settings,
        key: Optional[bytes] = None,
        lookup: Optional[Lookup] = None,
        swap_lack: Callable[[str], Optional[str]] = DecisionInputs.swap_lack,
        tag_keys: Sequence[bytes] = (),
    ) -> None:
        """The first of `tag_keys` seals tags, and any of them opens one. With none, `key` does both."""
        self.tag_keys = tag_keys
        self.settings, self.site = settings, settings.site
        self.key, self._lookup, self._swap_lack = key, lookup, swap_lack
        self._matcher = Matcher(settings.policy)
        enforced = (rule for rule in settings.policy.rules if (rule.mode or settings.policy.mode) != "off")
        self.plans_walltimes = any(rule.actions.walltime == "planned" for rule in enforced)
        self.enforces = any((rule.mode or settings.policy.mode) == "enforce" for rule in settings.policy.rules)
        self.requeues = any(rule.actions.requeue for rule in settings.policy.rules)

    def rule(self, request: Request, submitter: Submitter, identity: Identity, *, dry: bool = False) -> Processed:
        environment = dict(request.work.environment)
        plans = self.plans(request, submitter, identity)
        sealed, keys = environment.get(tags.VARIABLE), self.tag_keys or ([self.key] if self.key else [])
        inherited = Tag.open_with_any(sealed, keys, submitter.uid) if sealed else None
        signature, named = self._signature(request, identity, plans, environment.get(OWN_NAME), inherited)
        lookup = self._lookup if plans.mode != "off" else None
        known = DecisionInputs(
            knowledge=lookup(submitter.uid, signature) if lookup else None,
            floor_mib=identity.floor_mib,
            unlearnable=identity.unlearnable if not named or identity.unlearnable in OPEN_ENDED else None,
            opted_out=identity.opted_out or environment.get(OPT_OUT, "").lower() not in ("", "0", "no", "false"),
            probe=None if inherited else Probe.parse(environment.get(probe.VARIABLE, "")),
            swap_lack=self._swap_lack,
            draw=random.random(),
            input_mib=identity.input_mib,
            now=time.time(),
            starts_steps=identity.starts_steps,
        )
        if lookup and not known.unlearnable and not _has_enough(known.knowledge):
            kinds = imported.of_submission(request.work, identity, identity.own_name or environment.get(OWN_NAME))
            if stand_in := next(filter(None, (lookup(submitter.uid, self._sign(kind)) for kind in kinds)), None):
                known = replace(known, imported=stand_in)
        barrier = _barrier(request, plans.enforced, known)
        # A job that submits others passes the variable on, but does not speak for them.
        said = identity.rerun or (None if inherited else environment.get(walltime.VARIABLE))
        if (plans.shadow or plans.enforced).actions.walltime == "planned":
            known = _with_reruns(known, request, said, barrier)
        learns = plans.enforced.actions.learns and not barrier and not known.probe
        control = learns and not dry and random.random() < (plans.enforced.actions.control_share or 0)
        decision = decide(request, plans.enforced, self.site, replace(known, held_back=True) if control else known)
        shadow = (
            decide(request, plans.shadow or plans.enforced, self.site, known).outcome
            if plans.shadow or control
            else None
        )
        controls = decision.controls if plans.mode == "enforce" else Controls()  # in shadow mode it is only measured
        outcome = decision.outcome if controls is decision.controls else replace(decision.outcome, ceiling_mib=None)
        repeat = inherited if inherited and _is_repeat(inherited, signature, request) and not outcome.rejected else None
        if repeat:
            note = "already rewritten by jobfit"
            outcome = Outcome(request.resources, notes=(note,), ceiling_mib=repeat.controls.ceiling_mib)
        record = DecisionRecord(
            id=repeat.decision_id if repeat else os.urandom(8).hex(),
            time=round(time.time(), 3),
            uid=submitter.uid,
            scheduler=request.scheduler,
            signature=signature,
            label=identity.label,
            mode=plans.mode,
            policy=self.settings.policy.version,
            requested=request.resources,
            outcome=outcome,
            shadow=shadow if shadow and shadow != decision.outcome else None,
            queue=" ".join(request.placement.queues)[:200] or None,
            project=request.project and request.project[:200],
            control=control,
            barrier=barrier,
            grounds=None if barrier else _grounds(request, plans, known, said, resizable=learns and not control),
        )
        if repeat or outcome.rejected:
            return Processed(record, {}, repeat=bool(repeat), controls=repeat.controls if repeat else Controls())
        values = {"decision": record.id, "user": submitter.name}
        added = {name: _fill(template, values) for name, template in plans.enforced.environment.items()}
        if self.key and plans.mode != "off":
            added[tags.VARIABLE] = self._tag(record, request, controls, known).seal(keys[0])
        elif sealed:
            added[tags.VARIABLE] = ""  # or the job would run under its parent's
        return Processed(record, added, controls=controls)

    def notice(self, ruling: Processed) -> str:
        """One line for a user at a terminal."""
        asked, granted = ruling.record.requested, ruling.outcome.granted
        if not self.settings.policy.notices or not ruling.outcome.changes:
            return ""
        changes = (
            f"{WORDS[field]} {describe(field, getattr(asked, field))} -> {describe(field, getattr(granted, field))}"
            for field in dict.fromkeys(change.field for change in ruling.outcome.changes)
        )
        return f"jobfit: {', '.join(changes)}" + (f" (jobfit why {ruling.record.id})" if self.key else "")

    def plans(self, request: Request, submitter: Submitter, identity: Identity) -> MatchResult:
        facts = {
            "user": (submitter.name,),
            "group": submitter.groups,
            "queue": request.placement.queues,
            "project": (request.project,) if request.project else (),
            "name": (request.work.name,),
            "command": (*identity.programs, *identity.commands),
            "scheduler": (request.scheduler,),
        }
        return self._matcher.plans(facts, request.interactive)

    def _signature(
        self,
        request: Request,
        identity: Identity,
        plans: MatchResult,
        variable: Optional[str],
        inherited: Optional[Tag],
    ) -> tuple[str, bool]:
        """The signature, and whether the user or the policy named it."""
        if identity.own_name:
            return self._sign(digest("user", identity.own_name)), True
        if variable:
            signature = self._sign(digest("user", variable))
            # A job that submits others passes the variable on, but they are not of its kind.
            if not inherited or inherited.signature != signature or _is_repeat(inherited, signature, request):
                return signature, True
        if name := policy_name(plans.shadow or plans.enforced, request, identity):
            return self._sign(name), True
        return self._sign(identity.digest), False

    def _sign(self, text: str) -> str:
        return imported.sign(text, self.key)

    def _tag(self, record: DecisionRecord, request: Request, controls: Controls, known: DecisionInputs) -> Tag:
        knowledge = known.knowledge
        estimates = [knowledge and knowledge.on(name) for name in possible_server_types(self.site, request.placement)]
        hot_wanted = any(not estimate or estimate.hot_runs < HOT_RUNS_WANTED for estimate in estimates)
        hot_wanted |= int(record.id, 16) % HOT_REFRESH_ONE_IN == 0
        learnable = not (known.unlearnable or request.interactive or request.keeps_request)
        on_slurm = request.scheduler == "slurm"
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
            sample_hot=learnable and (known.probe.kind == "fits" if known.probe else hot_wanted),
            expected_s=max((estimate.elapsed_s or 0 for estimate in estimates if estimate), default=0) or None,
            hot_mib=max((estimate.hot_mib or 0 for estimate in estimates if estimate), default=0) or None,
            input_mib=known.input_mib,
            amendable=bool(record.outcome.attempts or (record.grounds and record.grounds.resizable)),
            reruns=known.reruns,
            attempts=record.outcome.attempts,
            memory_per=request.form.reservation.per if on_slurm and record.outcome.granted.memory_mib else None,
        )


def policy_name(plan: MergedRules, request: Request, identity: Identity) -> Optional[str]:
    """The digest of the name that the policy gives this kind of job, if it gives one."""
    if not plan.actions.signature:
        return None
    values = {
        "name": request.work.name,
        "program": identity.label,
        "project": request.project or "",
        "queue": " ".join(request.placement.queues),
    }
    return digest("policy", _fill(plan.actions.signature, values))


def _has_enough(knowledge: Optional[Knowledge]) -> bool:
    return bool(knowledge and knowledge.estimates and all(e.runs >= MIN_RUNS for e in knowledge.estimates))


def _barrier(request: Request, plan: MergedRules, known: DecisionInputs) -> Optional[str]:
    if known.opted_out and plan.actions.allow_opt_out is not False:
        return "the job opted out"
    fixed = request.keeps_request or request.not_understood or request.form.why_fixed("reservation_mib")
    return fixed or unfit_shape(request) or known.unlearnable


def _with_reruns(
    known: DecisionInputs, request: Request, said: Optional[str], barrier: Optional[str]
) -> DecisionInputs:
    if barrier or known.probe or request.rerunnable is False:
        return replace(known, no_reruns=barrier or "the job must not be requeued")
    try:
        return replace(known, reruns=walltime.parse(said or ("yes" if request.rerunnable else "no")))
    except ValueError as error:
        return replace(known, no_reruns=f"its `rerun` cannot be read: {error}")


def _grounds(
    request: Request, plans: MatchResult, known: DecisionInputs, said: Optional[str], *, resizable: bool
) -> DecisionContext:
    share, placement = request.form.reservation, request.placement
    return DecisionContext(
        *(plans.matched, share.per, share.count, share.step_mib, placement.hosts[:64], placement.features[:64]),
        *(known.floor_mib, known.input_mib, known.imported.signature if known.imported else None),
        resizable=resizable and request.resources.reservation_mib is not UNKNOWN,
        may_requeue=_may_requeue(request, plans.enforced, said),
        starts_steps=known.starts_steps,
        cpu_step=request.form.cpu_step,
        cpus_stated=request.form.cpus_stated,
    )


def _may_requeue(request: Request, plan: MergedRules, said: Optional[str]) -> bool:
    """`said` is the job's `#JOBFIT rerun`. A scheduler's default is nobody's consent."""
    refused = request.rerunnable is False or plan.actions.requeue is False or (said or "").lower() in walltime.NO
    return bool(said or request.rerunnable or plan.actions.requeue) and request.keeps_output and not refused


def _is_repeat(tag: Tag, signature: str, request: Request) -> bool:
    rewritten = tag.granted != tag.requested
    same = (
        tag.granted.to_json() == request.resources.to_json() and tag.granted.memory_mib == request.resources.memory_mib
    )
    return rewritten and tag.signature == signature and same


def _fill(template: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)


# Released names.
Desk = Pipeline
Ruling = Processed
