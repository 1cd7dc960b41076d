"""Joins queued jobs to their decisions, and decides on them again through the same code."""

from __future__ import annotations

import functools
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Optional

from cachetools import LRUCache, TTLCache

from esub.decision import decide, recorded
from esub.decision.inputs import DecisionInputs, History, build_inputs
from esub.policy.matching import MergedRules
from esub.request import Request
from esub.scheduler.queue import Queue, Queued
from esub.signature.identify import Identity
from jobcache.notation import MemoryBasis
from jobcache.records import DecisionContext, DecisionRecord, Outcome
from jobcache.resources import ABSENT, Resources, number
from jobcache.schedulers import Traits, traits_of
from jobcache.shared_fs import ledger, snapshot
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcache.site import Site
from jobcache.site.paths import Places

MAX_AMENDMENTS = 1000
_SHOWN_LIMIT = 0.05  # bjobs rounds it


@dataclass(frozen=True)
class Case:
    """A decision that the steward may amend."""

    record: DecisionRecord
    grounds: DecisionContext
    plan: MergedRules
    site: Site
    shadowed: bool = False  # the policy no longer enforces the rule that lowered it

    @property
    def share(self) -> MemoryBasis:
        """How its reservation is written, in the form that `Queue` takes."""
        per, hosts = self.grounds.per, number(self.record.outcome.granted.hosts)
        return MemoryBasis(per, hosts if per == "host" and hosts else self.grounds.count, self.grounds.step_mib)

    @property
    def first_ledger(self) -> Ledger:
        """The ledger of a decision that has not been amended yet."""
        return Ledger(ledger.VERSION, (number(self.record.outcome.granted.reservation_mib) or 0,))

    @functools.cached_property
    def _job(self) -> tuple[Request, Identity]:
        return recorded.restore(self.record, self.site, self.grounds)

    def decide(self, known: DecisionInputs) -> Outcome:
        """What a submission of the same job would get now. Only the history in `known` counts."""
        request, identity = self._job
        history = History(known.knowledge, lambda: known.imported, known.swap_lack)
        inputs = build_inputs(request, identity, self.plan.actions, history, now=time.time())
        return decide(request, self.plan, self.site, inputs).outcome

    def own(self) -> Outcome:
        """What the policy makes of the user's request with no learned value."""
        return self.decide(DecisionInputs())

    @property
    def traits(self) -> Traits:
        return traits_of(self.record.scheduler)

    def with_reservation(self, mib: int) -> Resources:
        """The granted resources with another reservation, where 0 means none."""
        return replace(self.record.outcome.granted, reservation_mib=mib or ABSENT)

    def as_granted(self, job: Queued) -> Queued:
        """The job with the CPUs that its totals were worked out for. Slurm rounds a started job's up to whole cores."""
        return replace(job, cpus=number(self.record.outcome.granted.cpus) or job.cpus)

    def ever_given_mib(self, entries: Ledger) -> tuple[int, ...]:
        """Every reservation that jobfit has given to a job of this decision."""
        changes = (entry.reservation_mib for entry in entries.amendments if entry.kind != ledger.EXTENDED)
        return (*self.first_ledger.ours, *changes)

    def has_granted_limit(self, job: Queued) -> bool:
        """Whether the job's memory limit is still what the decision made it. True where it made it no number."""
        granted = self.record.outcome.granted
        basis = self._job[0].form.limit
        parts = (basis and basis.parts(replace(granted, cpus=number(granted.cpus) or job.cpus))) or 1
        limit = number(granted.limit_mib)
        return limit is None or abs((job.limit_mib or 0) * parts - limit) <= _SHOWN_LIMIT * limit

    def present_mib(self, queue: Queue, job: Queued, entries: Ledger) -> Optional[int]:
        """The job's reservation, or None if its owner has changed that or anything else that bears on it."""
        granted, mib = self.record.outcome.granted, queue.reservation_mib(job, self.share)
        queues = (self.record.queue or "").split()
        unchanged = (
            job.uid == self.record.uid
            and job.cpus == (number(granted.cpus) or job.cpus)
            and (self.grounds.per != "host" or job.hosts in (None, granted.hosts))
            and (not queues or set(job.queue.split()) <= set(queues))
            and job.walltime_s in (number(granted.walltime_s) or job.walltime_s, *dict(self.record.outcome.attempts))
            and self.has_granted_limit(job)
        )
        return mib if unchanged and mib in entries.ours and mib not in entries.foreign else None


def amended(entries: Ledger, amendment: Amendment) -> Ledger:
    """Add an amendment. Only old resizes are dropped, since each of the others decides what becomes of a job."""
    dropped = set([entry for entry in entries.amendments if entry.kind == ledger.RESIZED][:-MAX_AMENDMENTS])
    return replace(entries, amendments=(*(entry for entry in entries.amendments if entry not in dropped), amendment))


class Decisions:
    """Finds decisions in the snapshot, which has each user's latest 10,000."""

    def __init__(self, places: Places) -> None:
        self._snapshot = places.snapshot
        self._found: LRUCache[tuple[int, str], DecisionRecord] = LRUCache(100_000)
        self._sought: TTLCache[tuple[int, str], bool] = TTLCache(1_000_000, ttl=3600)

    def find(self, uid: int, ids: Collection[str]) -> dict[str, DecisionRecord]:
        """Those of these decisions that are this user's, by id."""
        found = {name: self._found[uid, name] for name in ids if (uid, name) in self._found}
        wanted = set(ids) - found.keys()
        # One that was not there before can only have come since.
        most_pages = 5 if all((uid, name) in self._sought for name in wanted) else None
        for page in snapshot.pages(self._snapshot, uid, "decisions")[:most_pages] if wanted else ():
            for record in snapshot.decisions_on(page, wanted):
                found[record.id] = self._found[uid, record.id] = record
            wanted -= found.keys()
            if not wanted:
                break
        if most_pages is None:
            self._sought.update({(uid, name): True for name in wanted})
        return found
