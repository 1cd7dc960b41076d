"""`jobfit off --restore`, for one job and for all, through LSF's commands to a made-up scheduler."""

import json
import shlex
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

from esub.lsf import queue as lsf_queue
from esub.lsf.scheduler import Lsf
from esub.pipeline import Pipeline
from esub.scheduler.queue import Queued, Stage
from esub.service import queries
from esub.settings import save_compiled
from jobcache.shared_fs import decisions, ledger, off_switch, spool
from jobcache.shared_fs.ledger import Amendment, OptOut
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore import codec
from jobcore.errors import InputError, JobfitError
from jobcore.resources import Resources
from jobcore.tag import Controls, Tag
from jobfit.client import service_client
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.commands import switch
from jobfit.context import Context
from jobfit.steward import restoring
from jobfit.steward.service import Steward
from jobstarter.allocation import Allocation
from jobstarter.control import resident_cap
from jobstarter.job import Job
from jobstarter.sidecar.registration import as_amended
from support.deciding import ALICE, KEY
from support.stewarding import LEARNING, Cluster

ASKED = "select[mem>{0} && cs] span[hosts=1] rusage[mem={0}:spectre=1]"
MOVING = LEARNING.replace("]", ", {name: small, match: {granted: {memory: {max: 1GiB}}}, set: {queue: small}}]")


class Queue(lsf_queue.LsfQueue):
    refuses = ignores = False

    def __init__(self, site):
        super().__init__(site)
        self.jobs = {}

    def waiting(self):
        return [job for job in self.jobs.values() if job.stage is Stage.WAITING]

    def look(self, job_id):
        return [job for job in self.jobs.values() if ledger.is_within(job.job_id, job_id)]

    def bmod(self, words, **_):
        if self.refuses:
            raise JobfitError("bmod failed")
        fields = {{"-R": "memory", "-q": "queue"}[option]: value for option, value in zip(words[1:-1:2], words[2::2])}
        for job in [] if self.ignores else self.look(words[-1]):
            self.jobs[job.job_id] = replace(job, **fields)


class Farm(Cluster):
    """Its commands are run as `self.caller`, who reaches the shared directory only through the queries."""

    def __init__(self, directory, monkeypatch, capsys, policy=LEARNING):
        super().__init__(directory, policy)
        self.queue, self.capsys, self.caller = Queue(self.settings.site), capsys, 0
        self.context = Context(directory / "site.yaml", directory / "policy.yaml", directory)
        save_compiled(self.places.compiled, self.settings)
        monkeypatch.setattr(lsf_queue, "call", self.queue.bmod)
        monkeypatch.setattr(Lsf, "queue", lambda *_: self.queue)
        monkeypatch.setattr(Lsf, "attempts", lambda *_: [])
        monkeypatch.setattr(restoring, "_schedulers", lambda _: [Lsf()])
        monkeypatch.setattr(restoring, "DECISION_PATIENCE_S", 0)
        monkeypatch.setattr(Context, "owns_state", property(lambda _: not self.caller))
        monkeypatch.setattr("jobfit.steward.restoring.os", Namespace(geteuid=lambda: self.caller))
        monkeypatch.setattr(service_client, "_call", lambda _, message: self.ask(message))
        monkeypatch.setattr(queries.Caller, "is_admin", property(lambda caller: not caller.uid, lambda *_: None), False)
        self.bsub()
        self.queue.jobs.clear()

    def ask(self, message):
        return queries.consult(self.places, self.caller, message)

    def learn(self):
        self.finish(100, 100, 100)
        collector.collect(self.places)

    def bsub(self, mib=4000, *, elements=(), described=False):
        mirror = Mirror(self.places)
        mirror.refresh()
        line = shlex.split(f"bsub -q big -R '{ASKED.format(mib)}' ./a")
        transport = service_client.plain_transport(Pipeline(self.settings, KEY, mirror.lookup), ALICE)
        self.decision = submit(read_submission(line, self.settings.site, {}, str), transport, dry=False).decision
        spool.write_batch(self.places.spool, [self.decision])
        name, memory = str(len(self.queue.jobs) + 1), ASKED.format(self.decision.outcome.granted.reservation_mib)
        job = Queued(name, ALICE.uid, self.decision.id, Stage.WAITING, self.decision.queue, 1, memory)
        if described:
            job = replace(job, decision_id="", submitted=int(time.time()))
        for job_id in [f"{name}[{index}]" for index in elements] or [name]:
            self.queue.jobs[job_id] = replace(job, job_id=job_id)
        return name

    def restore(self, job_id=True, caller=0):
        self.caller = caller
        status = switch.execute(self.context, Namespace(command="off", restore=job_id, json=True))
        self.told = json.loads(self.capsys.readouterr().out)
        return status

    def round(self):
        collector.collect(self.places)
        Steward(self.sources, self.settings, self.places, self.queue).round()

    def whole(self):
        """The jobs that have all of 4000 MiB, with nothing dropped."""
        return [job.job_id for job in self.queue.jobs.values() if job.memory == ASKED.format(4000)]


