"""A change that a failing command or a crash cuts short at any step is finished, and a fault harms only its own job."""

import itertools
import time
from dataclasses import replace

import pytest

from esub.scheduler.queue import Stage
from jobcache.shared_fs import ledger, off_switch, snapshot
from jobcore.errors import JobfitError
from jobcore.records import Ending
from jobfit.steward import observing
from jobfit.steward.restoring import restore
from support.stewarding import Cluster
from tests.quick.test_phases import Planned


class Crash(BaseException):
    pass


def sabotage(patch, cluster, step, error):
    """Make one step fail. The moments before and after each call and each write of a ledger count as steps."""
    steps, reached = itertools.count(), []

    def wrapped(function):
        def trip():
            if next(steps) == step:
                reached.append(step)
                raise error

        def call(*arguments):
            trip()
            function(*arguments)
            trip()

        return call

    for name in ("requeue_held", "change", "release"):
        patch.setattr(cluster.queue, name, wrapped(getattr(cluster.queue, name)))
    for name in ("write", "write_opt_out"):
        patch.setattr(ledger, name, wrapped(getattr(ledger, name)))
    return reached


def cut_short(cluster, step, error, work):
    with pytest.MonkeyPatch.context() as patch:
        reached = sabotage(patch, cluster, step, error)
        try:
            work()
        except Crash:
            assert error is Crash
    assert reached


def lowered(directory):
    cluster = Cluster(directory)
    cluster.submit()
    cluster.finish(100, 100, 100)
    assert cluster.round()[0] < 200
    return cluster


def amendments(cluster):
    entries = ledger.read(cluster.places, cluster.decision.id)
    assert not ledger.marked_open(cluster.places)
    return entries.of_job(["0"], time.time() + 1) if entries else []


def state(cluster):
    job = cluster.queue.jobs["0"]
    return job.stage, job.held


errors = pytest.mark.parametrize("error", [Crash, JobfitError("refused")], ids=["crash", "failure"])


@errors
@pytest.mark.parametrize("step", range(1, 12))
def test_a_requeue_is_finished_from_any_step_even_while_off(tmp_path, step, error):
    cluster = lowered(tmp_path)
    cluster.kill("0", Ending.NODE_FULL)
    cut_short(cluster, step, error, cluster.round)
    off_switch.turn(cluster.places, off=True)
    assert (cluster.round(), state(cluster)) == ([4000], (Stage.WAITING, False))
    assert [entry.kind for entry in amendments(cluster)] == [ledger.RESIZED, ledger.REQUEUED]


@pytest.mark.parametrize("step", [0, 1, 2, 3, 5, 7, 9])
def test_an_attempt_is_neither_lost_nor_skipped_by_a_crash(tmp_path, step):
    cluster = Planned(tmp_path)
    cut_short(cluster, step, Crash, cluster.next_attempt)
    assert (cluster.round(), state(cluster)) == ([cluster.sizes[1]], (Stage.WAITING, False))
    assert cluster.queue.jobs["0"].walltime_s == cluster.decision.outcome.attempts[1][0]
    assert [entry.attempt for entry in amendments(cluster)] == [1]


@errors
@pytest.mark.parametrize("step", range(6))
def test_the_ledger_tells_what_a_resize_that_was_cut_short_has_done(tmp_path, step, error):
    cluster = Cluster(tmp_path)
    cluster.submit()
    cluster.finish(100, 100, 100)
    cut_short(cluster, step, error, cluster.round)
    off_switch.turn(cluster.places, off=True)
    (mib,) = cluster.round()
    assert [entry.reservation_mib for entry in amendments(cluster)] == ([mib] if step > 2 else [])
    off_switch.turn(cluster.places, off=False)
    assert cluster.round()[0] < 200


