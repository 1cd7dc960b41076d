"""`jobfit tune` and `jobfit profile` with real processes. Outside the lab no job may go below its demand."""

import json
import os
import random
import signal
import subprocess
from dataclasses import asdict

import pytest

from jobfit.local.tuning.jobset import Job, JobSet
from jobfit.local.tuning.profiling import summarise
from support.curves import CURVES, GIB
from support.deciding import decide
from support.rig import wait_for

TUNE = ("tune", "--jobs", "jobs", "--node-memory", "200MiB", "--slots", "4")


def write_jobs(rig, workload, count, milliseconds=150):
    lines = [f"echo {n} >>ran; {workload} hold 20 {milliseconds}" for n in range(count)]
    (rig.directory / "jobs").write_text("\n".join(lines))
    return lines


def ran(rig):
    path = rig.directory / "ran"
    return sorted(map(int, path.read_text().split())) if path.exists() else []


def test_every_job_runs_once_and_a_failed_one_is_reported(rig, workload):
    lines = write_jobs(rig, workload, 9)
    text = "\r\n".join(["\ufeff# a sweep", "", *lines, 'echo "it\'s" broken >&2; exit 3 # on purpose', "if then"])
    (rig.directory / "jobs").write_bytes(text.encode())
    done = rig.jobfit(*TUNE, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, ran(rig)) == (1, list(range(9)))
    assert [(job["line"], job["exit_code"]) for job in result["failed"]] == [(12, 3), (13, 2)]
    assert (rig.directory / result["failed"][0]["output"]).read_text() == "it's broken\n"
    assert 20 < result["r_opt_mib"] < 60
    assert (result["parallelism"], [batch["parallelism"] for batch in result["batches"]]) == (3, [1])
    assert "no job may go below its demand" in result["reason"]
    assert result["chosen"] == "R_predict"
    assert rig.json("explain", "--json", "--", "sbatch", "--mem=200", "--wrap", lines[0])["changes"]

    again = rig.jobfit(*TUNE)
    assert ran(rig) == sorted(2 * list(range(9)))
    assert "line 12 failed with status 3" in again.stdout


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_it_carries_on_where_it_was_stopped(rig, workload, how):
    write_jobs(rig, workload, 10, 500)
    tune = subprocess.Popen(
        rig.command(*TUNE),
        cwd=rig.directory,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    wait_for(lambda: len(ran(rig)) >= 2)
    tune.send_signal(signal.SIGSTOP)
    assert "another `jobfit tune`" in rig.jobfit(*TUNE).stderr
    os.killpg(tune.pid, how)
    tune.send_signal(signal.SIGCONT)
    stderr = tune.communicate()[1]
    assert (tune.returncode, b"run the same command again" in stderr) in ((130, True), (-9, False))
    original = (rig.directory / "jobs").read_text()
    (rig.directory / "jobs").write_text(f"{original}\ntrue")
    assert "--restart" in rig.jobfit(*TUNE).stderr
    (rig.directory / "jobs").write_text(original)
    assert rig.json(*TUNE, "--json")["failed"] == []
    assert ran(rig) == list(range(10))


def test_a_second_copy_of_a_job_does_not_run(tmp_path):
    job = Job(1, "cd /tmp && ngspice -b deck_1.cir >/dev/null; echo ran")
    jobset = JobSet([job], tmp_path / "it's here", "local")
    script = jobset.script(job)
    outputs = [subprocess.run(["sh"], input=script, capture_output=True, text=True).stdout for _ in range(2)]
    assert (outputs, jobset.status(job)) == (["ran\n", ""], 0)
    plain = decide(["sbatch", "--wrap", job.command]).decision.signature
    assert {decide([program], stdin=script).decision.signature for program in ("bsub", "sbatch")} == {plain}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("# nothing\n", (), "no commands"),
        ("a\n\0\1", (), "jobs:2: this is not a command"),
        ("solve \\\n --more", (), "jobs:1: a command cannot go on"),
        ("sbatch job.sh", (), "tune does the submitting"),
        ("true", ("--node-memory", "200"), "has no unit"),
        ("true", ("--memory", "1GiB"), "does not fit"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(rig, text, options, message):
    (rig.directory / "jobs").write_text(text)
    done = rig.jobfit(*TUNE, *options)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_it_says_so_where_the_policy_resizes_nothing(rig, workload):
    write_jobs(rig, workload, 2)
    rig.write_policy("observe")
    assert ("enforce mode" in rig.jobfit(*TUNE).stderr, ran(rig)) == (True, [])


def test_profile_needs_swap(rig):
    done = rig.jobfit("profile", "--", "true")
    assert (done.returncode, "no job may go below its demand" in done.stderr) == (1, True)


def test_two_profiles_stand_side_by_side(rig):
    seeded = random.Random(0)
    for name in ("network", "NVMe"):
        curve = CURVES[f"3.6 {name}"]
        limits = (None, 28 * GIB, 24 * GIB, 20 * GIB)
        runs = {mib: [curve.run(mib or 28 * GIB, 0, seeded, server_type=name) for _ in range(9)] for mib in limits}
        profile = summarise(runs)
        (rig.directory / name).write_text(json.dumps({"profiles": [asdict(profile)]}))
        (swapin,) = (delay for delay in profile.points[-1].delays if delay.name == "swapin")
        assert abs(swapin.relative.mean - curve.delay(20 * GIB)) < 4 * swapin.relative.error
        assert (profile.swapping_starts_mib, round(profile.points[-1].memory_saved, 2)) == (24 * GIB, 0.23)
    done = rig.jobfit("profile", "--compare", "network", "--compare", "NVMe", "--plot", "both.svg")
    assert "network (node1)" in done.stdout.split("Slowdown in %")[1]
    assert "NVMe (node1)" in (rig.directory / "both.svg").read_text()
    assert "not a profile" in rig.jobfit("profile", "--compare", "site.yaml").stderr


def test_stagger_spreads_the_first_starts_over_a_job_s_time(rig, workload):
    write_jobs(rig, workload, 4, 1500)
    result = rig.json(*TUNE, "--json", "--stagger")
    first, second, third = ((rig.directory / result["directory"] / f"{n}.claim").stat().st_mtime for n in (2, 3, 4))
    assert result["parallelism"] >= 3
    assert (third - first > 0.3, first <= second <= third) == (True, True)
    assert "leave out --stagger" in rig.jobfit(*TUNE, "--stagger", "--on", "slurm").stderr
