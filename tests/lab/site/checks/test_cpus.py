"""`policies/lean.yaml` on a node of two CPUs, to which Slurm confines its jobs. Every job asks for both."""

import os
import random
import re
from pathlib import Path

import pytest

from support import site
from support.kinds import OWN_LIMIT
from support.rig import wait_for

ASKS = "-c 2 --mem=600 -t 60"
SERIAL = {
    "index": "bwa index -p index-$SLURM_JOB_ID large.fa",
    "compress": "for _ in 1 2; do gzip -9 <large.fa | wc -c; done",
}
PARALLEL = "bwa mem -t 2 small.fa reads.fa >/dev/null"


@pytest.fixture(scope="module", autouse=True)
def _confined_under_lean():
    with site.confined_to_real_cpus(), site.shipped_policy("lean"):
        yield


def script(path, text, kind):
    """Of a kind that a kept guest has not seen."""
    return site.script(path, text, f"{kind}-{os.getpid()}")


def cpus(job):
    return int(site.show(job)["NumCPUs"].partition("-")[0])


def learn(*jobs):
    site.wait(*jobs)
    ended = [site.run_of(job) for job in jobs]
    for run in ended:
        assert run.usage.exit_code == 0, run
        site.wait_until_learned(run.signature, 1)
    return ended


def write_sequences(where):
    pick = random.Random(1)
    genome = "".join(pick.choices("ACGT", k=1_000_000))
    (where / "large.fa").write_text(f">large\n{genome}\n")
    (where / "small.fa").write_text(f">small\n{genome[:50_000]}\n")
    starts = (pick.randrange(49_000) for _ in range(20_000))
    (where / "reads.fa").write_text("".join(f">{n}\n{genome[at : at + 150]}\n" for n, at in enumerate(starts)))
    site.root(f"bwa index {where}/small.fa")


@pytest.mark.long
def test_a_mix_runs_side_by_side_while_the_parallel_program_keeps_its_cpus(figure):
    where = site.directory("mix")
    write_sequences(where)
    paths = [script(where / name, text, name) for name, text in SERIAL.items()] * 2
    paths.append(script(where / "align", PARALLEL, "align"))

    def run_mix():
        jobs = [site.sbatch(f"--hold {ASKS}", path, directory=where) for path in paths]
        site.root(f"scontrol release {','.join(jobs)}")
        runs = learn(*jobs)
        at_once = max(sum(other.started <= run.started < other.ended for other in runs) for run in runs)
        whole_s = max(run.ended for run in runs) - min(run.started for run in runs)
        return list(map(cpus, jobs)), at_once, whole_s

    with site.shipped_policy("observe"):
        *unchanged, unchanged_s = run_mix()
    *lean, lean_s = run_mix()
    figure(f"the mix took {unchanged_s:.0f} s as asked, and {lean_s:.0f} s under lean")
    assert (unchanged, lean) == ([[2, 2, 2, 2, 2], 1], [[1, 1, 1, 1, 2], 2])


def test_a_borrower_takes_nothing_from_the_owner_of_a_cpu_and_is_credited_what_it_loses(figure):
    """Both of the borrower's processes are put on the owner's CPU, which is the worst case."""
    where = site.directory("sharing")
    path = script(where / "borrower", f'eval "$(<{where}/work)"', "borrower")
    (where / "work").write_text("sleep 1")
    learn(site.sbatch(ASKS, path))
    spin = f"(until [ -e {where}/end ]; do :; done)"
    gated = f"(until [ -e {where}/go ]; do sleep 1; done; until [ -e {where}/end ]; do :; done)"
    (where / "work").write_text(f"nproc; for _ in 1 2; do {gated} & echo $! >>{where}/borrowers; done; wait")
    owner = site.sbatch("-c 1 --mem=100", script(where / "owner", f"{spin} & echo $! >{where}/owners; wait", "owner"))
    borrower = site.sbatch(ASKS, path)

    def pids(name, count):
        found = (where / name).read_text().split() if (where / name).exists() else []
        return len(found) == count and list(map(int, found))

    def cpu_s(processes):
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in processes) / 1e9

    try:
        owners, borrowers = wait_for(lambda: pids("owners", 1)), wait_for(lambda: pids("borrowers", 2))
        owned = os.sched_getaffinity(owners[0])
        for pid in borrowers:
            os.sched_setaffinity(pid, owned)
        (where / "go").touch()
        readings = []

        def is_freed():
            readings.append((cpu_s(owners), cpu_s(borrowers)))
            return any(os.sched_getaffinity(pid) != owned for pid in borrowers)

        wait_for(is_freed, "the sidecar to free the starved processes")
        kept_s, taken_s = (last - first for first, last in zip(readings[1], readings[-2]))
        wait_for(lambda: site.show(borrower)["TimeLimit"] != "01:00:00", "the credit")
    finally:
        (where / "end").touch()
    site.wait(owner, borrower)
    usage = site.run_of(borrower).usage
    figure(f"the owner ran {kept_s:.2f} s, the borrower {taken_s:.2f}; it lost {usage.shared_s:.0f} s")
    assert (cpus(borrower), site.output(borrower), site.show(owner)["TimeLimit"]) == (1, "2\n", "UNLIMITED")
    assert kept_s / (kept_s + taken_s) >= 0.95
    assert 10 <= usage.shared_s <= min(usage.elapsed_s, usage.credited_s + 10)


