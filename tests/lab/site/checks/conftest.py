"""These checks reconfigure Slurm and stop services, so they refuse to run anywhere but in the site guest."""

import contextlib
from pathlib import Path

import pytest

from support import site


def pytest_addoption(parser):
    parser.addoption("--contained", action="store_true", help="give each job its own mounts, by job_container/tmpfs")


@pytest.fixture(scope="session", autouse=True)
def _site_guest(pytestconfig):
    if not Path("/io/booted").exists():
        pytest.exit("These checks run only in the site guest: use tests/lab/run site", 1)
    with site.contained() if pytestconfig.getoption("contained") else contextlib.nullcontext():
        yield
    assert "Traceback" not in site.root("journalctl --no-pager --unit 'jobfit-*' --unit 'node2-sidecar'")


@pytest.fixture
def figure(capsys):
    """Prints a measurement beside the check's name."""

    def show(text):
        with capsys.disabled():
            print(f"\n    {text} ", end="")

    return show
