"""Reads the bsub or bmod that the esub sends, fills in LSF's defaults, and writes the changes for LSF to take."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Optional, Union

from esub.lsf import adapter, placement
from esub.lsf.syntax import resreq as grammar
from esub.lsf.syntax.parm import COMMAND, RES_REQ, RESET, TIME_ESTIMATE, Value, format_parm, parse_parm, with_variables
from esub.policy.model import Actions, Reservation
from esub.request import Placement, Request
from esub.scheduler.messages import Job, SubmitResult, Update
from esub.settings import Settings
from jobcore import tag
from jobcore.records import DecisionRecord
from jobcore.resources import number
from jobcore.schedulers.traits import LSF
from jobcore.service.wire import Message, prefixed
from jobcore.site.cluster import Cluster, KnownQueue
from jobcore.site.model import Site

COMMENT = "jobfit="  # in a job's description, before the id of its decision

_OWN_SLOTS = "JOBFIT_SLOTS"  # `jobstarter --exports` shows the job that many, and unsets it
_NO_PROFILE = KnownQueue("")


def read_message(message: Message, settings: Settings, user: str) -> Union[Job, Update, Message]:
    """Return the submission or the update that the esub asks about, or the reply's fields if it is neither."""
    parm = parse_parm(message.get("parm", ""))
    if parm and adapter.is_submission(parm):
        return LsfSubmission(message, parm, settings.site)
    if adapter.is_update(parm) and settings.policy.minds_updates:
        return _read_bmod(message, parm, settings.site, user)
    return {}


def _read_bmod(message: Message, parm: Mapping[str, str], site: Site, user: str) -> Union[Update, Message]:
    """Return the update that a bmod makes, after first having the esub look the job up."""
    from esub.lsf import updates

    shown, job = message.get("job"), parm.get(COMMAND, "")
    if shown is None and "shows_jobs" in message and re.fullmatch(r"[1-9]\d*(\[[\d,:-]+\])?", job, re.A):
        return {"show": job}
    if shown and updates.owner_of(shown) not in (None, user):
        return {}  # LSF lets only its admins change another user's job
    return updates.read_update(parm, shown or "", site)


class LsfSubmission(Job):
    """A job as the esub sees it, inside the user's bsub."""

    def __init__(self, message: Message, parm: Mapping[str, str], site: Site) -> None:
        self._site, self._cluster = site, site.cluster(LSF.name)
        self._job = adapter.read_job(parm, site, message.get("cwd", ""), prefixed(message, "env."))
        self.request, self.at_terminal = self._job.request, "terminal" in message
        if self._cluster is None and "env.LSF_ENVDIR" in message and not self.request.keeps_request:
            reason = "jobfit finds no LSF command, and so cannot read LSF's limits"
            self.request = replace(self.request, keeps_request=reason)

    def fill_defaults(self, place: Placement, actions: Actions) -> bool:
        if self._cluster is None or not self._cluster.gives_defaults:
            return False
        filled = with_defaults(self._job, place, actions, self._site, self._cluster)
        if filled is self._job:
            return False
        self._job, self.request = filled, filled.request
        return True

    def write(self, result: SubmitResult, actions: Actions) -> Message:
        parm, changes = self._job.parm, self._changes(result, actions)
        if result.environment.get(tag.VARIABLE) and self._site.lsf.job_description and adapter.DESCRIPTION not in parm:
            changes[adapter.DESCRIPTION] = COMMENT + result.record.id
        if result.outcome.estimate_s:
            changes[TIME_ESTIMATE] = result.outcome.estimate_s
        listed, environment = parm.get(adapter.ENV_VARS), dict(result.environment)
        if environment.get(tag.VARIABLE) and (slots := _own_slots(self.request, result.record, actions)):
            environment[_OWN_SLOTS] = str(slots)
        if listed and (full := with_variables(listed, environment)) != listed:
            changes[adapter.ENV_VARS] = full
        return {"modify": format_parm(changes), "environment": format_parm(environment)}

    def _changes(self, result: SubmitResult, actions: Actions) -> dict[str, Value]:
        """Return what the modify file is to say of the job's amounts and its place."""
        job, cluster, outcome = self._job, self._cluster, result.outcome
        changes = adapter.modifications(job, outcome.granted)
        if result.placed is None:
            return changes
        requirement = "" if changes.get(RES_REQ) is RESET else str(changes.get(RES_REQ, job.resreq.text))
        if cluster and not cluster.unread and (mib := _least_host_mib(self.request, result.record, cluster, actions)):
            requirement = changes[RES_REQ] = grammar.with_least_host(requirement, mib, job.resreq.unit_mib).replace(
                '"', "'"
            )
        if not outcome.moves:
            return changes
        # In its new queue the job keeps the defaults by which it was sized.
        implied = {name: job.parm[name] if name == RES_REQ else int(job.parm[name]) for name in job.implied}
        moved = placement.modifications(self.request, result.placed, outcome.moves, requirement, ibm=self._site.lsf.ibm)
        return {**implied, **changes, **moved}


