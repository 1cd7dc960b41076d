"""Lowered jobs that grow to their whole request at once, or want the CPUs that they asked for, on stock Slurm."""

import contextlib
import time
from pathlib import Path

import pytest

from jobcore.records import HELD, SENT_BACK
from jobcore.units import MIB
from support import site
from support.growing import after_gate, ways_to_grow
from support.lab import actions
from support.rig import wait_for

POLICY = "rules: [{name: lowered, match: {name: 'lowered*'}, reservation: 40MiB}]"
NODE_MIB, ASKED_MIB, NEEDED_MIB = 1500, 560, 520
SITE_FILE, OFF = Path("/etc/jobfit/site.yaml"), Path("/var/lib/jobfit/off")


@pytest.fixture(scope="module", autouse=True)
def _lowering():
    with site.policy(POLICY):
        yield


@pytest.fixture
def node():
    """The cgroup that holds the first node's jobs, with room for fewer than three of them."""
    (scope,) = Path("/sys/fs/cgroup/system.slice").glob("node1_slurmstepd.scope")
    (scope / "memory.max").write_text(str(NODE_MIB * MIB))
    yield scope
    (scope / "memory.max").write_text("max")
    site.root("scancel --user=alice; systemctl start jobfit-sidecar slurmd")
    wait_for(lambda: "jobfit-covers/" not in Path("/proc/mounts").read_text(), "the covers to go", 200)
    assert "/job_" not in Path("/proc/self/mountinfo").read_text()
    wait_for(lambda: not is_closed(), "the node to open", 200)


def is_closed():
    return "jobfit-closed-node1" in site.root("scontrol show reservations")


def used_mib(node):
    return int((node / "memory.current").read_text()) // MIB


def submit(where, name, text, options=f"--mem={ASKED_MIB} -t 1"):
    path = site.script(where / name, text)
    return site.sbatch(f"--hold -J {name} -o {name}.out -e {name}.err {options}", path, directory=where)


def start(*jobs):
    site.root(f"scontrol release {','.join(jobs)}")
    journal = Path("/var/lib/jobfit/node/jobs")
    wait_for(lambda: len(list(journal.glob("[!.]*"))) >= len(jobs), "the jobs to register", 200)


def pack(where):
    """Starts a neighbour and five lowered jobs, and lets them all grow."""
    gate, ways = where / "gate", ways_to_grow("workload", NEEDED_MIB)
    ways["step"] = f"workload hold {NEEDED_MIB} 5000 & sleep 2; srun --overlap true; wait $!"
    jobs = {"neighbour": submit(where, "neighbour", after_gate(gate, "workload hold 70 3000"), "--mem=100")}
    start(jobs["neighbour"])
    for way, command in ways.items():
        jobs[f"lowered-{way}"] = submit(where, f"lowered-{way}", after_gate(gate, command), f"--mem={ASKED_MIB} -t 4")
    start(*jobs.values())
    gate.touch()
    return jobs


def all_finish(where, jobs):
    site.wait(*jobs.values())
    ended = {name: (site.show(job)["JobState"], (where / f"{name}.out").read_text()) for name, job in jobs.items()}
    assert ended == dict.fromkeys(jobs, ("COMPLETED", "done\n"))
    runs = {name: site.run_of(job) for name, job in jobs.items()}
    neighbour = runs.pop("neighbour")
    assert (neighbour.usage.frozen_s, actions(neighbour, HELD)) == (0, [])
    assert {run.granted.reservation_mib for run in runs.values()} == {40}
    return runs


def kill(*units):
    site.root(f"systemctl kill --signal=KILL --kill-whom=main {' '.join(units)}")


def kill_everything():
    kill("jobfit-sidecar", "jobfit-steward", "slurmd", "jobfit-limits")
    site.root("systemctl start slurmd")


def keep_the_sidecar_down():
    kill("jobfit-sidecar")
    site.root("systemctl stop jobfit-sidecar.socket jobfit-sidecar")


TROUBLES = [
    pytest.param(kill_everything, id="services killed"),
    pytest.param(keep_the_sidecar_down, id="sidecar down", marks=pytest.mark.long),
    pytest.param(lambda: site.root("jobfit off"), id="switched off", marks=pytest.mark.long),
    pytest.param(lambda: None, id="no trouble", marks=pytest.mark.long),
]


@contextlib.contextmanager
def steward():
    site.root("systemctl start jobfit-steward")
    try:
        yield
    finally:
        site.root("systemctl stop jobfit-steward")
        if OFF.exists():
            site.root(f"jobfit on; sleep 6; rm -f {OFF}")  # a service may copy the shared switch once more


