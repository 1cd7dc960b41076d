"""The differential test under `policies/lean.yaml`. Each job asks for two CPUs, and jobfit has learned one."""

import re
from dataclasses import replace

import pytest

from lab.site.differential import compare, compare_why, run_all, run_without_jobfit, with_room
from support import site
from support.kinds import ALWAYS, KINDS, NEVER


def on_two_cpus(kind):
    return replace(kind, slurm=kind.slurm if re.search("-[cnN] 2", kind.slurm) else f"{kind.slurm} -c 2")


WIDE = list(map(on_two_cpus, KINDS))
ROOMY = with_room(WIDE)


@pytest.fixture(scope="module")
def without():
    return run_without_jobfit(WIDE)


@pytest.fixture(scope="module")
def stock(without):
    with site.shipped_policy("lean"):
        return run_all("lean", WIDE, taught=True, usual="--mem=800")  # the default memory of two CPUs


@pytest.fixture(scope="module")
def roomy(without):
    with site.room_for_steps(), site.shipped_policy("lean"):
        return run_all("lean-roomy", ROOMY, taught=True)


def compare_cpus(kind, alone, helped):
    """A job keeps its CPUs if it starts steps, opts out, or may run on several nodes."""
    lowered = kind.lowered == ALWAYS and kind.name not in ("tasks-on-any-nodes", "gpus", "per-gpu")
    assert (alone.cpus, helped.cpus) == (2, 1 if lowered else 2)


@pytest.mark.parametrize("kind", WIDE, ids=lambda kind: kind.name)
def test_on_stock_slurm(kind, without, stock):
    compare(kind, without[kind.name], stock[kind.name], kind.lowered == ALWAYS)
    compare_cpus(kind, without[kind.name], stock[kind.name])


@pytest.mark.parametrize("kind", ROOMY, ids=lambda kind: kind.name)
def test_with_the_room_for_steps_that_doctor_advises(kind, without, roomy):
    compare(kind, without[kind.name], roomy[kind.name], kind.lowered != NEVER)
    compare_cpus(kind, without[kind.name], roomy[kind.name])


def test_why_agrees_with_sacct_on_every_job(without, stock, roomy):
    compare_why(without, by_jobfit=False)
    compare_why(stock)
    compare_why(roomy)