@pytest.fixture
def farm_of(tmp_path: Path, monkeypatch, capsys):
    return lambda *policy: Farm(tmp_path, monkeypatch, capsys, *policy)


@pytest.fixture
def farm(farm_of):
    farm = farm_of()
    farm.learn()
    return farm


@pytest.mark.parametrize("caller", [0, ALICE.uid])
@pytest.mark.parametrize(("named", "whole"), [("1[2]", ["1[2]"]), ("1", ["1[1]", "1[2]"])])
def test_what_is_named_gets_its_request_back_and_keeps_it(farm, caller, named, whole):
    farm.bsub(elements=(1, 2))
    farm.bsub()
    assert (farm.whole(), farm.restore(named, caller), farm.whole()) == ([], 0, whole)
    assert (off_switch.is_off(farm.places), [each["job_id"] for each in farm.told["restored"]]) == (False, whole)
    farm.finish(600)
    farm.round()
    assert (farm.whole(), farm.restore(named, caller), farm.told["restored"]) == (whole, 0, [])


def test_a_job_that_opts_out_before_it_is_lowered_is_never_lowered(farm_of):
    farm = farm_of()
    farm.bsub(elements=(1, 2))
    assert farm.restore("1[1]", ALICE.uid) == 0
    farm.learn()
    farm.round()
    entries = ledger.read(farm.places, farm.decision.id)
    assert (farm.whole(), entries.of_job(["1[1]"], time.time() + 1)) == (["1[1]"], [])


def test_the_sidecar_of_only_the_restored_element_learns_of_it(farm):
    farm.bsub(elements=(1, 2))
    farm.restore("1[2]", ALICE.uid)
    entries = ledger.read(farm.places, farm.decision.id)
    told = [[each.reservation_mib for each in entries.of_job([job], time.time() + 1)] for job in ("1[1]", "1[2]")]
    assert told == [[], [4000]]


@pytest.mark.parametrize("named", [True, "1"])
def test_a_move_that_was_made_for_its_lowered_size_is_undone(farm_of, named):
    farm = farm_of(MOVING)
    farm.learn()
    job = farm.bsub()
    assert (farm.queue.jobs[job].queue, farm.restore(named), farm.queue.jobs[job].queue) == ("small", 0, "big")
    assert (farm.whole(), farm.restore(named), farm.told["restored"]) == ([job], 0, [])


def test_a_move_that_its_own_request_would_have_had_too_stays(farm_of):
    farm = farm_of(MOVING.replace("1GiB", "8GiB"))
    farm.learn()
    job = farm.bsub()
    assert (farm.restore(job), farm.whole(), farm.queue.jobs[job].queue) == (0, [job], "small")


