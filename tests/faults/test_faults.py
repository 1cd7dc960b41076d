"""Real services under real faults. Every job that ran must be in the store, once."""

import contextlib
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import threading
import time

import pytest

from jobcache.shared_fs import snapshot, spool
from jobcache.store.reader import all_job_histories
from jobcore.errors import JobfitError
from jobcore.files import finished_files
from support.deciding import made_up_run
from support.rig import wait_for


def start(node, *seconds):
    """Each is registered by the time that it speaks."""
    jobs = [node.launch("sh", "-c", f"echo; sleep {each}") for each in seconds]
    for job in jobs:
        job.stdout.readline()
    return jobs


def finish(jobs):
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    return [job.job_id for job in jobs]


def stored(head):
    with contextlib.suppress(JobfitError, sqlite3.Error):
        return sorted(job_history.run.job_id for job_history in all_job_histories(head.places))
    return []


def assert_counted_once(head, job_ids):
    def published():
        return sorted(
            job_history.run.job_id for job_history in snapshot.job_histories(head.places.snapshot, os.getuid(), "runs")
        )

    wait_for(lambda: len(stored(head)) >= len(job_ids) <= len(published()), "every run", 90)
    assert stored(head) == published() == sorted(job_ids)
    assert {job_history.run.usage.tasks or 0 for job_history in all_job_histories(head.places)} <= {
        0,
        1,
        2,
        3,
    }  # no parts added up


@contextlib.contextmanager
def full(directory):
    with contextlib.suppress(OSError), open(directory / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    try:
        yield
    finally:
        (directory / "filler").unlink()


@pytest.mark.parametrize("seed", [1, 2])
def test_killing_each_service_at_random_moments(cluster, seed):
    (node, head), seeded, done = cluster, random.Random(seed), threading.Event()
    made_up = []

    def flood():  # through the submit service's outbox, so that it and the collector are caught at work
        while not done.wait(0.02):
            runs = [made_up_run(1, 1, uid=os.getuid(), job_id=f"x{len(made_up) + n}") for n in range(3)]
            spool.write_batch(node.places.outbox, runs)
            made_up.extend(run.job_id for run in runs)

    jobs, flooding = start(node, *(round(seeded.uniform(3, 15), 2) for _ in range(20))), threading.Thread(target=flood)
    flooding.start()
    try:
        for name in seeded.sample(["submit", "sidecar", "collector"] * 4, 12):
            time.sleep(seeded.uniform(0, 1))
            rig = head if name == "collector" else node
            rig.stop(name, signal.SIGKILL)
            rig.start(name)
    finally:
        done.set()
        flooding.join()
    assert_counted_once(head, [*finish(jobs), *made_up])


@pytest.mark.parametrize("disk", ["the node's", "the shared", "the collector's"])
def test_a_full_disk(cluster, disk):
    node, head = cluster
    before = finish(start(node, 0.1))
    assert_counted_once(head, before)
    jobs = start(node, 1, 1, 1)
    places = {"the node's": node.places.state, "the shared": node.places.shared, "the collector's": head.places.state}
    with full(places[disk]):
        during = finish([*jobs, *start(node, 0.1)])
        time.sleep(3)
        assert stored(head) in ([], before)
    assert_counted_once(head, [*before, *during])


def test_the_shared_filesystem_goes_away_and_comes_back(cluster, mount):
    node, head = cluster
    before = finish(start(node, 0.1))
    assert_counted_once(head, before)
    signature = node.job_history(before[0]).run.signature
    cover = mount(node.places.shared)  # as an unmounted one does, it shows an empty directory
    during = finish(start(node, 0.1, 0.1))
    wait_for(
        lambda: "is not mounted" in head.log("collector") and "is not mounted" in node.log("sidecar"), "both to notice"
    )
    assert (list(cover.iterdir()), "is not mounted" in node.jobfit("doctor").stdout) == ([], True)
    subprocess.run(["umount", "--lazy", cover], check=True)
    assert_counted_once(head, [*before, *during])
    assert node.job_history(during[0]).run.signature == signature


def test_a_spool_that_is_deleted_is_filled_again(cluster):
    node, head = cluster
    before = finish(start(node, 0.1))
    assert_counted_once(head, before)
    head.stop("collector")
    lost = finish(start(node, 0.1, 0.1))
    wait_for(lambda: sum(path.read_bytes().count(b'["run",') for path in finished_files(node.places.spool)) == 2)
    shutil.rmtree(node.places.spool)
    head.start("collector")
    assert_counted_once(head, [*before, *lost, *finish(start(node, 0.1))])
