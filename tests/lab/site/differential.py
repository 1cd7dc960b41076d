"""Runs kinds of job in the site guest, and compares how they end with and without jobfit."""

import os
import re
from dataclasses import dataclass

from lab.site import witness
from support import site
from support.kinds import INNER, MEM, NEVER, without_ids
from support.telling import attempts

FILE = "/var/tmp/mapped"
ENVIRONMENT = {"LAB_CLASSES": "/usr/local/share", "LAB_FILE": FILE, "LAB_SUBMIT": "sbatch --wait"}
# slurmstepd looks whether its own cgroup is empty, and only then starts to watch it. If the last thread leaves in
# between, it writes this to the job's output. A hook that left a process there would cause it in every job.
STEPD_RACE = re.compile(r"^.*error: Timeout waiting for \S+/slurm/cgroup\.events to become empty\.\n", re.M)
MOST_RACES = 2
# The nodes are far larger than the guest, so a job may have to wait for memory, and is then told so.
WAIT = re.compile(r"^jobfit: this job is waiting for memory on its node.*\n", re.M)
LARGEST_MIB = 1200  # of the kinds' requests. A job that asks for more than its lessons did is not lowered


@dataclass
class Ended:
    states: list  # with the exit status, for each element
    outputs: list
    reserved_mib: int
    cpus: int
    job: str


def submit(kind, where, signature, jobs):
    for index in (1, 2) if "-a " in kind.slurm else (4294967294,):  # which a first run has to empty
        site.root(f"install -o alice /etc/hostname {where}/{kind.name}.{index}.out")
    options = f"--hold -o {kind.name}.%a.out {kind.slurm}" + (f" -d afterok:{jobs[kind.after]}" if kind.after else "")
    how = {"directory": where, "environment": ENVIRONMENT}
    path = site.script(where / f"{kind.name}.sh", kind.script, signature)
    if kind.way == "wrap":
        return site.sbatch(options, "--wrap", kind.script, directory=where, environment={"JOBFIT_SIGNATURE": signature})
    return (
        site.sbatch(options, input=path.read_text(), **how)
        if kind.way == "stdin"
        else site.sbatch(options, path, **how)
    )


def run_all(name, kinds, *, taught):
    """All are submitted before any starts, so that none has learned from another."""
    plain, inner = (f"{name}-{part}-{os.getpid()}" for part in ("plain", "inner"))
    if taught:
        nested = any(kind.name == "nested" for kind in kinds)
        site.teach((plain, f"--mem={LARGEST_MIB} -c 2", "sleep 5"), *[(inner, MEM, "sleep 1")] * nested)
    where, jobs = site.directory("kinds"), {}
    (where / "inner.sh").write_text(INNER.format(name=inner))
    for kind in kinds:
        jobs[kind.name] = submit(kind, where, plain, jobs)
    cpus = {name: int(site.show(job)["NumCPUs"].partition("-")[0]) for name, job in jobs.items()}
    site.root(f"scontrol release {','.join(jobs.values())}")
    site.wait(*jobs.values())
    rows, ended = site.accounted(*jobs.values()), {}
    texts = {path: WAIT.sub("", path.read_text()) for path in sorted(where.glob("*.out"))}
    raced = [path.name for path, text in texts.items() if STEPD_RACE.search(text)]
    assert len(raced) <= MOST_RACES, f"something stays in slurmstepd's cgroup: {raced}"
    for kind, job in jobs.items():
        own = [row for id_, row in sorted(rows.items()) if id_.partition("_")[0] == job]
        outputs = [without_ids(STEPD_RACE.sub("", text)) for path, text in texts.items() if path.match(f"{kind}.*.out")]
        ended[kind] = Ended([row[:2] for row in own], outputs, own[0][2], cpus[kind], job)
    return ended


def run_without_jobfit(kinds):
    site.root(f"head -c 100M /dev/zero >{FILE}")
    # mpirun crashes in a job on two nodes if there is no interface but the loopback. This bridge leads nowhere.
    site.root("ip link show lab0 || { ip link add lab0 up type bridge; ip address add 192.0.2.1/32 dev lab0; }")
    with site.without_jobfit():
        return run_all("without", kinds, taught=False)


def compare(kind, alone, helped):
    assert {state for state, _ in alone.states} == {kind.state}, alone
    assert any(alone.outputs[0])
    assert (helped.states, helped.outputs) == (alone.states, alone.outputs), (alone, helped)
    if kind.lowered != NEVER:
        assert helped.reserved_mib <= alone.reserved_mib / 4
    else:
        assert helped.reserved_mib == alone.reserved_mib


def compare_why(ended, *, by_jobfit=True):
    """`why` must agree with sacct on every job, and find none changed behind jobfit's back."""
    jobs = [each.job for each in ended.values()]
    told, accounted = dict(zip(ended, witness.why(*jobs))), witness.accounted(*jobs)
    assert {kind: attempts(each) for kind, each in told.items()} == {k: accounted[e.job] for k, e in ended.items()}
    assert {kind: each["changed_outside"] for kind, each in told.items() if each["changed_outside"]} == {}
    for kind, each in told.items():
        assert (bool(each["decision_id"]), bool(each["usage"]["elapsed_s"])) == (by_jobfit, by_jobfit), kind
        state, status = ended[kind].states[0]
        assert state not in ("COMPLETED", "FAILED") or f"{each['exit_code']}:0" == status, kind
