"""From runs in the spool to what a submission is told."""

import json
import shutil
import sqlite3
from dataclasses import replace

import pytest

from jobcache.learning.samples import WINDOW
from jobcache.shared_fs import snapshot, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcache.store.merging import merge_parts
from jobcore.errors import JobfitError
from jobcore.records import Ending, Forget, Pin, Usage
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import Tag
from support.deciding import KEY, estimate, made_up_run

SIGNATURE = "ab" * 8


@pytest.fixture
def places(tmp_path):
    places = Places.of(Site(), tmp_path)
    places.prepare()
    return places


def learn(places, *records, uid=1000):
    spool.write_batch(places.spool, records)
    collector.collect(places)
    mirror = Mirror(places)
    mirror.refresh()
    return mirror.lookup(uid, SIGNATURE)


def good_runs(*demands, start=0, **more):
    return [made_up_run(demand, start + at, **more) for at, demand in enumerate(demands, 1)]


@pytest.mark.parametrize("demand", [0.5, 30, 1000, 500_000])
def test_three_runs_give_a_value_that_covers_demand_closely(demand):
    assert estimate("default", good_runs(demand, demand)).predict_mib is None
    values = [estimate("default", good_runs(*[demand] * runs)).predict_mib for runs in (3, 20)]
    assert demand < values[1] <= values[0] <= 1.5 * demand + 64


@pytest.mark.parametrize(
    "flaw", [{"ending": Ending.FAILED}, {"ending": Ending.WALLTIME}, {"gaps": ("lost",)}, {"expected_hosts": 2}]
)
def test_a_crash_or_an_incomplete_run_is_not_used_for_learning(flaw):
    assert estimate("default", good_runs(5, 5, 5, **flaw)).runs == 0


def test_a_kill_suspends_the_signature_and_stays_a_lower_bound():
    runs = [*good_runs(100, 100, 100), made_up_run(900, 10, Ending.NODE_FULL)]
    assert "suspended" in estimate("default", runs).withheld
    assert estimate("default", [*runs, *good_runs(100, 100, 100, start=20)]).predict_mib > 900


def test_a_failed_request_is_remembered_until_a_larger_one_succeeds():
    runs = [*good_runs(9, 9, 9, asked_mib=8000), made_up_run(9, 10, Ending.FAILED, asked_mib=2000)]
    assert estimate("default", runs).failed_mib == 2000
    assert estimate("default", [*runs, made_up_run(9, 11, asked_mib=4000)]).failed_mib is None


@pytest.mark.parametrize("share", [0.25, 0.8])
def test_a_program_that_takes_a_share_of_what_it_sees_does_not_ratchet_down(places, share):
    granted, grants = 4000, []
    for at in range(1, 3 * WINDOW):
        run = made_up_run(share * granted, at, granted_mib=granted, scheduler="slurm")
        granted = min(learn(places, run).estimates[0].predict_mib or 4000, 4000)
        grants.append(granted)
    assert min(grants) > share * 4000


def test_a_job_that_really_shrinks_is_learned_anew(places):
    learn(places, *good_runs(3000, 3000, 3000, scheduler="slurm"))
    lowered = good_runs(*[100] * WINDOW, start=10, granted_mib=3900, scheduler="slurm")
    assert learn(places, *lowered).estimates[0].predict_mib is None
    assert learn(places, made_up_run(100, 99, scheduler="slurm")).estimates[0].predict_mib < 200


def test_history_is_kept_by_user_signature_and_server_type(places):
    others = [*good_runs(700, 700, 700, uid=2000), *good_runs(800, 800, 800, signature="cd" * 8)]
    knowledge = learn(places, *good_runs(100, 100, 100), *good_runs(300, 300, 300, server_type="big"), *others)
    assert {e.server_type: e.demand_mib for e in knowledge.estimates} == {"big": 300, "default": 100}