@pytest.mark.parametrize("trouble", TROUBLES)
def test_with_no_swap_for_jobs_all_finish(node, trouble, figure):
    where = site.directory("packed")
    with steward():
        jobs = pack(where)
        wait_for(lambda: used_mib(node) > 600, "the jobs to grow")
        trouble()
        wait_for(is_closed, "the node to close")
        runs = all_finish(where, jobs)
    figure(
        ", ".join(f"{n[8:]} held {r.usage.held_s:.0f} s, credited {r.usage.credited_s:.0f}" for n, r in runs.items())
    )
    assert any(run.usage.credited_s >= run.usage.held_s - 6 > 0 for run in runs.values())
    assert any("is waiting for memory" in (where / f"{name}.err").read_text() for name in runs)


@pytest.mark.long
@pytest.mark.parametrize("trouble", [kill_everything, lambda: None], ids=["services killed", "no trouble"])
def test_with_swap_all_finish(node, trouble, figure):
    where = site.directory("swapping")
    with site.slurm_files({"cgroup.conf": "ConstrainRAMSpace=yes\n"}), steward():
        (node / "memory.max").write_text(str(NODE_MIB * MIB))
        jobs = pack(where)
        wait_for(lambda: used_mib(node) > 600, "the jobs to grow")
        trouble()
        runs = all_finish(where, jobs)
    figure(", ".join(f"{n[8:]} held {r.usage.held_s:.0f} s, swapped {r.usage.swapped_mib}" for n, r in runs.items()))
    assert any(run.usage.swapped_mib for run in runs.values())


@pytest.mark.long
def test_a_long_wait_sends_back_the_job_that_consents_and_outlasts_the_time_limit_of_the_other(node):
    where, before = site.directory("waiting"), SITE_FILE.read_text()
    keep = f"workload hold {NEEDED_MIB} 1000000 & {after_gate(where / 'end', 'kill $!')}"
    grow = after_gate(where / "gate", f"workload hold {NEEDED_MIB} 100")
    SITE_FILE.write_text(before + "node: {longest_wait: 20s}\n")
    try:
        site.root("systemctl restart jobfit-sidecar")
        keepers = [submit(where, f"lowered-keeper-{n}", keep, f"--mem={ASKED_MIB}") for n in (1, 2)]
        willing = submit(where, "lowered-willing", grow, f"--mem={ASKED_MIB} -t 1 --requeue")
        patient = submit(where, "lowered-patient", grow)
        start(*keepers)
        wait_for(lambda: used_mib(node) > 2 * NEEDED_MIB, "the keepers to grow")
        start(*keepers, willing, patient)
        began = time.monotonic()
        (where / "gate").touch()
        wait_for(lambda: site.show(willing)["MinMemoryNode"] == f"{ASKED_MIB}M", "the requeue", 200)
        time.sleep(max(began + 110 - time.monotonic(), 0))  # Slurm looks at time limits twice a minute
        (where / "end").touch()
        site.wait(willing, patient)
    finally:
        SITE_FILE.write_text(before)
        site.root("systemctl restart jobfit-sidecar")
    shown = [[site.show(job)[field] for field in ("JobState", "Restarts")] for job in (willing, patient)]
    assert shown == [["COMPLETED", "1"], ["COMPLETED", "0"]]
    assert any(each.run and actions(each.run, SENT_BACK) for each in site.job_histories(willing))
    assert site.run_of(patient).usage.held_s > 90
    assert "has waited" in (where / "lowered-patient.err").read_text()
    assert "held" in site.alice("jobfit", "why", patient).stdout


@pytest.mark.long
def test_with_both_services_down_a_lowered_job_goes_back_and_never_runs_under_its_lowered_limit(node):
    where = site.directory("down")
    job = submit(where, "lowered", f"echo started; workload hold {NEEDED_MIB} 100 && echo done", f"--mem={ASKED_MIB}")
    site.root("systemctl stop jobfit-{sidecar,limits}.socket jobfit-{sidecar,limits}")
    site.root(f"scontrol release {job}")
    wait_for(lambda: site.show(job)["Restarts"] == "1", "the requeue", 200)
    site.root(f"systemctl start jobfit-sidecar; sleep 5; scontrol update JobId={job} StartTime=now")
    site.wait(job)
    assert (site.show(job)["JobState"], (where / "lowered.out").read_text()) == ("COMPLETED", "started\ndone\n")