def _own_slots(request: Request, record: DecisionRecord, actions: Actions) -> Optional[int]:
    """Return the slots that the job would have without `cpus: predicted`, if it has or may get fewer."""
    outcome = record.outcome
    if not (actions.sizes_cpus and record.mode == "enforce" and outcome.granted.hosts == 1):
        return None
    learned = [change for change in outcome.changes if change.field == "cpus" and change.source]
    if request.notation.cpu_step > 1 or not (learned or (record.context and record.context.resizable)):
        return None
    own = number(learned[0].before if learned else outcome.granted.cpus) or 1
    if isinstance(actions.max_cpus, int):
        own = min(own, actions.max_cpus)
    return own if own > 1 else None


def _least_host_mib(request: Request, record: DecisionRecord, cluster: Cluster, actions: Actions) -> Optional[int]:
    """Return the memory that a lowered job's hosts must have to fit its request, or None if any host does.

    A job that the steward may lower later counts too, and so do the hosts of every queue, since bswitch can move it.
    """
    outcome = record.outcome
    learned = [change for change in outcome.changes if change.field == "reservation_mib" and change.source]
    if not (learned or (record.context and record.context.resizable)):
        return None
    own_mib = number(learned[0].before if learned else outcome.granted.reservation_mib)
    if own_mib is None or own_mib <= cluster.smallest_host_mib:
        return None
    cap = actions.max_memory_mib
    if isinstance(cap, int):
        own_mib = min(own_mib, cap)
    on_each = own_mib if outcome.granted.hosts == 1 else request.notation.reservation.each(own_mib, outcome.granted)
    return on_each if on_each > cluster.smallest_host_mib else None


def with_defaults(
    job: adapter.LsfJob, place: Placement, actions: Actions, site: Site, cluster: Cluster
) -> adapter.LsfJob:
    """Return the job with the tasks, the reservation and the span that LSF will give it in `place`."""
    profile = cluster.application(dict(place.options).get("app")) or _NO_PROFILE
    queues = [cluster.queues_by_name[name] for name in place.queues if name in cluster.queues_by_name]
    tasks = {_default_tasks(job, profile, queue) for queue in queues}
    merged = [[job.resreq, *(_default_requirement(job, each) for each in (profile, queue))] for queue in queues]
    memories = {_default_memory(requirements) for requirements in merged}
    if len(tasks) > 1 or len(memories) > 1:
        reason = job.request.keeps_request or "the queues in which it may land give it different defaults"
        return replace(job, request=replace(job.request, keeps_request=reason))
    if not queues:
        return job
    on_one_host = all(map(_is_held_to_one_host, merged))
    count, memory = tasks.pop(), memories.pop()
    if memory and _leaves_memory_to_lsf(actions):
        with_memory = _with_implied(job, site, count, memory, on_one_host=on_one_host)
        cap = actions.max_memory_mib
        if not isinstance(cap, int) or (number(with_memory.request.resources.reservation_mib) or 0) <= cap:
            return with_memory
    return _with_implied(job, site, count, None, on_one_host=on_one_host)


def _default_tasks(job: adapter.LsfJob, profile: KnownQueue, queue: KnownQueue) -> Optional[int]:
    """Return the tasks that the job gets by default, or None if it names its own or gets one."""
    default = profile.default_tasks or queue.default_tasks or 1
    return None if job.request.notation.cpus_stated or default == 1 else default


def _default_requirement(job: adapter.LsfJob, source: KnownQueue) -> grammar.ResReq:
    return grammar.parse_resreq(source.requirement, job.resreq.unit_mib)


def _default_memory(requirements: Sequence[grammar.ResReq]) -> Optional[grammar.Memory]:
    """Return the default reservation, or None if the job has its own. Each requirement overrides the later ones."""
    own, *defaults = requirements
    if own.memory or own.no_total:
        return None
    memory = next((each.memory for each in defaults if each.memory), None)
    return memory if memory and memory.mib else None


def _is_held_to_one_host(requirements: Sequence[grammar.ResReq]) -> bool:
    spans = (each for each in requirements if each.one_host or each.tile or each.other_span)
    return next((each.one_host for each in spans), False)


def _leaves_memory_to_lsf(actions: Actions) -> bool:
    """Return whether the policy has no word of its own on the reservation of a job that names none."""
    sets_memory = actions.default_memory_mib or actions.min_memory_mib or actions.memory_per_cpu_mib
    return not sets_memory and actions.keeps_limit and actions.reservation != Reservation.STRIP


def _with_implied(
    job: adapter.LsfJob, site: Site, tasks: Optional[int], memory: Optional[grammar.Memory], *, on_one_host: bool
) -> adapter.LsfJob:
    implied, own = {}, job.resreq
    if tasks:
        implied.update(dict.fromkeys((adapter.TASKS, adapter.MAX_TASKS), str(tasks)))
    if not (own.no_total or own.why_fixed):
        text = grammar.with_default_memory(own, memory) if memory else own.text
        if on_one_host and not own.one_host and (tasks or job.request.resources.hosts != 1):
            text = grammar.with_span(text, "hosts=1")
        if text != own.text:
            implied[RES_REQ] = text
    return adapter.with_implied(job, implied, site) if implied else job