@pytest.mark.parametrize("named", [True, "2"])
def test_jobs_with_descriptions_of_their_own_are_told_apart(farm, named):
    sizes = (3000, 4000, 2000)
    for mib in sizes:
        farm.bsub(mib, described=True)
    (lowered,) = {job.memory for job in farm.queue.jobs.values()}
    assert farm.restore(named, 0 if named is True else ALICE.uid) == 0
    wanted = list(map(ASKED.format, sizes)) if named is True else [lowered, ASKED.format(4000), lowered]
    assert [job.memory for job in farm.queue.jobs.values()] == wanted


def test_one_that_cannot_be_told_from_a_sibling_that_has_started_gets_no_less_than_it_asked(farm):
    del farm.queue.jobs[farm.bsub(3000, described=True)]
    job = farm.bsub(4000, described=True)
    assert (farm.restore(), farm.whole()) == (0, [job])


def test_of_two_equal_requests_the_job_that_still_waits_is_taken_for_the_later(farm):
    del farm.queue.jobs[farm.bsub(described=True)]
    job = farm.bsub(described=True)
    assert restoring.decision_of_unmarked(farm.context, farm.queue, job) == farm.decision.id


@pytest.mark.parametrize("sibling_older_by_s", [0, 60])
def test_a_new_job_waits_for_its_own_decision_though_a_siblings_fits_it(farm, monkeypatch, sibling_older_by_s):
    with monkeypatch.context() as earlier:
        then = time.time() - sibling_older_by_s
        earlier.setattr(time, "time", lambda: then)
        del farm.queue.jobs[farm.bsub(2000, described=True)]
    with monkeypatch.context() as delayed:
        delayed.setattr(spool, "write_batch", lambda *_: None)
        job = farm.bsub(4000, described=True)

    def arrive(_seconds):
        spool.write_batch(farm.places.spool, [farm.decision])
        monkeypatch.setattr(restoring, "DECISION_PATIENCE_S", -5)

    monkeypatch.setattr(restoring, "DECISION_PATIENCE_S", 5)
    monkeypatch.setattr(time, "sleep", arrive)
    assert (farm.restore(job, ALICE.uid), farm.whole()) == (0, [job])


def test_nor_does_one_whose_sibling_was_restored_first_on_a_guess(farm):
    del farm.queue.jobs[farm.bsub(1000, described=True)]
    largest, smaller = farm.bsub(4000, described=True), farm.bsub(2000, described=True)
    assert [farm.restore(job, ALICE.uid) for job in (smaller, largest)] == [0, 0]
    assert farm.queue.jobs[largest].memory == ASKED.format(4000)


def test_a_job_that_never_went_through_jobfit_is_left_alone(farm):
    job = Queued("9", ALICE.uid, "", Stage.WAITING, "big", 1, "rusage[mem=50]", submitted=time.time() - 100)
    farm.bsub()
    farm.queue.jobs = {"9": job}
    assert (farm.restore(), farm.queue.jobs["9"]) == (0, job)


@pytest.mark.parametrize("fault", ["refuses", "ignores", "damaged", "unknown", "forgotten"])
def test_it_fails_while_a_lowered_job_is_left(farm, fault, monkeypatch):
    job, other = farm.bsub(), farm.queue.jobs
    setattr(farm.queue, fault, True)
    if fault == "damaged":
        (farm.places.ledgers / farm.decision.id).mkdir(parents=True)
    if fault == "unknown":
        other[job] = replace(other[job], decision_id="0" * 16)
    if fault == "forgotten":
        other[job] = replace(other[job], decision_id="", submitted=time.time() - 86400)
        monkeypatch.setattr(decisions, "has_dropped_some", lambda *_: True)
    assert (farm.restore(), farm.told["restored"], [each["job_id"] for each in farm.told["failed"]]) == (1, [], [job])


def test_a_named_job_is_restored_whatever_its_ledger_or_its_owner_has_done(farm):
    job = farm.bsub()
    farm.queue.jobs[job] = replace(farm.queue.jobs[job], memory=ASKED.format(777))
    (farm.places.ledgers / farm.decision.id).mkdir(parents=True)
    assert (farm.restore(job, ALICE.uid), farm.whole()) == (0, [job])


