"""One bad record, user, clock or file harms only itself."""

import base64
import contextlib
import json
import os
import sqlite3
import subprocess
import time
from dataclasses import replace

import pytest

from esub.pipeline import Pipeline
from esub.service import queries
from esub.settings import VERSION, Settings
from esub.signature.digests import digest
from esub.submit import answer
from jobcache.learning import r_predict
from jobcache.shared_fs import snapshot, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector, reader
from jobcache.store.checkup import check_ledgers, check_store
from jobcache.store.database import Store
from jobcache.store.merging import merge_parts
from jobcore.files import finished_files
from jobcore.records import Ending, Fault, NodeState, Origin, Pin, Tuned, Usage
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support import costly
from support.deciding import ALICE, KEY, made_up_run, policy_of

SIGNATURE, DAY = "ab" * 8, 86400


@pytest.fixture
def places(tmp_path):
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()
    return places


def send(places, *records):
    spool.write_batch(places.spool, records)
    collector.collect(places)


def known(places, uid=1000):
    with contextlib.closing(Mirror(places)) as mirror:
        mirror.refresh()
        return mirror.lookup(uid, SIGNATURE)


def faults(places):
    return {fault.kind: fault.count for fault in snapshot.read_faults(places.snapshot)}


def good_runs(count=3, **more):
    return [made_up_run(100, time.time() - 60 + n, **more) for n in range(count)]


BAD = {
    "tiny input": made_up_run(1, 1, input_mib=1e-200),
    "no number": made_up_run(float("nan"), 1),
    "infinite time": made_up_run(1, float("inf")),
    "negative demand": made_up_run(-5, 1),
    "ends before it starts": made_up_run(1, 9000, ended=5),
    "absurd limit": made_up_run(1, 1, requested=Resources(limit_mib=10**30)),
    "tab in the signature": made_up_run(1, 1, signature="a\tb"),
    "text that is no Unicode": made_up_run(1, 1, server_type="\udc80"),
    "absurd pin": Pin(1, 1000, SIGNATURE, 10**20),
    "absurd count": Fault(1, "node", "hook-failed", 10**18),
    "absurd tuning": Tuned(1, 1000, SIGNATURE, "default", 1, 1, 1e300),
}


@pytest.mark.parametrize("record", BAD.values(), ids=BAD)
def test_a_bad_record_is_set_aside_and_counted_and_its_batch_is_kept(places, record):
    first, *rest = good_runs()
    send(places, first, record, *rest)
    (aside,) = finished_files(places.damaged)
    assert (known(places).estimates[0].runs, faults(places)) == (3, {"damaged-batch": 1})
    assert (len(aside.read_text().splitlines()), finished_files(places.spool)) == (2, [])


@pytest.mark.parametrize("lie", [{"input_mib": 1e-200}, {"floor_mib": 10**30}, {"own_name": "a\0"}, {"label": 5}])
def test_a_hint_out_of_bounds_is_ignored_and_counted(lie):
    payload = base64.b64encode(json.dumps({"digest": "d", "label": "lie", **lie}).encode()).decode()
    message = costly.slurm(**{"env.JOBFIT_HINT": f":{digest('solve')}.{payload}"})
    result = answer(Pipeline(Settings(VERSION, Site(), policy_of("default")), KEY), ALICE, message)
    assert (result.result.record.label, result.fault) == ("solve", "invalid-hint")


def test_a_signature_that_cannot_be_learned_stops_no_other(places, monkeypatch):
    learn = r_predict.estimate_from

    def fail_on_one_run(name, runs, *more):
        if len(runs) == 1:
            raise ZeroDivisionError
        return learn(name, runs, *more)

    monkeypatch.setattr(r_predict, "estimate_from", fail_on_one_run)
    send(places, *good_runs(1, uid=7), *good_runs())
    assert (known(places, 7), known(places).estimates[0].runs, faults(places)) == (None, 3, {"not-learned": 1})


