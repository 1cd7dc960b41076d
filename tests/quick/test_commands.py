"""The jobfit command, as a user types it."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from esub.lsf.checkup import check_hooks
from esub.slurm.checkup import compare_slurm
from jobcore.site.model import Site
from support.rig import ROOT, Rig, wait_for

ASKING = ("bsub", "-M", "4000", "-R", "rusage[mem=4000]")
HOLD = (sys.executable, "-c", "b = bytes([1]) * (60 << 20); import time; time.sleep(0.2)")


def run(rig, *words, **options):
    done = rig.jobfit("run", "--report", "report.json", "--", *words, **options)
    return done, json.loads((rig.directory / "report.json").read_text())


def test_a_circuit_simulation_goes_all_the_way_round(rig, needs):
    needs(shutil.which("ngspice"), "ngspice")
    simulation = ("ngspice", "-b", ROOT / "examples/ladder.cir")
    own_result = [line for line in subprocess.check_output(simulation, text=True).splitlines() if "delay" in line]
    for _ in range(4):
        done, report = run(rig, *ASKING, *simulation)
        assert [line for line in done.stdout.splitlines() if "delay" in line] == own_result != []
    demand, granted = report["usage"]["demand_mib"], report["granted"]
    assert 10 < demand <= granted["mem_reserve_mib"] <= 1.5 * demand + 64
    assert granted["mem_limit_mib"] == 4000
    assert (
        'by rule "learned-reservation": R_predict: the largest demand of 3 runs'
        in rig.jobfit("why", report["job_id"]).stdout
    )
    assert rig.json("explain", "--json", "--", *ASKING, "gzip", "a.txt")["changes"] == []
    assert not any(b"ladder" in path.read_bytes() for path in rig.places.state.rglob("*") if path.is_file())


def test_cache_list_show_pin_and_forget(rig):
    def granted():
        return rig.json("explain", "--json", "--", *ASKING, *HOLD)["granted"]["mem_reserve_mib"]

    signature = run(rig, *ASKING, *HOLD)[1]["signature"]
    assert signature in rig.jobfit("cache", "list").stdout
    assert "1 of the 3 good runs needed" in rig.jobfit("cache", "show", signature[:6]).stdout
    rig.jobfit("cache", "pin", signature, "1GiB")
    assert granted() == 1024
    rig.jobfit("cache", "forget", signature)
    assert (granted(), rig.json("cache", "list", "--json")) == (4000, {"signatures": []})


def test_run_passes_on_streams_and_status_and_reports_the_promised_keys(rig):
    done, report = run(rig, "sh", "-c", "cat; echo error >&2; exit 9", input="in")
    assert (done.returncode, done.stdout, done.stderr) == (9, "in", "error\n")
    assert {"requested", "granted", "signature", "changes", "rejected"} <= report.keys()
    keys = "exit_code elapsed_s tasks read_chars demand_mib hot_mib swapin_delay_s blkio_delay_s freepages_delay_s"
    assert set(keys.split()) <= report["usage"].keys()
    assert (report["usage"]["exit_code"], report["ending"]) == (9, "failed")


def test_run_takes_scripts_as_both_schedulers_do(rig):
    done, report = run(rig, "bsub", input="#BSUB -n 2\necho one; echo two\n")
    assert (done.stdout, report["requested"]["cpus"]) == ("one\ntwo\n", 2)
    (rig.directory / "job.sh").write_text('#!/bin/bash\n#SBATCH --mem=1G\necho "${1^^}"\n')
    done, report = run(rig, "sbatch", "job.sh", "word")
    assert (done.stdout, report["granted"]["mem_reserve_mib"], report["ceiling_mib"]) == ("WORD\n", 1024, None)


def test_run_hands_a_signal_on_and_still_reports(rig):
    command = rig.command("run", "--", "sh", "-c", "echo started; exec sleep 60")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    assert rig.json("why", "--json")["ending"] == "signalled"


def test_a_rejected_job_does_not_run(tmp_path):
    rig = Rig(tmp_path, "teras")
    done, report = run(rig, "bsub", "-W", "360:00", "echo", "ran")
    assert (done.returncode, done.stdout, "14d" in done.stderr, "14d" in report["rejected"]) == (1, "", True, True)
    assert rig.jobfit("explain", "--", "bsub", "-W", "360:00", "x").returncode == 1


@pytest.mark.parametrize("broken", ["policy.yaml", "site.yaml", "state/private/store.db", "state/shared/key", "state"])
def test_nothing_that_is_broken_stops_the_job(rig, broken):
    run(rig, "true")
    shutil.rmtree(rig.directory / broken, ignore_errors=True)
    (rig.directory / broken).write_text("rules: [" * 100)
    done, report = run(rig, *ASKING, "echo", "ran")
    assert (done.returncode, done.stdout, report["usage"]["exit_code"]) == (0, "ran\n", 0)
    assert broken.split("/")[-1] in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("policy", ["default", "lean", "observe", "teras", "swap"])
def test_the_shipped_policies_pass_their_own_examples(tmp_path, policy):
    result = Rig(tmp_path, policy).json("check", "--json")
    assert (result["ok"], result["examples"] > 0) == (True, True)


def test_check_reports_a_failing_example_and_a_rule_at_odds_with_itself(rig):
    rig.write_policy(
        "rules: [{name: a, defaults: {walltime: 2h}, max: {walltime: 1h}}]\n"
        "examples:\n  - {submit: bsub -W 5 -n 2 x, granted: {cpus: 3}}\n"
    )
    done = rig.jobfit("check")
    assert done.returncode == 1
    assert "above its own maximum" in done.stdout
    assert "policy.yaml:3: expected CPUs 3, but it gets 2" in done.stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("explain -- ls", 2, "explain takes a submission"),
        ("run --", 2, "run takes a command"),
        ("run --report /no/such/file -- true", 2, "cannot be written there"),
        ("run -- bsub -pack jobs", 2, "the options come from a file"),
        ("--policy missing.yaml check", 2, "No such file"),
        ("why 12345", 1, "nothing is recorded of job 12345"),
        ("cache show zz", 2, "is not a signature"),
        ("cache pin abcd 4000", 2, "has no unit"),
    ],
)
def test_bad_usage_gets_one_line(rig, words, status, message):
    done = rig.jobfit(*words.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert message in done.stderr


def test_install_overwrites_no_hook_of_the_site(rig):
    rig.hooks.mkdir()
    for name in ("jobstarter", "job_submit.lua"):
        (rig.hooks / name).write_text("the site's own")
    assert rig.jobfit("install", "lsf", rig.hooks).returncode == 1
    assert "jobfit.submit(job_desc, part_list)" in rig.jobfit("install", "slurm", rig.hooks).stdout
    assert [(rig.hooks / name).read_text() for name in ("jobstarter", "job_submit.lua")] == ["the site's own"] * 2


def test_only_one_machine_collects(tmp_path):
    site = {"directories": {"shared": str(tmp_path / "shared")}}
    with Rig(tmp_path / "first", site=site) as first, Rig(tmp_path / "second", site=site) as second:
        first.start("collector")
        wait_for((tmp_path / "shared/collector").exists)
        run(second, "true")
        assert second.jobfit("serve", "collector").returncode == 1
        assert not second.places.store.exists()


def test_doctor_finds_where_site_yaml_and_the_scheduler_disagree():
    def problems(findings):
        return " ".join(finding.remedy for finding in findings if finding.level == "problem")

    assert "LSB_SUB_COMMANDNAME=Y" in problems(check_hooks({}, ""))
    slurm = problems(compare_slurm(Site(), "SlurmUser  = root(0)\nConstrainRAMSpace  = yes\nVSizeFactor  = 0 percent"))
    assert all(text in slurm for text in ("Set it to root", "JobSubmitPlugins=lua", "TaskProlog"))


def test_explain_names_a_directive_that_does_nothing(jobfit):
    script = jobfit.file("job.sh", "#!/bin/sh\n#JOBFIT opt-off\n#JOBFIT rerun\nsolve\n")
    said = jobfit("explain", "--", "sbatch", script).err
    assert ("`#JOBFIT opt-off` does nothing; the words are opt-out" in said, said.count("does nothing")) == (True, 1)
