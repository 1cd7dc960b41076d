"""These checks reconfigure Slurm and stop services, so they refuse to run anywhere but in the site guest."""

from pathlib import Path

import pytest

from support import site


@pytest.fixture(scope="session", autouse=True)
def _site_guest():
    if not Path("/io/booted").exists():
        pytest.exit("These checks run only in the site guest: use tests/lab/run site", 1)
    yield
    assert "Traceback" not in site.root("journalctl --no-pager --unit 'jobfit-*' --unit 'node2-sidecar'")


@pytest.fixture
def figure(capsys):
    """Prints a measurement beside the check's name."""

    def show(text):
        with capsys.disabled():
            print(f"\n    {text} ", end="")

    return show
