"""What `report` says of efficiency, GPUs, licences and waits, and the tallies that it adds up."""

import contextlib
import json
import re
import sqlite3
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobcache.shared_fs import spool
from jobcache.store import collector, reader, schema, tallies
from jobcache.store.database import Store
from jobcache.store.merging import merge_parts
from jobcore.cost import CpuOnlyNode, Holding, Node, UnsharedNode
from jobcore.records import Usage
from jobcore.resources import MemoryBasis, Notation, Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.context import Context
from jobfit.report import numbers
from jobfit.report.cluster import ClusterFacts
from support.deciding import made_up_run
from support.jobs import START, hour_of
from support.rig import ROOT

NODE = ("--node", "16:64GiB:4")
GPU_JOB = "sbatch -c 2 --mem=8G --gpus=4 --wrap ./train"


@pytest.fixture
def places(jobfit):
    return Places.of(Site(), jobfit.directory / "state")


@pytest.fixture
def report(jobfit, places):
    def of(*jobs, options=NODE):
        spool.write_batch(places.spool, [record for job in jobs for record in job])
        return jobfit.json("report", *options)

    return of


def mixed_jobs():
    return [
        hour_of(1, "sbatch -c 8 --mem=16G -A bio -p long --wrap ./a", cpus=2, gib=4, uid=4001, wait_s=600),
        hour_of(2, "sbatch -c 16 --mem=8G -A bio -p short --wrap ./b", cpus=16, gib=8, uid=4002, wait_s=60),
        hour_of(3, GPU_JOB, cpus=1, gib=4, uid=4003, gpus=4, gpu_util_pct=10.0, gpu_mem_mib=300),
        hour_of(4, "bsub -R rusage[mem=1024:vcs=2] ./sim", cpus=0.25, uid=4002, profile=((0, 2700), (1, 900))),
    ]


def test_one_command_says_who_wastes_most(report, jobfit):
    figures = report(*mixed_jobs())
    assert [(row["name"], row["unused_node_hours"]) for row in figures["users"]] == [
        ("4003", pytest.approx(0.9)),
        ("4001", 0.5 - 0.125),
        ("4002", 1 / 16 - 1 / 64),
    ]
    (bio,) = (row for row in figures["projects"] if row["name"] == "bio")
    assert (bio["cpu_efficiency"], bio["memory_efficiency"], bio["gpu_efficiency"]) == (18 / 24, 12 / 24, None)
    assert (bio["unused_cpu_hours"], bio["unused_gib_hours"]) == (6, 12)
    assert (bio["wait_s"], bio["longest_wait_s"]) == (330, 600)
    assert {row["name"]: row["wait_s"] for row in figures["queues"]} == {"long": 600, "short": 60, "": 0}
    text = " ".join(jobfit("report", *NODE, "--top", 2).out.split())
    assert re.search(r"Who wastes most, the first 2 of 3: user .* 4003 1 1 0.9 50% 50% 10% 3.6 0s 4001 1 ", text)


def test_one_command_says_whether_a_gpu_did_anything(report, jobfit):
    figures = report(*mixed_jobs(), hour_of(5, GPU_JOB, cpus=1))
    keys = ("gpu_hours", "used_gpu_hours", "idle_gpu_hours", "unmeasured_gpu_hours", "gpu_efficiency")
    assert [figures["efficiency"][key] for key in keys] == pytest.approx([8, 0.4, 3.6, 4, 0.1])
    assert [(row["job_id"], row["gpu_util_pct"]) for row in figures["idle_gpu_jobs"]] == [("3", 10)]
    for view in (jobfit("report").out, jobfit("report", "--html", "-").out):
        assert "GPUs were 10% busy: of 8 GPU-hours, 0.4 were used and 3.6 idle. The use of 4 was not measured." in view
        assert "Node-hours leave out 8 GPU-hours" in view


def test_many_small_idle_gpu_jobs_add_up_under_their_user(report, jobfit):
    small = [
        hour_of(number, "sbatch --gpus=1 --wrap ./a", uid=4005, gpus=1, gpu_util_pct=0.0) for number in range(5, 9)
    ]
    report(*mixed_jobs(), *small)
    assert "idle: user GPU-hours idle GPU use 4005 4 4 0% 4003 4 3.6 10%" in " ".join(jobfit("report").out.split())


def test_what_was_not_measured_is_no_waste(report):
    half_seen = hour_of(2, "sbatch -N 2 -n 8 --mem=8G --wrap ./a", cpus=0, gib=0.1)
    exclusive = hour_of(3, "sbatch --exclusive --mem=1G --wrap ./a", cpus=None)
    figures = report(hour_of(1, GPU_JOB, cpus=None), (replace(half_seen[0], expected_hosts=2), half_seen[1]), exclusive)
    sums = figures["efficiency"]
    assert (sums["unused_node_hours"], sums["cpu_efficiency"], sums["gpu_efficiency"]) == (0, None, None)


