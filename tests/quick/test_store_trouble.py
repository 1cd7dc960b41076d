"""A store that is damaged, lost, busy or on the wrong disk, and pages that are replaced while they are read."""

import contextlib
import errno
import os
import re
import shutil
import sqlite3
import time
from dataclasses import replace
from pathlib import Path

import pytest

from jobcache.shared_fs import mount_check, snapshot, spool
from jobcache.store import checkup, collector, schema
from jobcore.errors import JobfitError
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.deciding import made_up_run


@pytest.fixture
def places(tmp_path):
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()
    return places


def send(places, *records):
    spool.write_batch(places.outbox, records)
    spool.ship(places.outbox, places)
    collector.collect(places)


def zero_page(store, holding):
    with open(store, "r+b") as file:
        for found in re.finditer(holding, store.read_bytes()):
            file.seek(found.start() // 4096 * 4096)
            file.write(bytes(4096))


@pytest.mark.parametrize("holding", [b'"job100x"', b"end of a long record"], ids=["rows", "overflow"])
def test_a_damaged_store_does_not_replace_the_last_backup(jobfit, places, holding):
    long = replace(made_up_run(1, 500), unknown=(*["x" * 900] * 10, "end of a long record"))
    send(places, long, *(replace(made_up_run(1, n), job_id=f"job{n}x") for n in range(200)))
    jobfit("backup", "nightly.db")
    good = Path("nightly.db").read_bytes()
    zero_page(places.store, holding)
    assert "left as it was" in jobfit("backup", "nightly.db", status=1).err
    assert (Path("nightly.db").read_bytes(), list(Path().glob(".nightly*"))) == (good, [])
    assert jobfit.json("restore", "nightly.db")["runs"] == 201


def test_a_store_that_began_anew_does_not_replace_the_last_backup(jobfit, places):
    send(places, made_up_run(1, 1), made_up_run(1, 2))
    jobfit("backup", "nightly.db")
    shutil.rmtree(places.state)
    jobfit("cache", "list")  # which makes a new store
    assert "has 2 runs that" in jobfit("backup", "nightly.db", status=1).err
    shutil.rmtree(places.state)
    assert jobfit.json("restore", "nightly.db")["runs"] == 2


def test_a_backup_replaces_one_whose_other_runs_have_expired_and_one_that_is_damaged(jobfit, places):
    send(places, made_up_run(1, 1), made_up_run(1, time.time() - 100))
    jobfit("backup", "nightly.db")
    with collector._open_store(places, 1) as store:
        assert store.expire(time.time() - 86400)
    site = jobfit.file("site.yaml", "retention: 30d\n")
    assert jobfit.json("backup", "--site", site, "nightly.db")["runs"] == 1
    Path("nightly.db").write_text("garbage" * 1000)
    assert jobfit.json("backup", "nightly.db")["runs"] == 1


def test_a_backup_never_takes_the_place_of_a_pipe(jobfit):
    os.mkfifo("pipe")
    assert "needs a plain file" in jobfit("backup", "pipe", status=2).err
    assert Path("pipe").is_fifo()


def test_a_busy_store_is_not_called_broken(places, monkeypatch):
    send(places, made_up_run(1, 1))
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *words, **more: connect(*words, **more, timeout=0))
    with contextlib.closing(connect(places.store)) as holder:
        holder.execute("PRAGMA locking_mode = EXCLUSIVE")
        holder.execute("BEGIN EXCLUSIVE")
        for attempt in (collector.collect, collector.open_beside):
            with pytest.raises(JobfitError, match=r"is busy.*try again$"):
                attempt(places)
        assert [finding.level for finding in checkup.check_store(places)] == ["note"]


def test_a_reader_without_a_lock_notices_a_write(places):
    send(places, made_up_run(1, 1))
    os.utime(places.store, (0, 0))
    reader = schema._without_writing(places.store)
    send(places, made_up_run(1, 2))
    with pytest.raises(schema.Busy):
        reader.close()


@pytest.mark.parametrize(("kind", "problems"), [("nfs4", 1), ("lustre", 1), ("fuse.glusterfs", 1), ("xfs", 0)])
def test_doctor_wants_the_state_directory_on_a_local_disk(places, tmp_path, monkeypatch, kind, problems):
    (tmp_path / "mounts").write_text(f"server:/ / nfs rw 0 0\ndisk {tmp_path} {kind} rw 0 0\n")
    monkeypatch.setattr(mount_check, "MOUNTS", tmp_path / "mounts")
    assert sum(f"is on {kind}" in finding.text for finding in checkup.check_store(places)) == problems


@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOENT])
@pytest.mark.parametrize(("failures", "found"), [(1, 1), (2, 0)])
def test_a_page_that_is_replaced_is_read_again_and_then_skipped(places, monkeypatch, code, failures, found):
    send(places, made_up_run(1, 1))
    errors, read = [OSError(code, os.strerror(code))] * failures, Path.read_bytes

    def failing(path):
        if errors:
            raise errors.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", failing)
    assert len(list(snapshot.job_histories(places.snapshot, 1000, "runs"))) == found


def test_a_backup_of_a_state_directory_with_no_store_fails_and_makes_none(jobfit):
    assert "has no store" in jobfit("backup", "nightly.db", status=1).err
    assert list(jobfit.directory.rglob("key")) + list(jobfit.directory.rglob("*.db")) == []
