"""Plain sbatch on a real Slurm, with jobfit's hooks."""

import os
import pty
import signal
import subprocess
import time

import pytest

from support.deciding import decide
from support.lab import is_close


def test_a_job_is_measured_and_its_successor_resized(slurm, workload):
    script = slurm.script(f"#SBATCH --mem=2G\n{workload} hold 100 500\necho $SLURM_MEM_PER_NODE")
    run = slurm.teach(script)
    assert is_close(run.usage.demand_mib, 100)
    assert run.usage.swapin_delay_s == 0

    job = slurm.sbatch("--hold", script)
    shown = slurm.show(job)
    assert 100 < int(shown["MinMemoryNode"].rstrip("M")) <= 1.5 * 100 + 64
    assert len(slurm.decision_id(job)) == 16
    time.sleep(5)
    assert "R_predict" in slurm.rig.jobfit("why", job, user="alice").stdout  # though it has not run yet
    slurm.run("scontrol", "release", job)
    resized = slurm.finish(job)
    assert (resized.ceiling_mib, resized.usage.exit_code) == (2048, 0)
    assert "/job_" in resized.cgroup
    assert slurm.output(job) == "2048\n"

    assert slurm.show(slurm.sbatch("--hold", script, user="bob"))["MinMemoryNode"] == "2G"
    assert slurm.show(slurm.sbatch("--hold", script, environment={"JOBFIT_OPT_OUT": "1"}))["MinMemoryNode"] == "2G"
    reader, terminal = pty.openpty()
    assert slurm.run("sbatch", "--parsable", "--hold", script, stderr=terminal).stdout.strip().isdigit()
    assert b"reservation 2 GiB -> " in os.read(reader, 4096)


@pytest.mark.long
@pytest.mark.parametrize("source", ["$SLURM_MEM_PER_NODE", "$(( $(ulimit -m) / 1024 ))"])
def test_a_job_that_sizes_itself_does_not_ratchet_down(slurm, workload, source, figure):
    script = slurm.script(f"#SBATCH --mem=240\nsize=$(( {source} / 4 ))\necho $size\n{workload} hold $size 300")
    first = slurm.teach(script)
    rounds, sizes, grants = 10 if "SLURM" in source else 2, [], []
    for done in range(rounds):
        job = slurm.sbatch(script)
        grants.append(slurm.finish(job).granted.reservation_mib)
        sizes.append(int(slurm.output(job)))
        slurm.rig.wait_until_learned(first.signature, 4 + done, first.uid)
    figure(f"took {sizes} MiB on reservations of {grants}")
    assert all(60 * 1.1 < granted < 240 for granted in grants)
    if "SLURM" in source:
        assert sizes == [60] * rounds


def test_the_ratio_and_the_environment_reach_the_job(slurm):
    job = slurm.sbatch("-J", "balanced", "--mem=400", "--wrap", "echo $SLURM_CPUS_ON_NODE $PVM_VMID")
    decision_id = slurm.finish(job).decision_id
    assert slurm.output(job).split() == ["4", decision_id]
    shown = slurm.show(slurm.sbatch("--hold", "-J", "balanced", "-n", 2, "-c", 2, "--mem-per-cpu=10", "--wrap", "true"))
    assert (shown["NumCPUs"], shown["MinMemoryCPU"]) == ("4", "100M")


@pytest.mark.parametrize("command", [("sbatch", "--wrap", "true"), ("srun", "true"), ("salloc", "true")])
def test_a_cap_rejects_with_the_admins_message(slurm, command):
    done = slurm.run(command[0], "--time=2-0", *command[1:])
    assert (done.returncode, done.stdout) == (1, "")
    assert 'walltime 2d is above the maximum of 1d (rule "short"). Use the partition long.' in done.stderr


@pytest.mark.long
def test_explain_agrees_with_what_slurmctld_hands_the_hook(slurm):
    script = slurm.script("./solve")
    for options in (
        "-c8 --mem 5000 -t90",
        "-n 4 -c 3 --mem-per-cpu=200",
        "-p both --nodes=2 --ntasks-per-node=8 --mem=1G",
        "-n 8 --mem=1G",
        "-p both -N 1-2 -n 16 --mem=1G",
        "-p both -N 2 -n 6 --ntasks-per-node=4 --mem-per-cpu=50",
        "-c 2 --mem=0 -p long -t 0",
        "--exclusive --mem-per-cpu=10",
        "-O -n 20 -N 1 --mem=100",
        "--mincpus=4 --mem=100",
        "--ntasks-per-node=4 --mem=100",
    ):
        job = slurm.sbatch("--hold", *options.split(), script)
        seen = slurm.rig.job_history(slurm.decision_id(job)).decision.requested
        assert decide(["sbatch", *options.split(), script]).decision.requested == seen, options


@pytest.mark.long
def test_a_heterogeneous_job_goes_through_whole(slurm):
    job = slurm.sbatch(
        "-J", "balanced", "-p", "both", "--mem=300", ":", "-p", "both", "--mem=200", "--wrap", "echo ran"
    )
    slurm.wait(job)
    assert slurm.output(job) == "ran\n"
    assert slurm.show(f"{job}+1")["MinMemoryNode"] == "200M"


@pytest.mark.long
def test_doctor_finds_nothing_wrong(slurm):
    done = slurm.rig.jobfit("doctor")
    assert done.returncode == 0, done.stdout
    assert "Slurm does not limit memory" in done.stdout


@pytest.mark.long
def test_the_health_check_drains_a_node_while_its_sidecar_is_down(slurm):
    def state_after_check():
        subprocess.run(["/etc/slurm/jobfit-health-check"], check=True)
        return slurm.run("sinfo", "-h", "-p", "main", "-o", "%E").stdout.strip()

    slurm.rig.stop("sidecar")
    assert state_after_check() == "jobfit: the sidecar does not answer"
    slurm.rig.start("sidecar")
    assert state_after_check() == "none"


@pytest.mark.long
def test_every_submission_goes_through_once_whatever_is_broken(slurm):
    def submits_once(name):
        job = slurm.sbatch("--hold", "-J", name, "--mem=123", "--wrap", "true", environment={"JOBFIT_TAG": "parents"})
        assert slurm.run("squeue", "-h", "-n", name, "-o", "%i %m").stdout.split() == [job, "123M"]
        return slurm.show(job)

    slurm.rig.write_policy("rules: [")
    time.sleep(3)
    assert "AdminComment" in submits_once("broken-policy")
    assert "Use the partition long" in slurm.run("sbatch", "-t", "2-0", "--wrap", "true").stderr
    slurm.rig.services["submit"].send_signal(signal.SIGSTOP)
    assert "AdminComment" not in submits_once("hung")
    slurm.rig.stop("submit", signal.SIGKILL)
    assert "AdminComment" not in submits_once("stopped")
    os.rename("/etc/slurm/jobfit_client.lua", "/etc/slurm/away.lua")
    submits_once("half-removed")
    os.rename("/etc/slurm/away.lua", "/etc/slurm/jobfit_client.lua")
    slurm.rig.write_policy(slurm.policy)
    slurm.rig.start("submit")
    time.sleep(10)  # job_submit's pause
    assert "AdminComment" in submits_once("recovered")