def test_less_memory_saves_nothing_for_a_job_that_holds_all_the_gpus(report, jobfit):
    job = hour_of(1, "sbatch --mem=64G --gpus=4 --wrap ./a", learned_mib=4096)
    assert report(job, options=("--node", "16:64GiB"))["saved_node_hours"] == 15 / 16
    site = jobfit.file("site.yaml", "server_types: {default: {memory: 64GiB, slots: 16, gpus: 4}}")
    for options in (NODE, ("--site", site)):
        figures = jobfit.json("report", *options)
        assert (figures["node_hours"], figures["saved_node_hours"], figures["uncounted_gpu_hours"]) == (1, 0, 0)


@pytest.mark.parametrize("node", [Node(4, 9000, 8), Node(64, 4096), CpuOnlyNode(8, 1, 2), UnsharedNode(2, 1, 3)])
def test_the_report_counts_node_hours_as_a_replay_does(report, monkeypatch, node):
    monkeypatch.setattr(ClusterFacts, "node_of", lambda *_: (node, False))
    assert report(hour_of(1, GPU_JOB))["node_hours"] == pytest.approx(node.hours(Holding(2, 8192, 3600, 4)))


def test_licence_hours_are_held_idle_or_unmeasured(report):
    busy_on_two_hosts = hour_of(5, "bsub -R rusage[vcs=1:spice=3] ./sim", cpus=1)
    rows = report(*mixed_jobs(), busy_on_two_hosts, hour_of(6, "bsub -R rusage[spice=1] ./sim", cpus=0))["licences"]
    keys = ("name", "jobs", "held_hours", "measured_hours", "idle_hours")
    assert [[row[key] for key in keys] for row in rows] == [["vcs", 2, 3, 2, 1.5], ["spice", 2, 4, 1, 1]]
    assert rows[0]["users"][0]["user"] == "4002"


@pytest.mark.parametrize(
    ("line", "util_pct", "advice"),
    [
        (GPU_JOB, 0.0, "--cpus-per-task=1 --mem=1400M; leave out --gpus or --gres=gpu, since no run used its GPUs"),
        (GPU_JOB, 60.0, "--mem=1400M"),
        (GPU_JOB, None, "--mem=1400M"),
        ("bsub -gpu num=4 -R rusage[mem=1400] ./train", 0.0, "leave out -gpu, since no run used its GPUs"),
    ],
)
def test_advice_keeps_the_cpus_of_working_gpus_and_drops_idle_ones(report, jobfit, line, util_pct, advice):
    used = {"gib": 1000 / 1024, "profile": ((0.9, 3600),), "gpus": 4, "gpu_util_pct": util_pct}
    report(*(hour_of(number, line, **used) for number in range(3)))
    assert jobfit("report", "--user", 1000).out.endswith(f"  {advice}\n")


def test_the_metrics_have_the_same_figures_and_the_dashboard_asks_only_for_them(report, jobfit):
    figures = report(*mixed_jobs())
    families = list(text_string_to_metric_families(jobfit("report", *NODE, "--prometheus", "-").out))
    samples = [sample for family in families for sample in family.samples]
    values = {(each.name, *each.labels.values()): each.value for each in samples}
    assert len(values) == len(samples)
    assert values["jobfit_user_unused_hours", "4003", "node"] == figures["users"][0]["unused_node_hours"]
    assert values["jobfit_efficiency_ratio", "gpu"] == figures["efficiency"]["gpu_efficiency"]
    assert values["jobfit_queue_wait_seconds", "long", "mean"] == 600
    assert values["jobfit_licence_hours", "vcs", "idle"] == 1.5
    for panel in json.loads((ROOT / "etc/grafana/jobfit.json").read_text())["panels"]:
        for target in panel["targets"]:
            for name, matches in re.findall(r"(jobfit_\w+)(?:\{(.*?)\})?", target["expr"].replace("$resource", "cpu")):
                wanted = dict(re.findall(r'(\w+)=~?"(.*?)"', matches))
                wanted.update(dict.fromkeys(re.findall(r"\{\{(\w+)", target["legendFormat"]), ".*"))
                found = [each.labels for each in samples if each.name == name]
                assert any(all(re.fullmatch(text, has[key]) for key, text in wanted.items()) for has in found), name


