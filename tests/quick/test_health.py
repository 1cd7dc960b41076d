"""A service that cannot reach the shared directory says so, to `doctor` and to Slurm's health check."""

import shutil
import subprocess
import threading

import pytest

from jobcore.service import background, wire
from support.rig import Rig, wait_for

SINFO = '#!/bin/sh\ncat "$(dirname "$0")/reason"\n'
SCONTROL = """#!/bin/sh
case $3 in State=DRAIN) echo "${4#Reason=}" ;; State=RESUME) echo none ;; *) exit 1 ;; esac >"$(dirname "$0")/reason"
"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, text in (("sinfo", SINFO), ("scontrol", SCONTROL), ("reason", "none\n")):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    with Rig(tmp_path, site={"directories": {"shared": str(tmp_path / "shared")}}) as rig:
        yield rig.install("slurm")


def health(node):
    done = subprocess.run([node.hooks / "jobfit-health-check"], capture_output=True, text=True)
    return done.returncode, (node.directory / "bin/reason").read_text().strip()


def start_cut_off(node):
    node.places.shared.rename(node.directory / "away")
    node.start("sidecar")
    wait_for(lambda: "trouble" in wire.call(node.socket("sidecar"), {"op": "ping"}, 20))


def test_a_node_that_has_the_key_fails_the_check_and_is_not_drained(node):
    assert health(node) == (0, "jobfit: the sidecar does not answer")
    start_cut_off(node)
    assert health(node) == (1, "none")


def test_a_node_with_no_key_is_drained_until_it_has_one(node):
    shutil.rmtree(node.places.private)
    start_cut_off(node)
    assert health(node) == (1, "jobfit: the sidecar cannot reach the site key")
    node.stop("sidecar")
    (node.directory / "away").rename(node.places.shared)
    node.start("sidecar")
    wait_for(lambda: health(node) == (0, "none"))


def test_a_task_that_hangs_is_a_trouble_until_it_returns(monkeypatch):
    monkeypatch.setattr(background, "HUNG_S", 0)
    mounted = threading.Event()
    task = background.PeriodicTask("reach it", mounted.wait, 3600)
    assert wait_for(lambda: task.trouble).startswith("cannot reach it: no answer")
    mounted.set()
    wait_for(lambda: task.trouble is None)
    task.finish(20)
