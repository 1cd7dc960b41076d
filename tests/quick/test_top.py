"""`jobfit top`, and what `why` shows of a job's use."""

import json
import os
import pty
import select
import subprocess

import pytest

from esub.service import queries, running_jobs
from jobcache.shared_fs import live
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.why import use
from support.gpus import stand_in, using
from support.live import job, report
from support.rig import Rig, wait_for


@pytest.fixture
def places(tmp_path):
    running_jobs.of_everyone.cache.clear()
    places = Places.of(Site(), tmp_path / "state")
    places.prepare()
    gpus = {"gpus": 2, "gpu_util_pct": 0, "gpu_mem_mib": 3000, "gpu_idle_s": 7300}
    report(places, "n1", [job(1), job(2, 60001, **gpus), job(3, state=live.HELD)], is_full=True, is_closed=True)
    report(places, "n2", [job(4, hosts="n2", cpu_idle_s=600), job(5, hosts="n2", gpus=1)], is_full=True)
    report(places, "n3", [job(6, hosts="n3", cpu_idle_s=9000)], age_s=400)
    return places


def test_top_shows_what_jobs_asked_hold_and_use_and_which_nodes_need_a_look(jobfit, places):
    lines = [" ".join(line.split()) for line in jobfit("top").out.splitlines()]
    assert lines[:5] == [
        "6 jobs: 2 idle, 1 waiting for memory. 3 GPUs: 2 idle",
        "3 nodes: 2 full, 1 closed, 1 silent",
        "full: n[1-2]",
        "closed: n1",
        "silent, for at least 6m: n3",
    ]
    assert lines[8] == "2 60001 n1 1d1h 1.5 / 2 / 8 900M / 2G / 16G 2 0% 2.9G GPUs 2h1m running"
    assert lines[-2].endswith("1 ? ? running")
    assert lines[-1].endswith("16G last heard 6m ago")


def test_only_jobs_that_are_known_to_be_idle_count_as_idle(jobfit, places):
    shown = jobfit.json("top", "--idle")
    assert [(each["job_id"], each["idle_s"]) for each in shown["jobs"]] == [("2", 7300), ("4", 600)]
    assert [node["is_silent"] for node in shown["nodes"]] == [False, False, True]


def test_a_user_sees_only_their_own_jobs(places):
    def ask(**fields):
        return queries.consult(places, 60001, {"op": "running", **fields})

    assert [row[1] for row in json.loads(ask()["result"])[1]] == ["2"]
    assert "refused" in ask(uid=str(os.getuid()))
    assert json.loads(ask(job="1", runs="1")["result"])[1] == []


@pytest.mark.parametrize(("idle_s", "expected"), [([500, 300], 300), ([500, None], None), ([500], None)])
def test_a_job_on_several_hosts_is_added_up_and_is_idle_only_if_all_say_so(places, idle_s, expected):
    for number, seconds in enumerate(idle_s):
        report(places, f"m{number}", [job(7, hosts=f"m{number}", expected_hosts=2, cpu_idle_s=seconds)])
    (whole,) = [each for each in live.read_cluster(places).jobs if each.job_id == "7"]
    assert (whole.used_mib, whole.cpu_idle_s) == (900 * len(idle_s), expected)


@pytest.mark.parametrize("text", ["", "{}", "[2, [], []]", "[1, [], []]", '[1,["n",60,1,0,1,0,false,false],[[1]]]'])
def test_a_report_that_cannot_be_read_hides_no_other(places, caplog, text):
    (places.live / "nodes/bad").write_text(text)
    assert len(live.read_cluster(places).jobs) == 6
    assert "bad is left out" in caplog.text


def test_a_jobs_own_id_cannot_move_the_cursor(jobfit, places):
    report(places, "n4", [job("\x1b[2J\n9", hosts="n4")])
    assert "?[2J 9" in jobfit("top").out


def test_at_a_terminal_top_renews_itself_until_q(rig, places):
    ours, theirs = pty.openpty()
    top = subprocess.Popen(rig.command("top"), stdin=theirs, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "150"})
    seen = bytearray()

    def shows(text):
        os.write(ours, b" ")
        seen.extend(os.read(ours, 1 << 16) if select.select([ours], [], [], 0.2)[0] else b"")
        return text in seen

    try:
        wait_for(lambda: shows(b"Press q"))
        report(places, "n9", [job(987654, hosts="n9")])
        wait_for(lambda: shows(b"987654"))
        os.write(ours, b"q")
        assert top.wait(20) == 0
    finally:
        top.kill()


def test_the_chart_shows_peaks_nothing_and_the_unknown_apart():
    curves = live.Curves("", ((0, 100), (50, 800), (50.1, 100)), ((0, 2), (48, 0)), ((0, None), (24, 50)))
    memory, cpus, gpus, axis = use.chart(curves, 96).splitlines()
    assert memory == f"memory  {'▁' * 25}█{'▁' * 22}  at most 800 MiB"
    assert cpus == f"CPUs    {'█' * 24}{'_' * 24}  at most 2.0"
    assert gpus == f"GPUs    {'?' * 12}{'▄' * 36}  at most 50%"
    assert axis.split() == ["0", "1m36s"]


def test_a_real_sidecar_reports_its_jobs_and_their_runs_keep_the_curves(tmp_path, monkeypatch):
    library = stand_in(tmp_path / "nvml", 2)
    monkeypatch.setenv("PYTHONPATH", str(library))
    with Rig(tmp_path, site={"node": {"report_interval": "1s"}}) as rig:
        rig.install().start("submit", "sidecar", "collector")
        idle, busy = (
            rig.launch("-gpu", "num=1", f"{using(library, gpu, 500, percent)}; read line", stdin=subprocess.PIPE)
            for gpu, percent in enumerate((0, 90))
        )

        def settled():
            jobs = {each.job_id: each for each in live.read_cluster(rig.places).jobs if each.elapsed_s > 4}
            return len(jobs) == 2 and (jobs[idle.job_id].cpu_idle_s or 0) > 2 and jobs

        jobs = wait_for(settled)
        assert (jobs[idle.job_id].gpu_util_pct, jobs[idle.job_id].gpu_idle_s > 2) == (0, True)
        assert (jobs[busy.job_id].gpu_mem_mib, jobs[busy.job_id].gpu_idle_s, jobs[busy.job_id].cpu_idle_s) == (
            500,
            0,
            0,
        )
        assert "GPUs now    1, 0% busy, with 500 MiB of GPU memory, idle for" in rig.jobfit("why", idle.job_id).stdout
        assert rig.json("why", idle.job_id, "--json")["gpu_mem_mib"] == 500
        busy.stdin.write("\n")
        assert rig.finish(busy).gpu_timeline[-1][1] == 90
        assert "at most 90%" in rig.jobfit("why", busy.job_id).stdout
        assert "Traceback" not in rig.log("sidecar")
