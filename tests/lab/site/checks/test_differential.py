"""Each kind of job on stock Slurm without jobfit, and then with it after it has learned far too small a value."""

import pytest

from lab.site.differential import compare, compare_why, run_all, run_without_jobfit
from support import site
from support.kinds import KINDS

ROOMY = [kind for kind in KINDS if kind.name in ("overrun", "cgroup", "late-step")]


@pytest.fixture(scope="module")
def without():
    return run_without_jobfit(KINDS)


@pytest.fixture(scope="module")
def stock(without):
    return run_all("stock", KINDS, taught=True)


@pytest.fixture(scope="module")
def roomy(without):
    with site.room_for_steps():
        return run_all("roomy", ROOMY, taught=True)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_on_stock_slurm(kind, without, stock):
    compare(kind, without[kind.name], stock[kind.name])


@pytest.mark.parametrize("kind", ROOMY, ids=lambda kind: kind.name)
def test_on_a_site_that_has_raised_allowed_ram_space(kind, without, roomy):
    compare(kind, without[kind.name], roomy[kind.name])


def test_why_agrees_with_sacct_on_every_job(without, stock, roomy):
    compare_why(without, by_jobfit=False)
    compare_why(stock)
    compare_why(roomy)
