"""What a node asks of its scheduler for lowered jobs, with made-up jobs on a clock that the test moves."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jobcore.records import LONG_WAIT, SENT_BACK, SchedulerLimits
from jobcore.resources import Resources
from jobcore.site.model import ServerType, Site
from jobcore.site.paths import Places
from jobcore.tag import Tag
from jobcore.units import MIB
from jobstarter.allocation import Allocation
from jobstarter.cgroups.interface import MemoryPool
from jobstarter.job import CpuReading, Job
from jobstarter.lending import capacity, lender, sharing
from jobstarter.lending.watchdog import Watchdog
from jobstarter.loan import Loan
from jobstarter.schedulers import registry
from jobstarter.schedulers.control import NodeFacts

HOUR_S = 3600


class Node:
    """10,000 MiB with no swap. It is also its own scheduler, which answers at the next tick."""

    def __init__(self, monkeypatch, directory):
        self.now, self.facts, self.requeues = 1000.0, NodeFacts(cpus=8), True
        self.starters_live = True
        self.jobs, self.idle, self.calls, self.faults, self._answers = [], [], [], [], []
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(capacity, "memory_pool", lambda _: MemoryPool("", 1 << 40, 0, 1 << 40))
        monkeypatch.setattr(Watchdog, "watch", lambda *_: None)
        monkeypatch.setattr(sharing.os, "setpriority", lambda *_: None)
        monkeypatch.setattr(type(registry.get("lsf")), "control", lambda *_: self)
        site = Site(server_types=(ServerType("all", memory_mib=10_000),))
        places, faults = Places.of(site, directory), SimpleNamespace(count=self.faults.append)
        self.lender = lender.Lender(site, places, directory, self.jobs, lambda _: None, self, faults)

    def run(self, function, then):
        self._answers.append(lambda: then(function()))

    def ask(self):
        return self.facts

    def add_time(self, allocation, minutes):
        self.calls.append("credit")
        return True

    def send_back(self, allocation, credited_minutes):
        self.calls.append("send back")
        return self.requeues

    def uncut_time(self, allocation):
        self.calls.append("uncut")
        return True

    def close(self):
        self.calls.append("close")

    def reopen(self):
        self.calls.append("reopen")

    def start(self, mib=6000, reserved_mib=100, cpus=1, limits=SchedulerLimits.NONE, time_limit_s=None, **tag):
        asked, granted = (Resources(1, size, walltime_s=HOUR_S) for size in (mib, reserved_mib))
        sealed = Tag("d", 0, "s", asked, granted, own_cpus=cpus, **tag)
        allocation = Allocation("i", f"p{len(self.jobs)}", 0, "lsf", "1", 0, tag=sealed, reservation_mib=reserved_mib)
        allocation = replace(allocation, time_limit_s=time_limit_s)
        job = Job(allocation, began=self.now, loan=Loan(started=False), scheduler_limits=limits)
        self.jobs.append(job)
        self.lender.admit(job, 0, lambda _: None)
        self.wait(3)
        return job

    def grow(self, job, mib):
        job.meter.resident = mib * MIB
        self.wait(2)

    def end(self, job):
        self.jobs.remove(job)
        self.lender.dismiss(job)
        self.wait(3)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for job in self.jobs:
                job.counters.ran_s += 0 if job in self.idle else 1
                if not job.loan.started and self.starters_live:
                    self.lender.admit(job, 0, lambda _: None)
            while self._answers:
                self._answers.pop(0)()
            self.lender.work()

    def held(self, **tag):
        """Returns a job that runs, and one that is held behind it."""
        first, second = self.start(), self.start(**tag)
        self.grow(first, 5000)
        self.grow(second, 3900)
        assert (first.loan.is_waiting, second.loan.is_held) == (False, True)
        return first, second


@pytest.fixture
def node(monkeypatch, tmp_path):
    return Node(monkeypatch, tmp_path)


def kinds(job):
    return [action.kind for action in job.actions]


def test_the_credit_keeps_ahead_of_a_long_hold_with_few_calls(node):
    _, job = node.held()
    for _ in range(100):
        node.wait(36)
        assert job.loan.held_s - 7 < job.loan.credited_s < 1.06 * job.loan.held_s + 60
    assert node.calls.count("credit") < 40


def test_the_node_is_closed_for_as_long_as_a_job_waits(node):
    first, job = node.held()
    node.wait(100)
    assert (node.calls.count("close"), node.calls.count("reopen")) == (4, 0)
    node.end(first)
    node.wait(100)
    assert (job.loan.is_waiting, node.calls.count("close"), node.calls.count("reopen")) == (False, 4, 1)


def test_a_node_whose_real_use_leaves_no_room_is_closed_though_nobody_waits(node):
    jobs = [node.start(mib=4800) for _ in range(2)]
    for job in jobs:
        node.grow(job, 4700)
    node.wait(10)
    assert (node.calls, [job.loan.held_s for job in jobs]) == (["close"], [0, 0])


@pytest.mark.parametrize(("consent", "requeues", "ending"), [(1, 1, SENT_BACK), (0, 1, LONG_WAIT), (1, 0, LONG_WAIT)])
def test_a_long_wait_sends_back_only_a_job_that_consents_and_is_reported_otherwise(node, consent, requeues, ending):
    node.requeues = requeues
    _, job = node.held(may_requeue=consent)
    node.wait(590)
    assert {SENT_BACK, LONG_WAIT}.isdisjoint(kinds(job))
    node.wait(700)
    assert [kind for kind in kinds(job) if kind in (SENT_BACK, LONG_WAIT)] == [ending]
    assert (node.calls.count("send back"), node.faults) == (consent, [LONG_WAIT] if ending == LONG_WAIT else [])


def test_a_job_that_has_run_for_long_waits_as_long_before_it_is_sent_back(node):
    first, job = node.start(), node.start(may_requeue=True)
    node.wait(2000)
    node.grow(first, 5000), node.grow(job, 3900)
    for calls in (0, 1):
        node.wait(1100)
        assert node.calls.count("send back") == calls


def test_a_job_does_not_wait_for_good_behind_one_that_does_nothing(node):
    first, job = node.held()
    node.idle.append(first)
    node.wait(590)
    assert job.loan.is_held
    node.wait(20)
    assert not job.loan.is_held


def test_a_job_that_a_wait_would_hurt_counts_whole_and_is_never_held(node):
    firm, other = node.start(freezable=False), node.start()
    node.grow(other, 3900), node.grow(firm, 5990)
    assert (firm.loan.held_s, other.loan.is_held) == (0, True)


def test_no_job_is_made_to_wait_for_the_end_of_a_head_job(node):
    node.start(mib=5000, reserved_mib=5000, lasting=True)
    child = node.start()
    assert not child.loan.started
    node.wait(610)
    assert node.calls.count("send back") == 1


def test_a_job_that_has_run_nothing_does_not_wait_for_good_behind_one_that_does_nothing(node):
    node.idle.append(node.start(mib=9950, reserved_mib=9950))
    job = node.start()
    node.wait(620)
    assert (job.loan.started, node.calls.count("send back")) == (False, 1)


def test_a_job_whose_starter_has_died_is_counted_as_running(node):
    node.start(mib=9950, reserved_mib=9950)
    job, node.starters_live = node.start(), False
    node.wait(40)
    assert job.loan.started


def test_memory_that_the_scheduler_has_given_to_an_unseen_job_is_not_lent(node):
    node.facts = NodeFacts(reserved_mib=100 + 7000)
    job = node.start()
    node.grow(job, 2950)
    assert job.loan.is_held
    node.facts = NodeFacts(reserved_mib=100)
    node.wait(15)
    assert not job.loan.is_held


@pytest.mark.parametrize("facts", [{"no_credit": "no right"}, {"maintenance": time.time() + 2 * HOUR_S}], ids=min)
def test_a_job_whose_time_cannot_be_extended_neither_waits_nor_shares(node, facts):
    node.facts = NodeFacts(**facts)
    first = node.start()
    assert (first.loan.started, first.loan.is_firm, node.calls) == (True, True, [])
    for job in (node.start(), node.start(mib=100, cpus=4)):
        assert (job.loan.started, kinds(job).count(SENT_BACK)) == (False, 1)


def test_a_job_whose_limit_cannot_be_kept_goes_back_before_it_starts(node):
    job = node.start(limits=SchedulerLimits.FIXED)
    assert (job.loan.started, node.calls) == (False, ["send back"])


@pytest.mark.parametrize(
    ("estimate_s", "limit_s", "calls"), [(600, 600, ["uncut"]), (600, HOUR_S, []), (None, 600, [])]
)
def test_a_limit_that_was_cut_to_jobfits_estimate_is_given_back_before_the_job_starts(node, estimate_s, limit_s, calls):
    job = node.start(reserved_mib=6000, estimate_s=estimate_s, time_limit_s=limit_s)
    assert (node.calls, job.loan.started) == (calls, True)


@pytest.mark.parametrize(("in_s", "calls"), [(HOUR_S / 2, ["send back"]), (2 * HOUR_S, [])])
def test_a_job_that_its_estimate_let_start_just_before_maintenance_goes_back(node, in_s, calls):
    node.facts = NodeFacts(cpus=8, maintenance=time.time() + in_s)
    job = node.start(reserved_mib=6000, estimate_s=600)
    assert (node.calls, job.loan.started) == (calls, not calls)


def test_a_job_in_shadow_mode_neither_waits_nor_has_the_scheduler_called(node):
    node.start(mib=9000, reserved_mib=9000, enforced=False)
    job = node.start(mib=9000, reserved_mib=9000, enforced=False)
    assert (job.loan.started, job.actions, node.calls) == (True, [], [])


@pytest.mark.parametrize(("threads", "got", "lost_s"), [(4, 4, 0), (4, 1, 45), (16, 4, 0), (16, 2, 30), (1, 1, 0)])
def test_only_time_lost_against_the_cpus_that_were_asked_for_is_credited(node, threads, got, lost_s):
    job = node.start(mib=100, cpus=4)
    for second in range(61):
        job.cpu_reading = CpuReading(second, got * second, threads * second)
        node.lender.sharing.review(job)
    node.wait(10)
    assert (job.loan.shared_s, job.loan.credited_s) == (pytest.approx(lost_s), 60 if lost_s else 0)


def test_a_job_that_was_not_lowered_outweighs_the_borrowers_on_its_cpus():
    owner, borrower = (sharing.weight(64, bound=True, lowered=lowered, node_cpus=128) for lowered in (False, True))
    assert owner / (owner + borrower) > 0.99
    assert [sharing.weight(cpus, bound=False, lowered=False, node_cpus=250) for cpus in (1, 250)] == [40, 10_000]


def test_memory_that_is_counted_twice_as_it_changes_hands_is_given_to_no_job(node, monkeypatch):
    jobs = [node.start(), node.start(), node.start(3000)]
    twice_mib = []  # for each coming reading of the pool

    def pool(_):
        return MemoryPool("", 50_000 * MIB, 0, (9000 + (twice_mib.pop() if twice_mib else 0)) * MIB)

    monkeypatch.setattr(capacity, "memory_pool", pool)
    node.lender.reconsider()
    node.wait(1)
    granted = [job.loan.grant for job in jobs]
    twice_mib += [5000, 5000]
    node.lender.reconsider()
    node.wait(1)
    assert (twice_mib, [job.loan.grant for job in jobs]) == ([], granted)


def test_grants_from_a_journal_that_was_behind_are_not_trusted(node, monkeypatch):
    first, second = node.held()
    monkeypatch.setattr(Watchdog, "was_watching", lambda _, job: job is second)
    second.loan.end_wait()
    second.loan.grant = 6000 * MIB
    for job in (first, second):
        node.lender.holder.take_up(job)
    assert (second.loan.is_held, second.loan.grant) == (True, second.meter.total)
    node.wait(2)
    assert first.loan.grant + second.loan.grant <= 10_000 * MIB
