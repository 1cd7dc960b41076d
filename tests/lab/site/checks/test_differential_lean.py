"""The differential test under `policies/lean.yaml` and ConstrainCores. Jobs ask for two CPUs; jobfit learns one."""

import re
from dataclasses import replace

import pytest

from lab.site.differential import compare, compare_why, run_all, run_without_jobfit
from support import site
from support.kinds import KINDS, NEVER


def on_two_cpus(kind):
    return replace(kind, slurm=kind.slurm if re.search("-[cnN] 2", kind.slurm) else f"{kind.slurm} -c 2")


WIDE = list(map(on_two_cpus, KINDS))


@pytest.fixture(scope="module", autouse=True)
def _confined():
    """The nodes keep their 16 CPUs, so that jobs run side by side. Slurm maps them in turn onto the guest's own.

    So two that are neighbours are two real ones. The kinds that print `nproc` come first, and get such a pair.
    """
    with site.slurm_files({"cgroup.conf": (site.ETC / "cgroup.conf").read_text() + "ConstrainCores=yes\n"}):
        yield


@pytest.fixture(scope="module")
def kinds(request):
    """Those that `-k` has chosen, with the ones that they depend on."""
    chosen = [
        item.callspec.params["kind"] for item in request.session.items if item.originalname == "test_on_stock_slurm"
    ]
    return [kind for kind in WIDE if kind in chosen or any(other.after == kind.name for other in chosen)] or WIDE


@pytest.fixture(scope="module")
def without(kinds):
    return run_without_jobfit(kinds)


@pytest.fixture(scope="module")
def lean(kinds, without):
    with site.shipped_policy("lean"):
        return run_all("lean", kinds, taught=True)


@pytest.mark.parametrize("kind", WIDE, ids=lambda kind: kind.name)
def test_on_stock_slurm(kind, without, lean):
    alone, helped = without[kind.name], lean[kind.name]
    compare(kind, alone, helped)
    # A job keeps its CPUs if it opts out, has one for each task, or may run on several nodes.
    keeps_cpus = kind.lowered == NEVER or re.search("-[nN] 2|--gpus=2", kind.slurm)
    assert (alone.cpus, helped.cpus) == (2, 2 if keeps_cpus else 1)


def test_why_agrees_with_sacct_on_every_job(without, lean):
    compare_why(without, by_jobfit=False)
    compare_why(lean)
