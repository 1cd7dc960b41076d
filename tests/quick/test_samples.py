"""What each format version stored still opens whole. A sample is never changed: a new version adds its own."""

import contextlib
import shutil
import sqlite3

import pytest

from jobcache.shared_fs import ledger, snapshot
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore.records import TypeReport
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.rig import ROOT


def samples(*names):
    return [path for name in names for path in sorted(ROOT.glob(f"tests/samples/*/{name}"))]


def sample_id(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("sample", samples("spool", "store.sql", "snapshot"), ids=sample_id)
def test_a_sample_opens_whole(tmp_path, sample):
    places = Places.of(Site(), tmp_path)
    places.prepare()
    if sample.name == "store.sql":
        with contextlib.closing(sqlite3.connect(places.store)) as store:
            store.executescript(sample.read_text())
    else:
        shutil.copytree(sample, places.shared / sample.name)
    if sample.name != "snapshot":
        collector.collect(places)
    mirror = Mirror(places)
    mirror.refresh()
    (estimate,) = mirror.lookup(1000, "ab" * 8).estimates
    assert (estimate.runs, estimate.demand_mib, estimate.evidence.tuned.reservation_mib) == (3, 100, 60)
    assert (mirror.lookup(1000, "cd" * 8).pinned_mib, mirror.reports()) == (512, (TypeReport("default"),))
    job_histories = list(snapshot.job_histories(places.snapshot, 1000, "runs"))
    assert [(job_history.run.timeline, job_history.decision.label) for job_history in job_histories] == [
        (((0.0, 100),), "solve")
    ] * 3
    assert [fault.count for fault in snapshot.read_faults(places.snapshot)] == [2]


@pytest.mark.parametrize("sample", samples("steward"), ids=sample_id)
def test_a_ledger_opens_whole(tmp_path, sample):
    places = Places.of(Site(), tmp_path)
    shutil.copytree(sample, places.ledgers)
    found = ledger.read(places, "1cf21e73e3f86f68")
    assert (found.ours, found.foreign, found.unreleased) == ((128,), (4000,), ("2",))
    assert [(each.kind, each.reservation_mib, each.walltime_s) for each in found.of_job(["2"], 9)] == [
        ("resized", 128, 0),
        ("requeued", 4000, 0),
        ("extended", 0, 600),
    ]


@pytest.mark.parametrize("sample", samples("store.sql"), ids=sample_id)
def test_a_stored_sample_is_reported_whole(jobfit, sample):
    places = Places.of(Site(), jobfit.directory / "state")
    places.prepare()
    with contextlib.closing(sqlite3.connect(places.store)) as store:
        store.executescript(sample.read_text())
    report = jobfit.json("report", "--user", 1000)
    assert (report["jobs"], report["memory"]["demand_gibh"] * 1024 * 3600) == (3, pytest.approx(3 * 100 * 0.5))
    assert [(row["label"], row["demand_mib"]) for row in report["advice"]] == [("solve", 100)]