def test_what_an_earlier_release_stored_out_of_bounds_misleads_no_report(jobfit, places, caplog):
    send(places, *good_runs())
    with contextlib.closing(Store(places.store)) as store:
        store.add([("old", [replace(BAD["absurd limit"], signature="cd" * 8)])])
    assert (jobfit.json("report")["jobs"], jobfit.json("replay")["jobs"]) == (3, 3)
    assert "1 stored runs are unreadable or out of bounds" in caplog.text


def test_one_users_flood_waits_in_the_backlog_while_the_others_are_learned(places, monkeypatch):
    monkeypatch.setattr(collector, "RECORDS_OF_A_USER", 10)
    monkeypatch.setattr(collector, "_BACKLOG_S", 0)
    spool.write_batch(places.spool, [*good_runs(50, uid=7), *good_runs()])
    pace = collector.Pace()
    with contextlib.closing(Store(places.store)) as store:
        collector.run_round(places, store, pace)
    assert (known(places, 7).estimates[0].runs, known(places).estimates[0].runs, pace.behind) == (10, 3, True)
    collector.collect(places)
    assert len(list(reader.all_job_histories(places))) == 53


def killed(uid, at, host):
    return made_up_run(1, at, Ending.NODE_FULL, uid=uid, hosts=(host,), decision_id="0" * 16)


def test_a_fast_clock_hides_no_other_nodes_kills(places):
    send(places, killed(1, time.time() + 7200, "fast"))
    send(places, killed(2, time.time(), "good"))
    assert {each.uid for each in snapshot.read_killed_runs(places.snapshot)} == {1, 2}
    assert [(fault.host, fault.kind) for fault in snapshot.read_faults(places.snapshot)] == [("fast", "clock-ahead")]


def test_one_users_kills_crowd_out_nobody_elses(places, monkeypatch):
    monkeypatch.setattr("jobcache.store.database.MAX_CASUALTIES", 3)
    send(places, killed(2, time.time() - 9, "a"), *(killed(1, time.time(), "a") for _ in range(5)))
    assert [each.uid for each in snapshot.read_killed_runs(places.snapshot)] == [1, 1, 1, 2]
    assert faults(places) == {"kill-unheard": 2}


@pytest.mark.parametrize("skews", [(0, 4 * DAY), (-4 * DAY, 0)], ids=["another is fast", "it is slow"])
def test_no_clock_hides_a_node_without_swap(places, skews):
    send(places, NodeState(time.time() + skews[0], "bare", "default", "no swap"))
    send(places, NodeState(time.time() + skews[1], "other", "default"))
    assert snapshot.read_manifest(places.snapshot).swapping == (("default", "no swap on bare"),)


def test_a_run_from_next_year_does_not_push_out_the_others(places):
    send(places, *good_runs(6), made_up_run(50, time.time() + 400 * DAY))
    estimate = known(places).estimates[0]
    assert (estimate.runs, estimate.latest <= time.time() + 1) == (7, True)


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 0), os.unlink], ids=["truncated", "gone"])
def test_a_lost_store_is_named_and_rebuilt_from_the_snapshot_which_is_kept(places, harm, caplog):
    send(places, *good_runs(), Pin(time.time(), 1000, SIGNATURE, 512), Fault(1, "node", "hook-failed"))
    harm(places.store)
    assert [finding.level for finding in check_store(places)] == ["problem"]
    send(places, *good_runs(1))
    assert (known(places).estimates[0].runs, known(places).pinned_mib, faults(places)) == (4, 512, {"lost-store": 1})
    assert len(list(snapshot.job_histories(places.snapshot, 1000, "runs"))) == 4
    assert len(list(snapshot.job_histories(next(places.damaged.iterdir()), 1000, "runs"))) == 3
    assert f"{places.store} was empty or gone" in caplog.text


