"""Each kind of job on stock Slurm without jobfit, and then with it after it has learned far too small a value."""

import os
from dataclasses import dataclass

import pytest

from support import site
from support.kinds import ALWAYS, INNER, KINDS, MEM, NEVER, WITH_ROOM, without_ids

FILE = "/var/tmp/mapped"
ENVIRONMENT = {"LAB_CLASSES": "/usr/local/share", "LAB_FILE": FILE, "LAB_SUBMIT": "sbatch --wait"}


@dataclass
class Ended:
    states: list  # with the exit status, for each element
    outputs: list
    reserved_mib: int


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
    plain, steps, inner = (f"{name}-{part}-{os.getpid()}" for part in ("plain", "steps", "inner"))
    if taught:
        lessons = [(plain, f"{MEM} -c 2", "sleep 1"), (steps, "--mem=1200 -c 2", "srun sleep 1")]
        site.teach(*lessons, *[(inner, MEM, "sleep 1")] * any(kind.name == "nested" for kind in kinds))
    where, jobs = site.directory("kinds"), {}
    (where / "inner.sh").write_text(INNER.format(name=inner))
    for kind in kinds:
        jobs[kind.name] = submit(kind, where, steps if kind.lowered == WITH_ROOM else plain, jobs)
    site.root(f"scontrol release {','.join(jobs.values())}")
    site.wait(*jobs.values())
    rows, ended = site.accounted(*jobs.values()), {}
    for kind, job in jobs.items():
        own = [row for id_, row in sorted(rows.items()) if id_.partition("_")[0] == job]
        outputs = [without_ids(path.read_text()) for path in sorted(where.glob(f"{kind}.*.out"))]
        ended[kind] = Ended([row[:2] for row in own], outputs, own[0][2])
    return ended


@pytest.fixture(scope="module")
def without():
    site.root(f"head -c 100M /dev/zero >{FILE}")
    with site.without_jobfit():
        return run_all("without", KINDS, taught=False)


@pytest.fixture(scope="module")
def stock(without):
    return run_all("stock", KINDS, taught=True)


ROOMY = [kind for kind in KINDS if kind.lowered == WITH_ROOM or kind.name in ("overrun", "cgroup", "jvm", "per-cpu")]


@pytest.fixture(scope="module")
def roomy(without):
    with site.room_for_steps():
        return run_all("roomy", ROOMY, taught=True)


def compare(kind, alone, helped, lowered):
    assert {state for state, _ in alone.states} == {kind.state}, alone
    assert any(alone.outputs[0])
    assert (helped.states, helped.outputs) == (alone.states, alone.outputs)
    if lowered:
        assert helped.reserved_mib <= alone.reserved_mib / 4
    else:
        assert helped.reserved_mib == alone.reserved_mib


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_on_stock_slurm(kind, without, stock):
    compare(kind, without[kind.name], stock[kind.name], kind.lowered == ALWAYS)


@pytest.mark.parametrize("kind", ROOMY, ids=lambda kind: kind.name)
def test_with_the_room_for_steps_that_doctor_advises(kind, without, roomy):
    compare(kind, without[kind.name], roomy[kind.name], kind.lowered != NEVER)
