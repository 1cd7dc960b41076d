"""The steward's rounds, over a made-up queue. The lab and tests/lsf run it on real ones."""

import time

import pytest

from esub.lsf.queue import parse_entry
from esub.scheduler.queue import Stage
from esub.slurm.queue import SlurmQueue, parse_line
from jobcache.shared_fs import ledger, off_switch
from jobcache.store import collector
from jobcore.records import Ending
from jobcore.resources import MemoryBasis
from jobfit.steward.service import Steward
from support.stewarding import LEARNING, Cluster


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


def test_a_job_that_dies_before_its_decision_is_published_is_requeued(cluster, monkeypatch):
    cluster.submit()
    cluster.finish(100, 100, 100)
    collector.collect(cluster.places)
    job = cluster.submit(learned=True)
    assert cluster.queue.jobs[job].memory != "rusage[mem=4000]"
    cluster.kill(job, Ending.NODE_FULL)
    monkeypatch.setattr(time, "sleep", lambda _: collector.collect(cluster.places))
    Steward(cluster.sources, cluster.settings, cluster.places, cluster.queue)._ended(job, "failed")
    assert (cluster.queue.jobs[job].stage, cluster.queue.jobs[job].memory) == (Stage.WAITING, "rusage[mem=4000]")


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