def test_a_store_that_is_cut_in_half_is_named_and_left_as_it_is(jobfit, places):
    send(places, *good_runs())
    os.truncate(places.store, size := places.store.stat().st_size // 2)
    assert f"{places.store}: " in jobfit("report", status=1).err
    assert (places.store.stat().st_size, [finding.level for finding in check_store(places)]) == (size, ["problem"])


@pytest.mark.parametrize("size", [0, 100, 8192])
def test_a_mirror_that_is_cut_short_under_its_reader_heals(places, size):
    send(places, *good_runs())
    with contextlib.closing(Mirror(places)) as mirror:
        mirror.refresh()
        mirror.lookup(1000, SIGNATURE)
        os.truncate(places.private / "mirror.db", size)
        send(places, *good_runs(1))
        mirror.refresh()
        assert mirror.lookup(1000, SIGNATURE).estimates[0].runs == 4
    assert known(places).estimates[0].runs == 4


@pytest.mark.parametrize("size", [0, 700])
def test_a_page_that_is_cut_short_is_noticed_by_its_reader_and_published_again(places, size):
    send(places, *good_runs())
    os.truncate(*snapshot.pages(places.snapshot, 1000, "runs"), size)
    assert list(snapshot.job_histories(places.snapshot, 1000, "runs", "no such job")) == []
    collector.collect(places)
    assert (len(list(snapshot.job_histories(places.snapshot, 1000, "runs"))), faults(places)) == (
        3,
        {"damaged-page": 1},
    )


def test_a_damaged_manifest_is_counted_and_published_again(places):
    send(places, *good_runs())
    os.truncate(places.snapshot / "manifest.json", 20)
    collector.collect(places)
    assert (known(places).estimates[0].runs, faults(places)) == (3, {"damaged-snapshot": 1})


def test_doctor_names_a_damaged_ledger(places):
    places.ledgers.mkdir(parents=True)
    (path := places.ledgers / ("0" * 16)).write_text('{"jobfit_led')
    assert [finding.text.startswith(f"{path} is damaged") for finding in check_ledgers(places)] == [True]


def test_parts_that_come_one_by_one_and_twice_add_up_as_they_would_together(places):
    def part(number):
        usage = Usage(exit_code=0, tasks=1, cpu_s=2, demand_mib=10 * (number % 5), elapsed_s=0.5)
        return made_up_run(0, number + 1, id="run", usage=usage, hosts=(f"n{number % 3}",), leads=number == 4)

    parts = list(map(part, range(12)))
    for each in (*parts, *parts):
        send(places, each)
    (job_history,) = reader.all_job_histories(places)
    assert job_history.run == merge_parts(parts)
    with contextlib.closing(sqlite3.connect(places.store)) as db:
        assert db.execute("SELECT count(*) FROM parts").fetchone() == (4,)  # three hosts, and the job's own command


def test_an_import_skips_just_the_jobs_that_were_measured(places):
    send(places, made_up_run(1, 1000, job_id="7", job_aliases=("5_2",)))
    jobs = [("7", 1290), ("5_2", 710), ("7", 1400), ("70", 1000), ("node1", 1000)]
    runs = [made_up_run(1, at, job_id=job, imported=Origin("csv", "", at)) for job, at in jobs]
    assert [collector.add_imported(places, [run]) for run in runs] == [0, 0, 1, 1, 1]


def test_cache_list_goes_on_past_one_reply(jobfit, places, monkeypatch):
    monkeypatch.setattr(queries, "MAX_LISTED", 4)
    monkeypatch.setattr("jobfit.commands.cache.MAX_LISTED", 4)
    send(places, *(made_up_run(1, 1, uid=os.getuid(), signature=f"{n:016x}") for n in range(9)))
    assert len({row["signature"] for row in jobfit.json("cache list")["signatures"]}) == 9


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&-"])
def test_run_with_a_closed_stream_gives_the_jobs_status(rig, closed):
    command = ["sh", "-c", f'exec "$@" {closed}', "sh", *rig.command("run", "--", "sh", "-c", "exit 3")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "")