def test_a_users_text_stays_text_in_the_new_tables(report, jobfit):
    hostile = '<script>"\\\n\x1b[2J\udcf6'
    run, decision = hour_of(9, GPU_JOB, gpus=4, gpu_util_pct=0.0)
    report(*mixed_jobs(), (run, replace(decision, queue=hostile, project=hostile, licences=((hostile, 1),))))
    text = jobfit("report", "--html", "page", "--prometheus", "metrics").out
    assert ("\x1b" in text, "<script" in (jobfit.directory / "page").read_text()) == (False, False)
    families = text_string_to_metric_families((jobfit.directory / "metrics").read_text())
    assert any(each.labels.get("queue", "").startswith(hostile[:-1]) for family in families for each in family.samples)


def test_numbers_are_rounded_for_people():
    assert list(map(numbers.amount, (1234567.8, 99.96, 0.012345, 0))) == ["1,230,000", "100", "0.0123", "0"]
    assert list(map(numbers.duration, (0.26, 912.4, 11_111, 200_000))) == ["0.3s", "15m12s", "3h5m", "2d8h"]
    assert list(map(numbers.size, (999.2, 13_800, 16_384))) == ["1000 MiB", "13.5 GiB", "16 GiB"]


def part(host, seconds, **gpu):
    return made_up_run(0, 0, id="run", ended=seconds, hosts=(host,), usage=Usage(**gpu))


@pytest.mark.parametrize(
    ("other", "merged"),
    [
        (part("b", 100, gpus=1, gpu_util_pct=0.0, gpu_mem_mib=10), (4, 60, 510)),
        (part("a", 300, gpus=1, gpu_util_pct=0.0, gpu_mem_mib=900), (3, 40, 900)),
        (part("b", 100, gpus=1), (4, None, None)),
        (part("b", 100), (3, 80, 500)),
    ],
    ids=["another host", "a later step", "a host whose driver hangs", "a host with no GPU"],
)
def test_gpu_use_is_merged_over_a_jobs_hosts(other, merged):
    usage = merge_parts([part("a", 100, gpus=3, gpu_util_pct=80.0, gpu_mem_mib=500), other]).usage
    assert (usage.gpus, usage.gpu_util_pct, usage.gpu_mem_mib) == merged


def test_the_order_in_which_records_come_changes_no_figure(report, jobfit, places, tmp_path):
    run, decision = hour_of(1, "sbatch -N 2 --mem=8G --wrap ./a", learned_mib=4096)
    records = [run, replace(run, part="other", hosts=("node2",), leads=False, ended=run.ended + 60), decision]
    for record in (*records, *records):
        one_by_one = report([record])
    spool.write_batch(tmp_path / "other/shared/spool", reversed(records))
    assert (one_by_one["jobs"], one_by_one) == (1, jobfit.json("report", *NODE, "--state", tmp_path / "other"))


def test_a_run_that_cannot_be_added_up_is_kept_and_named(report, places, caplog):
    run, decision = hour_of(9, "sbatch --mem-per-cpu=1G --wrap ./a")
    odd = replace(decision, notation=Notation(MemoryBasis("cpus", count=0)))
    assert report(*mixed_jobs(), (odd, replace(run, granted=Resources(1, 7))))["jobs"] == 4
    assert ("1 stored runs are unreadable" in caplog.text, len(list(reader.all_job_histories(places)))) == (True, 5)


def test_a_store_that_can_only_be_read_gives_the_same_report(report, jobfit, monkeypatch):
    whole = report(*mixed_jobs())
    monkeypatch.setattr(schema, "for_reading", schema._without_writing)
    assert jobfit.json("report", *NODE) == whole


def test_expired_runs_leave_nothing_behind(report, jobfit, places):
    report(*mixed_jobs())
    with contextlib.closing(Store(places.store)) as store:
        store.expire(START + 7200 * 3)
    with contextlib.closing(sqlite3.connect(places.store)) as db:
        assert db.execute("SELECT count(*) FROM tally_groups UNION SELECT count(*) FROM tallies").fetchall() == [(2,)]
    assert [row["name"] for row in jobfit.json("report", *NODE)["users"]] == ["4003", "4002"]


def test_a_store_of_the_last_format_gives_the_same_report_before_during_and_after_its_upgrade(
    report, jobfit, places, monkeypatch
):
    report(*mixed_jobs())
    whole = [jobfit.json("report", *whose) for whose in ((), ("--user", 4002))]
    with contextlib.closing(sqlite3.connect(places.store)) as db:
        db.executescript("DROP TABLE tallies; DROP TABLE tally_groups; DROP TABLE untallied; PRAGMA user_version = 5")
    monkeypatch.setattr(Context, "catch_up", lambda _: None)
    for step in (lambda: None, lambda: Store(places.store).close(), lambda: collector.collect(places)):
        step()
        assert [jobfit.json("report", *whose) for whose in ((), ("--user", 4002))] == whole
    with contextlib.closing(sqlite3.connect(places.store)) as db:
        assert not tallies.is_behind(db)