@errors
@pytest.mark.parametrize("step", range(1, 6))
def test_the_steward_finishes_a_restore_that_was_cut_short(tmp_path, step, error):
    cluster = lowered(tmp_path)
    off_switch.turn(cluster.places, off=True)
    cut_short(cluster, step, error, lambda: restore(cluster.settings, cluster.places, cluster.queue))
    assert cluster.round() == [4000]
    assert [entry.kind for entry in amendments(cluster)] == [ledger.RESIZED, ledger.RESTORED]


def held_by_a_refusal(directory):
    cluster = lowered(directory)
    cluster.kill("0", Ending.NODE_FULL)
    cluster.queue.refuses = True
    cluster.round()
    assert state(cluster) == (Stage.WAITING, True)
    return cluster


def test_a_job_that_the_scheduler_will_not_change_is_let_go_after_an_hour(tmp_path, monkeypatch):
    cluster = held_by_a_refusal(tmp_path)
    monkeypatch.setattr(observing, "now", lambda: time.time() + 3601)
    cluster.round()
    assert (state(cluster), [entry.kind for entry in amendments(cluster)]) == ((Stage.WAITING, False), [ledger.RESIZED])


def test_a_half_requeued_job_that_its_owner_kills_stays_dead(tmp_path):
    cluster = held_by_a_refusal(tmp_path)
    cluster.queue.refuses = False
    cluster.queue.set("0", stage=Stage.REQUEUEABLE, held=False)
    cluster.round()
    assert state(cluster) == (Stage.REQUEUEABLE, False)


def test_a_job_that_an_earlier_release_left_held_is_released_while_off(tmp_path):
    cluster = held_by_a_refusal(tmp_path)
    cluster.queue.refuses = False
    ledger.unmark(cluster.places, cluster.decision.id)
    off_switch.turn(cluster.places, off=True)
    assert (cluster.round(), state(cluster)) == ([4000], (Stage.WAITING, False))


def test_a_job_that_has_left_its_epilog_is_still_requeued(tmp_path):
    cluster = lowered(tmp_path)
    cluster.kill("0", Ending.NODE_FULL)
    cut_short(cluster, 2, Crash, cluster.round)
    cluster.queue.set("0", stage=Stage.OTHER, failed=True)
    assert (cluster.round(), state(cluster)) == ([4000], (Stage.WAITING, False))


def test_a_planned_job_with_a_description_of_its_own_gets_its_next_attempt(tmp_path):
    cluster = Planned(tmp_path)
    cluster.queue.set("0", decision_id="")
    assert (cluster.next_attempt(), state(cluster)) == (cluster.sizes[1], (Stage.WAITING, False))


def test_a_planned_job_whose_decision_has_left_the_snapshot_gets_its_next_attempt(tmp_path, monkeypatch):
    cluster, pages = Planned(tmp_path), snapshot.pages
    monkeypatch.setattr(snapshot, "pages", lambda at, uid, kind: [] if kind == "decisions" else pages(at, uid, kind))
    assert (cluster.next_attempt(), state(cluster)) == (cluster.sizes[1], (Stage.WAITING, False))


@pytest.mark.parametrize("path", ["steward/{}", "following/open/{}-0", "snapshot/users/1000/decisions-999999999"])
def test_a_file_that_cannot_be_read_harms_no_other_job(tmp_path, path):
    cluster = Cluster(tmp_path)
    first = cluster.queue.jobs[cluster.submit()].decision_id
    cluster.submit()
    cluster.finish(100, 100, 100)
    off_switch.turn(cluster.places, off=True)
    cluster.round()
    off_switch.turn(cluster.places, off=False)
    unreadable = cluster.places.shared / path.format(first)
    unreadable.unlink(missing_ok=True)
    unreadable.mkdir(parents=True)
    assert cluster.round()[1] < 200


def test_an_internal_error_with_one_job_harms_no_other(tmp_path):
    cluster = Cluster(tmp_path)
    broken = cluster.submit()
    cluster.submit()
    cluster.finish(100, 100, 100)
    cluster.queue.jobs[broken] = replace(cluster.queue.jobs[broken], cpus=None)
    assert [mib < 200 for mib in cluster.round()] == [False, True]