@pytest.fixture(scope="module")
def scouted():
    """An array whose first element has run, and jobs of its kind that were submitted since. All else is held."""
    where = site.directory("scouted")
    (where / "work").write_text("workload hold 60 2000")
    path = script(where / "job", f'eval "$(<{where}/work)"', "scouted")
    with site.policy(site.POLICY.read_text().replace("from_prior: true", "from_prior: false")):
        jobs = {"array": site.sbatch(f"--hold -a 1-4 -o slurm-%A_%a.out {ASKS}", path)}
        site.root(f"systemctl start jobfit-steward; scontrol release {jobs['array']}_1")
        try:
            wait_for(lambda: cpus(f"{jobs['array']}_4") == 1, "the resize", 200)
        finally:
            site.root("systemctl stop jobfit-steward")
        jobs |= {name: site.sbatch("--hold -c 2 --mem-per-cpu=300 -t 60", path) for name in ("lowered", "restored")}
    yield jobs, where / "work"
    site.root(f"scancel {' '.join(jobs.values())}")


def output_of(job, work, text):
    work.write_text(text)
    site.root(f"scontrol release {job}")
    wait_for(lambda: site.show(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), f"job {job}", 200)
    return site.output(job).split()


STEP = "srun printenv SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK; srun -c 2 nproc"
IN_STEP = "srun sh -c 'workload hold 350 100 && echo $SLURM_MEM_PER_CPU'"
PER_CPU = f"nproc; echo $SLURM_MEM_PER_CPU; {OWN_LIMIT}; workload hold 350 100 && {IN_STEP}"


def test_the_steward_lowers_the_waiting_elements_which_still_see_their_own_cpus(scouted):
    jobs, work = scouted
    element = f"{jobs['array']}_2"
    assert [cpus(f"{jobs['array']}_{index}") for index in (1, 2, 3, 4)] == [2, 1, 1, 1]
    assert site.show(element)["TresPerTask"] == "cpu=1"
    assert output_of(element, work, f"echo $SLURM_MEM_PER_NODE; {STEP}") == ["600", "2", "cpu=2", "2"]
    run = site.run_of(element)
    assert (run.granted.cpus, run.own_cpus, run.ceiling_mib) == (1, 2, 600)
    assert "and its CPUs to 1" in site.alice("jobfit", "why", element).stdout


def test_memory_for_each_cpu_keeps_its_ceiling_on_fewer_cpus(scouted):
    jobs, work = scouted
    assert output_of(jobs["lowered"], work, PER_CPU) == ["2", "300", str(600 << 20), "300"]


def test_off_with_restore_gives_the_cpus_back(scouted):
    jobs, work = scouted
    try:
        said = site.root("jobfit off --restore")
    finally:
        site.root("jobfit on")
    assert re.search(rf"^{jobs['restored']} +CPUs 1 -> 2, reservation \d+ MiB -> 600 MiB", said, re.M), said
    assert output_of(f"{jobs['array']}_3", work, STEP) == ["2", "cpu=2", "2"]
    assert output_of(jobs["restored"], work, PER_CPU) == ["2", "300", str(600 << 20), "300"]
