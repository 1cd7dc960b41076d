"""A submitted job or array that the steward may change: what it was given, and what it would get now."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision import recorded
from esub.decision.decide import Decision, decide
from esub.decision.inputs import DecisionInputs, History, build_inputs
from esub.policy.matching import Matcher, MergedRules
from esub.policy.model import Cpus
from esub.request import Request
from esub.scheduler.queue import Queue, Queued
from esub.signature.identify import Identity
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcache.shared_fs.mirror import Mirror
from jobcore.records import DecisionContext, DecisionRecord, Outcome
from jobcore.resources import ABSENT, Amount, MemoryBasis, Resources, number
from jobcore.schedulers.traits import Traits, traits_of
from jobcore.site.model import Site

MAX_AMENDMENTS = 1000
_SAME_NEED = 1.1
_SHOWN_LIMIT = 0.05  # bjobs rounds it


@dataclass(frozen=True)
class ManagedJob:
    """A submitted job or array, as its decision records it, with the rules that now apply to it."""

    record: DecisionRecord
    context: DecisionContext
    rules: MergedRules
    site: Site
    matcher: Matcher  # of the whole policy
    shadowed: bool = False  # the policy no longer enforces the rule that lowered the job

    @property
    def memory_basis(self) -> MemoryBasis:
        """How the job's reservation is written, such as for each CPU or for each host."""
        per, hosts = self.context.per, number(self.record.outcome.granted.hosts)
        return MemoryBasis(per, hosts if per == "host" and hosts else self.context.count, self.context.step_mib)

    @property
    def first_mib(self) -> int:
        """The reservation that the job was submitted with, or 0 for none."""
        return number(self.record.outcome.granted.reservation_mib) or 0

    @property
    def first_ledger(self) -> Ledger:
        """The ledger of a decision that has not been amended yet."""
        return Ledger(ledger.VERSION, (self.first_mib,))

    def ledger_from(self, read: Optional[Ledger]) -> Ledger:
        """Return the ledger that was `read`, with the first reservation filled in if the steward has written none."""
        if read is None:
            return self.first_ledger
        return read if read.ours else replace(read, ours=self.first_ledger.ours)

    @functools.cached_property
    def _job(self) -> tuple[Request, Identity]:
        return recorded.restore(self.record, self.site, self.context)

    @property
    def request(self) -> Request:
        return self._job[0]

    def history(self, mirror: Mirror) -> History:
        """Return what has been learned by now of this kind of job."""
        return recorded.history_of(self.record, self.context, self.rules.actions, mirror.lookup, mirror.reports())

    def inputs(self, history: History) -> DecisionInputs:
        """Return the inputs that a decision on the job would have now."""
        return build_inputs(*self._job, self.rules.actions, history, now=time.time())

    def decide(self, history: History, cpus: Optional[int] = None) -> Decision:
        """Return what a submission of the same job would get now. With `cpus`, it asks for that many and keeps them.

        The reservation covers the whole job, and not only the first attempt of a walltime plan.
        """
        (request, identity), rules = self._job, self.rules
        if cpus is not None:
            asked, stated = replace(request.resources, cpus=cpus), replace(request.notation, cpus_stated=True)
            request = replace(request, resources=asked, notation=stated)
            rules = replace(rules, actions=replace(rules.actions, cpus=Cpus.KEEP))
        inputs = build_inputs(request, identity, rules.actions, history, now=time.time())
        return decide(request, rules, self.site, replace(inputs, by_phase=False))

    def keeps_phases(self, history: History) -> bool:
        """Return whether each planned attempt has its own memory, and what was learned since still supports that."""
        then = self.record.outcome.attempt_mib
        plans = [each.walltime for each in history.knowledge.estimates if each.walltime] if history.knowledge else []
        if not (then and plans):
            return False
        # The job's consent to reruns is not recorded, but it would have no plan without it.
        inputs = replace(self.inputs(history), reruns=plans[0].reruns)
        now = decide(self.request, self.rules, self.site, inputs).outcome.attempt_mib
        return bool(now) and not self.shadowed and now[-1] <= _SAME_NEED * then[-1]

    @functools.cached_property
    def own(self) -> Outcome:
        """What the policy makes of the user's request with no learned value."""
        return self.decide(History()).outcome

    @property
    def own_mib(self) -> int:
        """The reservation that the job would have with no learned value, or 0 for none."""
        return number(self.own.granted.reservation_mib) or 0

    @property
    def traits(self) -> Traits:
        return traits_of(self.record.scheduler)

    @property
    def granted_cpus(self) -> int:
        """The CPUs that the job was submitted with, or 0 if it left their number open."""
        return number(self.record.outcome.granted.cpus) or 0

    @property
    def own_cpus(self) -> int:
        """The CPUs that the job would have been granted without `cpus: predicted`."""
        taken = [change for change in self.record.outcome.changes if change.field == "cpus" and change.source]
        if not taken:
            return self.granted_cpus
        return max(self.granted_cpus, min(number(taken[0].before) or 0, number(self.own.granted.cpus) or 0))

    @property
    def memory_follows_cpus(self) -> bool:
        """Whether the job's reservation or limit is written for each CPU or task."""
        return self.context.per == "cpus" or self._has_limit_per_cpu

    @property
    def _has_limit_per_cpu(self) -> bool:
        basis = self.request.notation.limit
        return basis is not None and basis.per == "cpus"

    def limit_at(self, cpus: int) -> Amount:
        """Return the limit that jobfit gives the job at these CPUs. A limit per task is rounded up to divide evenly."""
        granted, basis = self.record.outcome.granted, self.request.notation.limit
        if not (basis and self._has_limit_per_cpu) or self.granted_cpus in (0, cpus):
            return granted.limit_mib
        limit = self.own.granted.limit_mib if self.rules.actions.keeps_limit else granted.limit_mib
        return basis.fit(limit, replace(granted, cpus=cpus)) if isinstance(limit, int) else limit

    def resources(self, cpus: int, mib: int) -> Resources:
        """Return the granted resources with other CPUs and another reservation. A `mib` of 0 means none."""
        resources = replace(self.record.outcome.granted, reservation_mib=mib or ABSENT)
        if not self.granted_cpus or cpus == self.granted_cpus:
            return resources
        return replace(resources, cpus=cpus, limit_mib=self.limit_at(cpus))

    def held_by(self, queue: Queue, job: Queued, entries: Ledger) -> Resources:
        """Return the resources that a job in the queue has now."""
        shaped = self.as_granted(job, entries)
        held = self.resources(shaped.cpus, queue.reservation_mib(shaped, self.memory_basis) or 0)
        return replace(held, walltime_s=job.walltime_s or ABSENT)

    def asked_cpus(self, job: Queued) -> int:
        """Return the CPUs that a job asks for now. Slurm's own total for a started job is rounded up to whole cores."""
        return job.cpus_per_task * self.request.notation.cpu_step if job.cpus_per_task else job.cpus

    def as_granted(self, job: Queued, entries: Optional[Ledger] = None) -> Queued:
        """Return the job with the CPUs that its memory was worked out for: the decision's, or an amendment's."""
        cpus, basis = self.asked_cpus(job), self.request.notation.limit
        if not (entries and cpus in self.ever_given_cpus(entries)):
            cpus = self.granted_cpus or job.cpus
        return replace(job, cpus=cpus, limit_per_host=basis is not None and basis.per == "host")

    def our_cpus(self, entries: Ledger) -> set[int]:
        """Return the numbers of CPUs that only jobfit can have given to a waiting job."""
        return set(entries.our_cpus or [self.granted_cpus]) - set(entries.foreign_cpus)

    def ever_given_cpus(self, entries: Ledger) -> set[int]:
        """Return every number of CPUs that jobfit has given to a job of this decision."""
        return {self.granted_cpus, *entries.given_cpus()} - {0}

    def as_ever_given(self, entries: Ledger) -> Ledger:
        """Return a ledger that counts every value ever given as jobfit's. A job may have started with any of them."""
        cpus = tuple(self.ever_given_cpus(entries))
        return replace(entries, ours=self.ever_given_mib(entries), foreign=(), our_cpus=cpus, foreign_cpus=())

    def ever_given_mib(self, entries: Ledger) -> tuple[int, ...]:
        """Return every reservation that jobfit has given to a job of this decision."""
        return (self.first_mib, *entries.given_mibs())

    def has_granted_limit(self, job: Queued) -> bool:
        """Return whether a job's memory limit is still the one that jobfit gave it. True if that was no number."""
        basis = self.request.notation.limit
        parts = (basis and basis.parts(replace(self.record.outcome.granted, cpus=job.cpus))) or 1
        limit = number(self.limit_at(job.cpus))
        return limit is None or abs((job.limit_mib or 0) * parts - limit) <= _SHOWN_LIMIT * limit

    def present_mib(self, queue: Queue, job: Queued, entries: Ledger) -> Optional[int]:
        """Return a job's reservation, or None if its owner or node has changed that or anything that bears on it."""
        granted, mib = self.record.outcome.granted, queue.reservation_mib(job, self.memory_basis)
        queues = (self.record.queue or "").split()
        unchanged = (
            job.uid == self.record.uid
            and not job.sent_back
            and (not self.granted_cpus or job.cpus in self.our_cpus(entries))
            and (self.context.per != "host" or job.hosts in (None, granted.hosts))
            and (not queues or set(job.queue.split()) <= set(queues))
            and job.walltime_s in (number(granted.walltime_s) or job.walltime_s, *dict(self.record.outcome.attempts))
            and self.has_granted_limit(job)
        )
        return mib if unchanged and mib in entries.ours and mib not in entries.foreign else None


def amended(entries: Ledger, amendment: Amendment) -> Ledger:
    """Return the ledger with one more amendment.

    Old resizes are dropped to make room. Other amendments stay, since each decides what becomes of a job.
    """
    dropped = set([entry for entry in entries.amendments if entry.kind == ledger.RESIZED][:-MAX_AMENDMENTS])
    return replace(entries, amendments=(*(entry for entry in entries.amendments if entry not in dropped), amendment))


def was_requeued(entries: Ledger, job_id: str) -> bool:
    """Return whether the steward has already requeued this job after a kill for memory."""
    return any(entry.kind == ledger.REQUEUED and entry.job_id == job_id for entry in entries.amendments)