def test_a_batch_shipped_twice_or_a_run_written_twice_counts_once(places):
    runs = good_runs(100, 100)
    batch = spool.write_batch(places.outbox, runs)
    for _ in range(2):
        places.spool.mkdir(parents=True, exist_ok=True)
        shutil.copy(batch, places.spool)
        collector.collect(places)
    assert learn(places, *runs).estimates[0].runs == 2


def test_pin_and_forget(places):
    assert learn(places, *good_runs(100, 100, 100), Pin(5, 1000, SIGNATURE, 512)).pinned_mib == 512
    assert learn(places, Forget(6, 1000, SIGNATURE)) is None
    assert learn(places, made_up_run(40, 7)).estimates[0].demand_mib == 40


def test_a_damaged_batch_is_set_aside_and_counted(places):
    batch = spool.write_batch(places.spool, good_runs(1, 2))
    batch.write_bytes(batch.read_bytes()[:-30])
    assert learn(places, made_up_run(100, 1)).estimates[0].runs == 2  # its whole line still counts
    assert (places.shared / "damaged" / batch.name).exists()
    assert [fault.kind for fault in snapshot.read_faults(places.snapshot)] == ["damaged-batch"]


def test_a_newer_format_is_refused_and_left_as_it_is(places):
    learn(places, made_up_run(1, 1))
    (places.spool / "batch").write_text('{"jobfit_spool": 2}\n')
    collector.collect(places)
    assert (places.spool / "batch").exists()
    sqlite3.connect(places.store).execute("PRAGMA user_version = 99")
    with pytest.raises(JobfitError, match="format 99 is newer"):
        collector.collect(places)


def test_a_lost_snapshot_or_mirror_is_made_again(places):
    known = learn(places, *good_runs(100, 100, 100))
    shutil.rmtree(places.snapshot)
    assert learn(places) == known
    assert len(list(snapshot.job_histories(places.snapshot, 1000, "runs"))) == 3
    for path in places.private.glob("mirror.db*"):
        path.write_bytes(b"garbage" * 1000)
    assert learn(places) == known


def test_a_run_republishes_its_own_signature_only_until_the_segments_are_joined(places, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_SEGMENTS", 3)
    learn(places, *(made_up_run(1, 1, signature=f"{n:016x}") for n in range(300)))
    counts = []
    for at in range(1, 6):
        assert learn(places, made_up_run(100, at)).estimates[0].runs == at
        segments = json.loads((places.snapshot / "manifest.json").read_text())["segments"]
        counts.append(len(list(snapshot.read_segment(places.snapshot, segments[-1][0]))))
    assert counts == [3, 3, 3, 303, 3]  # with the user's prior and the site's


def test_parts_add_up_over_hosts_and_not_over_time():
    def part(host, at, demand, **more):
        usage = Usage(exit_code=0, tasks=2, demand_mib=demand, swapin_delay_s=None if host == "b" else 1.0)
        return made_up_run(
            demand, at, **{"usage": usage, "hosts": (host,), "expected_hosts": 2, "leads": False, **more}
        )

    parts = [part("b", 2, 50, ending=Ending.FAILED), part("a", 1, 100, leads=True), part("b", 3, 70)]
    run = merge_parts(parts)
    assert (run.usage.demand_mib, run.usage.tasks, run.usage.swapin_delay_s) == (170, 6, None)
    assert (run.ending, run.incomplete) == (Ending.COMPLETED, ())
    assert merge_parts([*parts, replace(parts[2], ending=Ending.CEILING)]).ending is Ending.CEILING


def test_a_tag_opens_only_unchanged_for_its_user_and_site():
    tag = Tag("d" * 16, 1000, SIGNATURE, Resources(), Resources(2, 100))
    text = tag.seal(KEY)
    assert Tag.open(text, KEY, 1000) == tag
    assert not set(text) & set("\"' |,")
    for forged, key, uid in (
        (text, KEY, 1001),
        (text, KEY[::-1], 1000),
        (text[:9] + "A" + text[10:], KEY, 1000),
        ("é", KEY, 0),
    ):
        assert Tag.open(forged, key, uid) is None
