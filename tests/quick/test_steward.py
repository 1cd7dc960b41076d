"""The steward's rounds, over a made-up queue. The lab and tests/lsf run it on real ones."""

import time
from dataclasses import replace

import pytest

from esub.lsf.queue import LsfQueue, parse_entry
from esub.pipeline import Pipeline
from esub.scheduler.queue import Queued, Stage
from esub.settings import Sources
from esub.slurm.queue import SlurmQueue, parse_line
from jobcache.errors import JobfitError
from jobcache.notation import MemoryBasis
from jobcache.records import Ending
from jobcache.shared_fs import ledger, off_switch, spool
from jobcache.site.paths import Places
from jobcache.store import collector
from jobfit.hook_emulation import read_submission, submit
from jobfit.service_client import plain_counter
from jobfit.steward.service import Steward
from support.deciding import ALICE, KEY, made_up_run

LEARNING = "rules: [{name: learned, reservation: optimal}]"


class MadeUpQueue(LsfQueue):
    def __init__(self, site):
        super().__init__(site)
        self.jobs, self.changed, self.refuses = {}, [], False

    def waiting(self):
        return [job for job in self.jobs.values() if job.stage is Stage.WAITING]

    def look(self, job_id):
        return [job for job in self.jobs.values() if job.job_id == job_id]

    def set(self, job_id, **changes):
        self.jobs[job_id] = replace(self.jobs[job_id], **changes)

    def change(self, job, share, old, new):
        if self.refuses:
            raise JobfitError("bmod failed")
        self.changed.append(job.job_id)
        self.set(job.job_id, memory=f"rusage[mem={new.reservation_mib}]")

    def requeue_held(self, job):
        self.set(job.job_id, stage=Stage.WAITING, held=True)

    def release(self, job):
        self.set(job.job_id, held=False)


class Cluster:
    def __init__(self, directory, policy=LEARNING, site="{}"):
        (directory / "policy.yaml").write_text(policy)
        (directory / "site.yaml").write_text(site)
        self.sources = Sources(directory / "site.yaml", directory / "policy.yaml")
        self.settings = self.sources.load()
        self.places = Places.of(self.settings.site, directory)
        self.places.prepare()
        self.queue = MadeUpQueue(self.settings.site)

    def submit(self, mib=4000, environment=None):
        submission = read_submission(
            ["bsub", "-R", f"rusage[mem={mib}]", "./a"], self.settings.site, environment or {}, str
        )
        self.decision = submit(submission, plain_counter(Pipeline(self.settings, KEY), ALICE), dry=False).decision
        spool.write_batch(self.places.spool, [self.decision])
        job_id = str(len(self.queue.jobs))
        self.queue.jobs[job_id] = Queued(
            job_id, 1000, self.decision.id, Stage.WAITING, "q", 1, f"rusage[mem={mib}]", rerunnable=True
        )
        return job_id

    def finish(self, *demands, **more):
        runs = [made_up_run(mib, time.time() - 1, signature=self.decision.signature, **more) for mib in demands]
        spool.write_batch(self.places.spool, runs)

    def kill(self, job_id, ending):
        self.queue.set(job_id, stage=Stage.REQUEUEABLE)
        self.finish(900, ending=ending, job_id=job_id, decision_id=self.queue.jobs[job_id].decision_id)

    def round(self):
        """By a new steward each time, so nothing rests on its memory. Returns each job's reservation."""
        collector.collect(self.places)
        Steward(self.sources, self.settings, self.places, self.queue).round()
        return [int(job.memory[11:-1]) for job in self.queue.jobs.values()]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_a_waiting_job_follows_its_siblings_down_and_up(cluster):
    cluster.submit()
    cluster.finish(100, 100)
    assert cluster.round() == [4000]
    cluster.finish(100)
    assert 100 < cluster.round()[0] < 200
    cluster.finish(100)
    cluster.round()
    assert cluster.queue.changed == ["0"]
    cluster.finish(700)
    assert 700 < cluster.round()[0] < 4000
    cluster.finish(900, ending=Ending.NODE_FULL)
    assert cluster.round() == [4000]
    assert "suspended" in ledger.read(cluster.places, cluster.decision.id).amendments[-1].reason


@pytest.mark.parametrize("change", [{"stage": Stage.OTHER}, {"cpus": 2}, {"uid": 1001}, {"memory": "rusage[mem=3000]"}])
def test_a_job_that_runs_or_was_changed_or_borrows_a_decision_is_left_alone(cluster, change):
    cluster.queue.set(cluster.submit(), **change)
    cluster.finish(100, 100, 100)
    cluster.round()
    assert cluster.queue.changed == []


def test_an_owner_who_puts_the_request_back_keeps_it(cluster):
    job = cluster.submit()
    cluster.finish(100, 100, 100)
    assert cluster.round()[0] < 200
    cluster.queue.set(job, memory="rusage[mem=4000]")
    assert cluster.round() == [4000]