def test_a_stranger_can_neither_restore_a_job_nor_record_an_opt_out_for_it(farm):
    job = farm.bsub()
    with pytest.raises(JobfitError, match="only its owner"):
        farm.restore(job, ALICE.uid + 1)
    message = {"op": "opt-out", "decision": farm.decision.id, "record": codec.dumps(OptOut(1, job))}
    assert [farm.ask({**message, **more}).get("refused") for more in ({}, {"uid": str(ALICE.uid)})] == ["1", "1"]
    assert (farm.whole(), ledger.read(farm.places, farm.decision.id)) == ([], None)


def test_an_owner_cannot_record_what_the_steward_would_act_on(farm):
    job, farm.caller = farm.bsub(), ALICE.uid

    def send(*fields):
        return farm.ask({"op": "opt-out", "decision": farm.decision.id, "record": codec.dumps(OptOut(1, *fields))})

    assert [send(*bad)["status"] for bad in (["../x"], [job, (Amendment(1, ledger.REQUEUED, 1, ""),)])] == ["error"] * 2
    send(job, (Amendment(1, ledger.EXTENDED, 1, "\x1b", job, 999, awaited="7"),))
    entries = ledger.read(farm.places, farm.decision.id)
    assert (entries.open_jobs, entries.amendments[0].job_id, "\x1b" in str(entries.amendments[0])) == ([], None, False)


def test_where_the_policy_forbids_opting_out_only_an_admin_can(farm_of):
    farm = farm_of(LEARNING.replace("}", ", allow_opt_out: false}"))
    farm.learn()
    job = farm.bsub()
    with pytest.raises(JobfitError, match="does not let this job opt out"):
        farm.restore(job, ALICE.uid)
    assert (farm.whole(), farm.restore(job), farm.whole()) == ([], 0, [job])


def test_a_job_that_does_not_wait_and_text_that_is_no_id_are_errors_that_leave_jobfit_on(farm):
    with pytest.raises(JobfitError, match="no job 99 is waiting"):
        farm.restore("99")
    for text in ("", "1; ls"):
        with pytest.raises(InputError, match="is no job id"):
            farm.restore(text)
    assert not off_switch.is_off(farm.places)


def test_a_job_that_another_machine_lowers_before_it_has_followed_the_switch_is_restored_too(farm, monkeypatch):
    site = farm.context.site
    farm.context.site = replace(site, directories=replace(site.directories, shared=str(farm.places.shared)))
    monkeypatch.setattr(switch.time, "sleep", lambda _: farm.bsub())
    farm.bsub()
    assert (farm.restore(), farm.whole(), len(farm.told["restored"])) == (0, ["1", "2"], 2)


@pytest.mark.parametrize(
    ("controls", "cap_mib"),
    [
        (Controls(resident_cap_mib=80), None),
        (Controls(trial_cap_mib=60), None),
        (Controls(gives_way=True, below_demand=True), None),
        (Controls(resident_cap_mib=2000), 2000),
    ],
)
def test_on_its_node_a_restored_job_is_under_no_cap_but_the_policys(controls, cap_mib, monkeypatch):
    tag = Tag("a" * 16, 0, "ab", Resources(1, 4000), Resources(1, 80), controls, amendable=True)
    job = Job(Allocation("id", "part", 0, "lsf", "7", time.time(), tag=tag))
    untouched = ledger.Ledger(ledger.VERSION, ())
    assert as_amended(job, untouched).controls == controls
    job.allocation = as_amended(job, untouched.with_opt_out(OptOut(ledger.VERSION, "7")))
    assert job.allocation.controls == Controls(resident_cap_mib=cap_mib)
    job.capped, job.cap_mib = True, cap_mib or 80
    monkeypatch.setattr(resident_cap, "swap_has_room", lambda: True)
    written = []
    monkeypatch.setattr(resident_cap.memory_limits, "apply", lambda job: written.append(job.resident_cap()))
    resident_cap.review(job, None, tight=False)
    assert (job.capped, written) == ((True, []) if cap_mib else (False, [None]))
