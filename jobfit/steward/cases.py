"""A decision that the steward may amend, and how it is decided on again through the same code."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, replace
from typing import Optional, Union

from esub.decision import recorded
from esub.decision.decide import decide
from esub.decision.inputs import DecisionInputs, History, build_inputs
from esub.policy.matching import Matcher, MergedRules
from esub.policy.model import Cpus
from esub.request import Request
from esub.scheduler.queue import Queue, Queued
from esub.signature.identify import Identity
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.notation import MemoryBasis
from jobcore.records import DecisionContext, DecisionRecord, Outcome
from jobcore.resources import ABSENT, Amount, Resources, number
from jobcore.schedulers.traits import Traits, traits_of
from jobcore.site.model import Site

MAX_AMENDMENTS = 1000
_SAME_NEED = 1.1
_SHOWN_LIMIT = 0.05  # bjobs rounds it


@dataclass(frozen=True)
class Case:
    """A decision that the steward may amend."""

    record: DecisionRecord
    context: DecisionContext
    plan: MergedRules
    site: Site
    matcher: Matcher  # of the whole policy
    shadowed: bool = False  # the policy no longer enforces the rule that lowered it

    @property
    def share(self) -> MemoryBasis:
        """How its reservation is written, in the form that `Queue` takes."""
        per, hosts = self.context.per, number(self.record.outcome.granted.hosts)
        return MemoryBasis(per, hosts if per == "host" and hosts else self.context.count, self.context.step_mib)

    @property
    def first_ledger(self) -> Ledger:
        """The ledger of a decision that has not been amended yet."""
        return Ledger(ledger.VERSION, (number(self.record.outcome.granted.reservation_mib) or 0,))

    def ledger_from(self, read: Optional[Ledger]) -> Ledger:
        """Return the decision's ledger, given what was read of it. That has no values until the steward has written."""
        if read is None:
            return self.first_ledger
        return read if read.ours else replace(read, ours=self.first_ledger.ours)

    @functools.cached_property
    def _job(self) -> tuple[Request, Identity]:
        return recorded.restore(self.record, self.site, self.context)

    @property
    def request(self) -> Request:
        return self._job[0]

    def inputs(self, history: History) -> DecisionInputs:
        """What a decision on the job would know now."""
        return build_inputs(*self._job, self.plan.actions, history, now=time.time())

    def decide(self, known: Union[History, DecisionInputs], cpus: Optional[int] = None) -> Outcome:
        """What a submission of the same job would get now, or one that asks for `cpus` and keeps them.

        Its reservation covers the whole job, and not only the first attempt of a plan.
        """
        (request, identity), plan = self._job, self.plan
        if cpus is not None:
            asked, stated = replace(request.resources, cpus=cpus), replace(request.notation, cpus_stated=True)
            request = replace(request, resources=asked, notation=stated)
            plan = replace(plan, actions=replace(plan.actions, cpus=Cpus.KEEP))
        inputs = build_inputs(request, identity, plan.actions, as_history(known), now=time.time())
        return decide(request, plan, self.site, replace(inputs, by_phase=False)).outcome

    def keeps_phases(self, history: History) -> bool:
        """Whether its attempts have their own memory, and nothing that was learned since speaks against that."""
        then = self.record.outcome.attempt_mib
        plans = [each.walltime for each in history.knowledge.estimates if each.walltime] if history.knowledge else []
        if not (then and plans):
            return False
        inputs = replace(self.inputs(history), reruns=plans[0].reruns)  # its consent is not recorded, but it gave one
        now = decide(self.request, self.plan, self.site, inputs).outcome.attempt_mib
        return bool(now) and not self.shadowed and now[-1] <= _SAME_NEED * then[-1]

    def own(self) -> Outcome:
        """What the policy makes of the user's request with no learned value."""
        return self._own

    @functools.cached_property
    def _own(self) -> Outcome:
        return self.decide(History())

    @property
    def traits(self) -> Traits:
        return traits_of(self.record.scheduler)

    @property
    def granted_cpus(self) -> int:
        """0 where their number is open."""
        return number(self.record.outcome.granted.cpus) or 0

    @property
    def own_cpus(self) -> int:
        """What it would have been granted without `cpus: predicted`, so within the policy's cap."""
        taken = [change for change in self.record.outcome.changes if change.field == "cpus" and change.source]
        if not taken:
            return self.granted_cpus
        return max(self.granted_cpus, min(number(taken[0].before) or 0, number(self.own().granted.cpus) or 0))

    @property
    def memory_follows_cpus(self) -> bool:
        """Whether its reservation or its limit is written for each CPU or task."""
        return self.context.per == "cpus" or self._has_limit_per_cpu

    @property
    def _has_limit_per_cpu(self) -> bool:
        basis = self._job[0].notation.limit
        return basis is not None and basis.per == "cpus"

    def limit_at(self, cpus: int) -> Amount:
        """The limit that jobfit gives the job with these CPUs. One for each task is rounded up to divide evenly."""
        granted, basis = self.record.outcome.granted, self._job[0].notation.limit
        if not (basis and self._has_limit_per_cpu) or self.granted_cpus in (0, cpus):
            return granted.limit_mib
        limit = self.own().granted.limit_mib if self.plan.actions.keeps_limit else granted.limit_mib
        return basis.fit(limit, replace(granted, cpus=cpus)) if isinstance(limit, int) else limit

    def resources(self, cpus: int, mib: int) -> Resources:
        """The granted resources with other CPUs, and with another reservation, where 0 means none."""
        if not self.granted_cpus or cpus == self.granted_cpus:
            return self.with_reservation(mib)
        return replace(self.with_reservation(mib), cpus=cpus, limit_mib=self.limit_at(cpus))

    def with_reservation(self, mib: int) -> Resources:
        """The granted resources with another reservation, where 0 means none."""
        return replace(self.record.outcome.granted, reservation_mib=mib or ABSENT)

    def asked_cpus(self, job: Queued) -> int:
        """The CPUs that the job asks for now. Slurm rounds a started job's total up to whole cores."""
        return job.cpus_per_task * self._job[0].notation.cpu_step if job.cpus_per_task else job.cpus

    def as_granted(self, job: Queued, entries: Optional[Ledger] = None) -> Queued:
        """The job with the CPUs that its totals were worked out for: the decision's, or those of an amendment."""
        cpus, basis = self.asked_cpus(job), self._job[0].notation.limit
        if not (entries and cpus in self.ever_given_cpus(entries)):
            cpus = self.granted_cpus or job.cpus
        return replace(job, cpus=cpus, limit_per_host=basis is not None and basis.per == "host")

    def our_cpus(self, entries: Ledger) -> set[int]:
        """The numbers of CPUs that only jobfit can have given to a waiting job."""
        return set(entries.our_cpus or [self.granted_cpus]) - set(entries.foreign_cpus)

    def ever_given_cpus(self, entries: Ledger) -> set[int]:
        """Every number of CPUs that jobfit has given to a job of this decision."""
        return {self.granted_cpus, *entries.our_cpus, *(entry.cpus for entry in entries.amendments)} - {0}

    def as_ever_given(self, entries: Ledger) -> Ledger:
        """The ledger for a job that has started, which it may have done under any value that its decision has had."""
        cpus = tuple(self.ever_given_cpus(entries))
        return replace(entries, ours=self.ever_given_mib(entries), foreign=(), our_cpus=cpus, foreign_cpus=())

    def ever_given_mib(self, entries: Ledger) -> tuple[int, ...]:
        """Every reservation that jobfit has given to a job of this decision."""
        changes = (entry for entry in entries.amendments if entry.kind != ledger.EXTENDED and not entry.cpus_only)
        attempts = (entry.reservation_mib for entry in entries.amendments if entry.kind == ledger.EXTENDED)
        return (*self.first_ledger.ours, *(entry.reservation_mib for entry in changes), *filter(None, attempts))

    def has_granted_limit(self, job: Queued) -> bool:
        """Whether the job's memory limit is still what jobfit made it. True where it made it no number."""
        basis = self._job[0].notation.limit
        parts = (basis and basis.parts(replace(self.record.outcome.granted, cpus=job.cpus))) or 1
        limit = number(self.limit_at(job.cpus))
        return limit is None or abs((job.limit_mib or 0) * parts - limit) <= _SHOWN_LIMIT * limit

    def present_mib(self, queue: Queue, job: Queued, entries: Ledger) -> Optional[int]:
        """The job's reservation, or None if its owner has changed that or anything else that bears on it."""
        granted, mib = self.record.outcome.granted, queue.reservation_mib(job, self.share)
        queues = (self.record.queue or "").split()
        unchanged = (
            job.uid == self.record.uid
            and (not self.granted_cpus or job.cpus in self.our_cpus(entries))
            and (self.context.per != "host" or job.hosts in (None, granted.hosts))
            and (not queues or set(job.queue.split()) <= set(queues))
            and job.walltime_s in (number(granted.walltime_s) or job.walltime_s, *dict(self.record.outcome.attempts))
            and self.has_granted_limit(job)
        )
        return mib if unchanged and mib in entries.ours and mib not in entries.foreign else None


def as_history(known: Union[History, DecisionInputs]) -> History:
    """Of a decision's inputs, only the history counts."""
    if isinstance(known, History):
        return known
    return History(known.knowledge, known.swap_lacks, imported=known.imported)


def amended(entries: Ledger, amendment: Amendment) -> Ledger:
    """Add an amendment. Only old resizes are dropped, since each of the others decides what becomes of a job."""
    dropped = set([entry for entry in entries.amendments if entry.kind == ledger.RESIZED][:-MAX_AMENDMENTS])
    return replace(entries, amendments=(*(entry for entry in entries.amendments if entry not in dropped), amendment))
