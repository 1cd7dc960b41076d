"""Reads what the planners need: the jobs as the scheduler shows them, their decisions, and what was done to them."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional

from esub.policy.matching import Matcher, MatchResult
from esub.scheduler.queue import Queue, Queued
from esub.settings import Settings
from jobcache.shared_fs import following, ledger
from jobcache.shared_fs.decisions import Decisions
from jobcache.shared_fs.following import Followed
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.records import DecisionContext, DecisionRecord
from jobcore.site.paths import Places
from jobfit.steward.managed_job import ManagedJob


@dataclass(frozen=True)
class Seen:
    """Some jobs of one decision at one moment, with its ledger."""

    managed: ManagedJob
    jobs: Sequence[Queued]
    entries: Ledger
    now: float
    followed: Mapping[str, Followed] = field(default_factory=dict)  # by job id, for those changed while they ran

    def entries_of(self, job: Queued) -> Ledger:
        """Return the ledger, plus the reservations that this job was given while it ran. Never write the result."""
        record = self.followed.get(job.job_id)
        if record is None or record.left_alone:
            return self.entries
        given = (Amendment(record.started, ledger.RESIZED, mib, "", job.job_id) for mib in record.given_mibs)
        ours, amendments = (*self.entries.ours, *record.given_mibs), (*self.entries.amendments, *given)
        return replace(self.entries, ours=ours, amendments=amendments)


def now() -> float:
    """Return the present time, rounded as records store it."""
    return round(time.time(), 3)


def look(queue: Queue, job_id: str, uid: Optional[int], decision_id: str) -> list[Queued]:
    """Return one job, or an array's elements, as they are now, if they are this user's and this decision's.

    An unmarked job is taken to be the decision's, since the caller has that from a ledger, a sidecar or a match.
    """
    owned = (job for job in queue.look(job_id) if uid in (None, job.uid) and job.decision_id in (decision_id, ""))
    return [replace(job, decision_id=decision_id) for job in owned]


def managed_job_of(
    record: DecisionRecord, context: DecisionContext, settings: Settings, matcher: Matcher
) -> ManagedJob:
    """Join a decision to what the policy now says of the rules that it matched."""
    policy, rules = settings.policy, matcher.result_of(context.rules).enforced
    modes = {policy.mode, *(rule.mode for rule in policy.rules if rule.name in context.rules)}
    shadowed = not rules.actions.learns and bool(modes & {"shadow", "off"})
    return ManagedJob(record, context, rules, settings.site, matcher, shadowed)


class Observer:
    """Reads the queue and the shared filesystem, and changes neither."""

    def __init__(self, places: Places, queue: Queue, settings: Settings) -> None:
        self.places, self.queue, self.settings = places, queue, settings
        self._matcher, self._decisions = Matcher(settings.policy), Decisions(places)

    def use(self, settings: Settings) -> None:
        """Use these settings from now on."""
        if settings.policy is not self.settings.policy:
            self._matcher = Matcher(settings.policy)
        self.settings = settings

    def managed_jobs(self, uid: int, decision_ids: Collection[str]) -> list[ManagedJob]:
        """Return the jobs of these decisions, for each decision that is this user's and could give a learned value."""
        records = self._decisions.find(uid, decision_ids).values()
        return [
            managed_job_of(record, record.context, self.settings, self._matcher) for record in records if record.context
        ]

    def decisions(self, uid: int, decision_ids: Collection[str]) -> dict[str, DecisionRecord]:
        """Return those of these decisions that are this user's and have been published, by id."""
        return self._decisions.find(uid, decision_ids)

    def rules_now(self, names: tuple[str, ...]) -> MatchResult:
        return self._matcher.result_of(names)

    def has_decision(self, job: Queued) -> bool:
        """Return whether the collector has published the job's decision."""
        return bool(self._decisions.find(job.uid, [job.decision_id]))

    def observe(self, managed: ManagedJob, jobs: Sequence[Queued]) -> Seen:
        """Read what has been done to these jobs of one decision."""
        entries, followed = managed.ledger_from(ledger.read(self.places, managed.record.id)), {}
        if managed.context.resizable and self.places.following.exists():
            # Only a job with a reservation that its decision never had can have been changed while it ran.
            ours = set(entries.ours)
            for job in jobs:
                is_strange = self.queue.reservation_mib(job, managed.memory_basis) not in ours
                if is_strange and (record := following.read(self.places, managed.record.id, job.job_id)):
                    followed[job.job_id] = record
        return Seen(managed, jobs, entries, now(), followed)

    def look(self, managed: ManagedJob, job_id: str) -> Seen:
        """Observe one job or array afresh."""
        return self.observe(managed, look(self.queue, job_id, managed.record.uid, managed.record.id))