@pytest.mark.parametrize("rest", ["mode: shadow", "resize_pending: false", "control: 100%"])
def test_the_policy_can_keep_the_steward_away(tmp_path, rest):
    cluster = Cluster(tmp_path, LEARNING.replace("}", f", {rest}}}"))
    cluster.submit()
    cluster.finish(100, 100, 100)
    assert cluster.round() == [4000]


def test_an_opt_out_and_the_off_switch_do_too(cluster):
    cluster.submit(environment={"JOBFIT_OPT_OUT": "1"})
    cluster.submit()
    cluster.finish(100, 100, 100)
    off_switch.turn(cluster.places, off=True)
    assert cluster.round() == [4000, 4000]
    off_switch.turn(cluster.places, off=False)
    assert [mib < 200 for mib in cluster.round()] == [False, True]


def test_updates_are_rationed_and_the_largest_gain_goes_first(tmp_path):
    cluster = Cluster(tmp_path, site="steward: {interval: 30s, updates_per_minute: 4}")
    for mib in (1000, 4000, 2000, 3000, 500):
        cluster.submit(mib)
    cluster.finish(100, 100, 100)
    cluster.round()
    assert cluster.queue.changed == ["1", "3"]


def test_a_refused_update_is_tried_again(cluster):
    cluster.submit()
    cluster.finish(100, 100, 100)
    cluster.queue.refuses = True
    assert (cluster.round(), ledger.read(cluster.places, cluster.decision.id).amendments) == ([4000], ())
    cluster.queue.refuses = False
    assert cluster.round()[0] < 200


@pytest.mark.parametrize(
    ("ending", "rerunnable", "requeued"),
    [(Ending.NODE_FULL, True, True), (Ending.NODE_FULL, False, False), (Ending.CEILING, True, False)],
)
def test_only_a_rerunnable_job_that_jobfit_cost_its_life_is_requeued_and_only_once(
    cluster, ending, rerunnable, requeued
):
    job = cluster.submit()
    cluster.queue.set(job, rerunnable=rerunnable)
    cluster.finish(100, 100, 100)
    cluster.round()
    cluster.kill(job, ending)
    assert (cluster.round() == [4000], cluster.queue.jobs[job].stage is Stage.WAITING) == (requeued, requeued)
    cluster.kill(job, ending)
    cluster.round()
    assert cluster.queue.jobs[job].stage is Stage.REQUEUEABLE


def test_a_requeue_that_was_cut_short_is_finished(cluster):
    job = cluster.submit()
    cluster.finish(100, 100, 100)
    cluster.round()
    cluster.kill(job, Ending.NODE_FULL)
    cluster.queue.refuses = True
    cluster.round()
    assert cluster.queue.jobs[job].held
    cluster.queue.refuses = False
    assert (cluster.round(), cluster.queue.jobs[job].held) == ([4000], False)


def test_waiting_slurm_elements_are_one_update_of_an_odd_size(cluster):
    rest = f"1000|PENDING|a,b|4|500M|1-02:00:00|1|1|Resources|x|y jobfit={'a' * 16}|"
    job, *_ = jobs = [parse_line(f"12_{index}|{rest}") for index in (9, 4, 5, 6, 10, 20)]
    assert (job.queue, job.walltime_s, job.rerunnable) == ("a b", 93600, True)
    assert [update.job_id for update in SlurmQueue(None).updates(jobs, [])] == ["12_[4-6,9-10,20]"]
    queue, share = SlurmQueue(cluster.settings.site), MemoryBasis("cpus")
    assert (queue.reservation_mib(job, share), queue.writable_mib(job, share, 397)) == (2000, 404)
    assert parse_line("13|1000|PENDING|a|4|500M|1:00|1|1|None|(null)|") is None


def test_an_lsf_job_whose_text_forges_a_field_is_ignored():
    entry = (
        f"Job <7[2]>, Job Name <a[2]>, User <root>, Project <p>, Status <PEND>, Queue <q>, Command <./a>, "
        f"Job Description <jobfit={'a' * 16}>\n"
        "Fri Dec 25 10:00:00: Submitted from host <h>, CWD </w>, Re-runnable, 2 Task(s), "
        "Requested Resources <select[mem>9] rusage[mem=9]>;\n"
        " RUNLIMIT\n 90.0 min of h\n\n STACKLIMIT MEMLIMIT\n    8 M     3.9 G\n"
    )
    job = parse_entry(entry)
    assert (job.cpus, job.memory, round(job.limit_mib), job.walltime_s, job.rerunnable) == (
        2,
        "select[mem>9] rusage[mem=9]",
        3994,
        5400,
        True,
    )
    assert parse_entry(entry.replace("<a[2]>", "<a>, User <daemon>, b>")) is None
