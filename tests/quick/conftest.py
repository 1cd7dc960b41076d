import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from support.commands import Commands
from support.rig import Rig

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=250, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def needs():
    """What a developer's machine may lack, CI must have."""

    def require(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return require


@pytest.fixture
def workload(needs):
    from support.workload import build

    needs(shutil.which("cc"), "a C compiler")
    return build()


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def jobfit(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands(tmp_path, capsys)
