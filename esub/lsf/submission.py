"""Reads the bsub or bmod that the esub sends, and writes the files in which LSF takes changes to a job."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional, Union

from esub.lsf import adapter, defaults, placement
from esub.lsf.syntax.parm import COMMAND, RES_REQ, RESET, Value, format_parm, parse_parm, with_variables
from esub.lsf.syntax.resreq import with_least_host
from esub.policy.model import Actions
from esub.request import Placement, Request
from esub.scheduler.messages import Job, SubmitResult, Update
from esub.settings import Settings
from jobcore import tag
from jobcore.records import DecisionRecord
from jobcore.resources import number
from jobcore.schedulers.traits import LSF
from jobcore.service.wire import Message, prefixed
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site

COMMENT = "jobfit="  # in a job's description, before the id of its decision


def read_message(message: Message, settings: Settings, user: str) -> Union[Job, Update, Message]:
    """Return the submission or the update that the esub asks about, or the reply's fields if it is neither."""
    parm = parse_parm(message.get("parm", ""))
    if adapter.is_update(parm) and settings.policy.minds_updates:
        return _read_bmod(message, parm, settings.site, user)
    if not parm or not adapter.is_submission(parm):
        return {}
    return LsfSubmission(message, parm, settings.site)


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
        filled = defaults.with_defaults(self._job, place, actions, self._site, self._cluster)
        if filled is self._job:
            return False
        self._job, self.request = filled, filled.request
        return True

    def write(self, result: SubmitResult, actions: Actions) -> Message:
        parm, changes = self._job.parm, self._changes(result, actions)
        if result.environment.get(tag.VARIABLE) and self._site.lsf.job_description and adapter.DESCRIPTION not in parm:
            changes[adapter.DESCRIPTION] = COMMENT + result.record.id
        listed = parm.get(adapter.ENV_VARS)
        if listed and (full := with_variables(listed, result.environment)) != listed:
            changes[adapter.ENV_VARS] = full
        return {"modify": format_parm(changes), "environment": format_parm(result.environment)}

    def _changes(self, result: SubmitResult, actions: Actions) -> dict[str, Value]:
        """Return what the modify file is to say of the job's amounts and its place."""
        job, cluster, outcome = self._job, self._cluster, result.outcome
        changes = adapter.modifications(job, outcome.granted)
        if result.placed is None:
            return changes
        requirement = "" if changes.get(RES_REQ) is RESET else str(changes.get(RES_REQ, job.resreq.text))
        if cluster and not cluster.unread and (mib := _least_host_mib(self.request, result.record, cluster, actions)):
            requirement = changes[RES_REQ] = with_least_host(requirement, mib, job.resreq.unit_mib).replace('"', "'")
        if not outcome.moves:
            return changes
        # In its new queue the job keeps the defaults by which it was sized.
        implied = {name: job.parm[name] if name == RES_REQ else int(job.parm[name]) for name in job.implied}
        moved = placement.modifications(self.request, result.placed, outcome.moves, requirement, ibm=self._site.lsf.ibm)
        return {**implied, **changes, **moved}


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
