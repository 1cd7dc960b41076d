"""Counts what a job's queue or application profile gives it, where it names none, as part of its request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Optional

from esub.lsf import adapter
from esub.lsf.syntax import resreq as grammar
from esub.lsf.syntax.parm import RES_REQ
from esub.policy.model import Actions, Reservation
from esub.request import Placement
from jobcore.resources import number
from jobcore.site.cluster import Cluster, KnownQueue
from jobcore.site.model import Site

_NO_PROFILE = KnownQueue("")


def with_defaults(
    job: adapter.LsfJob, place: Placement, actions: Actions, site: Site, cluster: Cluster
) -> adapter.LsfJob:
    """Return the job with the tasks, the reservation and the span that LSF will give it in `place`."""
    profile = cluster.application(dict(place.options).get("app")) or _NO_PROFILE
    queues = [cluster.queues_by_name[name] for name in place.queues if name in cluster.queues_by_name]
    tasks = {_tasks(job, profile, queue) for queue in queues}
    merged = [[job.resreq, *(_requirement(job, each) for each in (profile, queue))] for queue in queues]
    memories = {_memory(requirements) for requirements in merged}
    if len(tasks) > 1 or len(memories) > 1:
        reason = job.request.keeps_request or "the queues in which it may land give it different defaults"
        return replace(job, request=replace(job.request, keeps_request=reason))
    if not queues:
        return job
    on_one_host = all(map(_is_held_to_one_host, merged))
    count, memory = tasks.pop(), memories.pop()
    if memory and _leaves_memory_to_lsf(actions):
        with_memory = _with(job, site, count, memory, on_one_host=on_one_host)
        cap = actions.max_memory_mib
        if not isinstance(cap, int) or (number(with_memory.request.resources.reservation_mib) or 0) <= cap:
            return with_memory
    return _with(job, site, count, None, on_one_host=on_one_host)


def _tasks(job: adapter.LsfJob, profile: KnownQueue, queue: KnownQueue) -> Optional[int]:
    """Return the tasks that the job gets by default, or None if it names its own or gets one."""
    default = profile.default_tasks or queue.default_tasks or 1
    return None if job.request.notation.cpus_stated or default == 1 else default


def _requirement(job: adapter.LsfJob, source: KnownQueue) -> grammar.ResReq:
    return grammar.parse_resreq(source.requirement, job.resreq.unit_mib)


def _memory(requirements: Sequence[grammar.ResReq]) -> Optional[grammar.Memory]:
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


def _with(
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
