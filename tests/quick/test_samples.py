"""What each format version stored still opens whole. A sample is never changed: a new version adds its own."""

import contextlib
import shutil
import sqlite3

import pytest

from jobcache import collector, snapshot
from jobcache.mirror import Mirror
from jobcache.places import Places
from jobcache.site import Site
from support.rig import ROOT


@pytest.mark.parametrize("part", ["spool", "store", "snapshot"])
@pytest.mark.parametrize("sample", sorted((ROOT / "tests/samples").iterdir()), ids=lambda path: path.name)
def test_a_sample_opens_whole(tmp_path, sample, part):
    places = Places.of(Site(), tmp_path)
    places.prepare()
    if part == "store":
        with contextlib.closing(sqlite3.connect(places.store)) as store:
            store.executescript((sample / "store.sql").read_text())
    else:
        shutil.copytree(sample / part, places.shared / part)
    if part != "snapshot":
        collector.collect(places)
    mirror = Mirror(places)
    mirror.refresh()
    (estimate,) = mirror.lookup(1000, "ab" * 8).estimates
    assert (estimate.runs, estimate.demand_mib, estimate.evidence.tuned.reservation_mib) == (3, 100, 60)
    assert (mirror.lookup(1000, "cd" * 8).pinned_mib, mirror.swap_lack("default")) == (512, None)
    stories = list(snapshot.stories(places.snapshot, 1000, "runs"))
    assert [(story.run.timeline, story.decision.label) for story in stories] == [(((0.0, 100),), "solve")] * 3
    assert [fault.count for fault in snapshot.read_faults(places.snapshot)] == [2]
