"""Shipping, damage, retention and backup."""

import contextlib
import os
import shutil
import sqlite3
import time
from dataclasses import replace

import pytest

from jobcache.shared_fs import keys, mount_check, snapshot, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector, publish
from jobcache.store.database import Store
from jobcore.files import finished_files
from jobcore.records import DecisionRecord, Fault, Outcome, Pin
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.deciding import made_up_run

SIGNATURE, OTHER = "ab" * 8, "cd" * 8


@pytest.fixture
def places(tmp_path):
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()
    return places


def send(places, *records):
    spool.write_batch(places.outbox, records)
    spool.ship(places.outbox, places)
    collector.collect(places)


def runs_known(places, signature=SIGNATURE):
    with contextlib.closing(Mirror(places)) as mirror:
        mirror.refresh()
        knowledge = mirror.lookup(1000, signature)
    return knowledge and sum(estimate.runs for estimate in knowledge.estimates)


def faults(places):
    return {fault.kind: fault.count for fault in snapshot.read_faults(places.snapshot)}


def test_batches_that_wait_together_go_as_one_but_for_a_damaged_one(places):
    batches = [spool.write_batch(places.outbox, [made_up_run(1, at)]) for at in range(5)]
    batches[2].write_bytes(batches[2].read_bytes()[:-9])
    spool.ship(places.outbox, places)
    assert (len(finished_files(places.spool)), finished_files(places.outbox)) == (2, [])
    collector.collect(places)
    assert (runs_known(places), faults(places)) == (4, {"damaged-batch": 1})


def test_what_is_sent_again_to_a_new_spool_counts_once(places):
    send(places, made_up_run(1, 1), Fault(1, "node", "hook-failed"))
    spool.write_batch(places.outbox, [made_up_run(1, 2)])
    spool.ship(places.outbox, places)
    shutil.rmtree(places.spool)
    send(places, made_up_run(1, 3))
    assert (runs_known(places), faults(places)) == (3, {"hook-failed": 1})


def test_an_empty_mount_point_gets_neither_a_new_key_nor_a_run(places, tmp_path):
    places = replace(places, shared=tmp_path / "mount")
    key = keys.shared_key(places)
    places.shared.rename(tmp_path / "away")
    spool.write_batch(places.outbox, [made_up_run(1, 1)])
    for action in (keys.shared_key, collector.collect, lambda places: spool.ship(places.outbox, places)):
        with pytest.raises(mount_check.Away):
            action(places)
    assert (places.shared.exists(), len(finished_files(places.outbox))) == (False, 1)
    assert keys.shared_key(replace(places, shared=tmp_path / "moved")) == key


def test_a_value_that_the_store_cannot_hold_costs_only_its_own_batch(places):
    for uid in (1000, 1 << 70, 1000):
        spool.write_batch(places.spool, [made_up_run(1, 1, uid=uid)])
    collector.collect(places)
    assert (runs_known(places), faults(places), len(finished_files(places.damaged))) == (2, {"damaged-batch": 1}, 1)


def test_a_damaged_segment_is_set_aside_and_never_believed(places):
    send(places, made_up_run(100, 1))
    (segment,) = finished_files(places.snapshot / "learned")
    segment.write_bytes(segment.read_bytes().replace(b'"demand_mib":100', b'"demand_mib":900'))
    with pytest.raises(snapshot.DamagedSegment):
        runs_known(places)
    send(places)
    assert (runs_known(places), faults(places)) == (1, {"damaged-snapshot": 1})
    assert (places.damaged / segment.name).exists()


def test_a_copy_that_keeps_up_does_not_read_the_joined_segments(places, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_SEGMENTS", 2)
    send(places, made_up_run(1, 1, signature=OTHER))
    runs_known(places)
    read, lengths = snapshot.read_segment, []
    monkeypatch.setattr(snapshot, "read_segment", lambda *a: lengths.append(len(list(read(*a)))) or read(*a))
    for at in range(1, 8):
        send(places, made_up_run(1, at))
        assert runs_known(places) == at
    assert lengths == [3] * 7  # the signature, and the two priors
    (places.private / "mirror.db").unlink()
    assert (runs_known(places), runs_known(places, OTHER)) == (7, 1)


def test_pages_beyond_the_allowance_wait_for_the_next_round(places):
    with contextlib.closing(Store(places.store)) as store:
        store.add([("batch", [made_up_run(1, 1, uid=uid) for uid in range(4)])])
        places.snapshot.mkdir(parents=True)
        for done in range(1, 5):
            publish.publish(store, places.snapshot, page_bytes=1)
            assert len(snapshot.users(places.snapshot)) == done


def test_retention_drops_old_runs_with_all_that_they_taught_and_keeps_pins(places):
    def job(at, signature):
        decision = DecisionRecord(
            f"{signature}{at}",
            at,
            1000,
            "lsf",
            signature,
            "secret" * (signature == OTHER),
            "",
            "",
            Resources(),
            Outcome(Resources()),
        )
        return decision, made_up_run(1, at, signature=signature, decision_id=decision.id)

    send(places, *job(1, SIGNATURE), *job(200, SIGNATURE), *job(2, OTHER), Pin(1, 1000, "ef" * 8, 512))
    with contextlib.closing(Store(places.store)) as store:
        assert [store.expire(100), store.expire(100)] == [True, False]
    send(places)
    assert (runs_known(places), runs_known(places, OTHER), runs_known(places, "ef" * 8)) == (1, None, 0)
    assert [len(list(snapshot.job_histories(places.snapshot, 1000, kind))) for kind in ("runs", "decisions")] == [1, 1]
    with contextlib.closing(sqlite3.connect(places.store)) as db:
        assert "secret" not in "".join(db.iterdump())


def test_a_backup_brings_back_the_history_and_the_key_on_a_new_machine(jobfit, places):
    key = keys.shared_key(places)
    send(places, made_up_run(1, 1), made_up_run(1, 2))
    assert jobfit.json("backup", "copy")["runs"] == 2
    assert os.stat("copy").st_mode & 0o077 == 0
    shutil.rmtree(places.state)
    assert jobfit.json("restore", "copy") == {"file": "copy", "runs": 2, "set_aside": None}
    assert (runs_known(places), keys.shared_key(places)) == (2, key)


def test_a_restore_keeps_the_old_store_and_gets_the_last_day_back_from_the_writers(jobfit, places):
    send(places, made_up_run(1, 1))
    jobfit("backup", "copy")
    send(places, made_up_run(1, 2))
    places.store.write_bytes(b"garbage" * 1000)
    assert os.path.getsize(jobfit.json("restore", "copy")["set_aside"]) == 7000
    send(places, made_up_run(1, time.time()))
    assert runs_known(places) == 3


def test_a_restore_refuses_what_is_no_backup_or_another_sites(jobfit, places):
    jobfit("cache", "list")  # which makes a store
    jobfit("backup", "copy")
    assert "not a whole backup" in jobfit("restore", jobfit.file("text", "hello" * 100), status=2).err
    (places.shared / "key").write_bytes(bytes(32))
    assert "another key" in jobfit("restore", "copy", status=1).err
    with collector.sole_collector(places):
        assert "stop that one first" in jobfit("restore", "copy", status=1).err
