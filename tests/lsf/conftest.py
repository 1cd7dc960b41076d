import os
import re
import subprocess

import pytest

from support.lsf import Lsf
from support.rig import Rig, wait_for

POLICY = """
rules:
  - {name: learned, reservation: optimal}
  - {name: sequences, match: {project: planned}, walltime: planned}
  - {name: lean, match: {project: lean}, cpus: predicted, min_runs: 1, slowdown_budget: 10%, signature: "{name}"}
  - {name: bounded, match: {project: bounded}, ceiling: 1x}
  - {name: tied, match: {project: tied}, memory_limit: reservation}
  - name: teras
    match: {project: teras}
    ratio: {memory_per_cpu: 1GiB}
    memory_limit: strip
    max: {hosts: 1, walltime: 14d}
    defaults: {walltime: 90m}
    environment: {PVM_VMID: "{decision}"}
"""


@pytest.fixture(scope="session")
def lsf(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("lsf"), POLICY, {"steward": {"interval": "1s"}}) as rig:
        cluster = Lsf(rig)
        yield cluster
        cluster.run("bkill", *cluster.submitted)
        assert "Traceback" not in "".join(map(rig.log, rig.services))


@pytest.fixture
def elim(lsf):
    """Run the tests' own ELIM, whose lines the cluster's ELIM passes on."""
    with open(os.environ["JOBFIT_TEST_ELIM"], "w") as pipe:
        process = subprocess.Popen(lsf.rig.hooks / "elim.jobfit", stdout=pipe)
    try:
        shown = ("bhosts", "-l", lsf.host)
        wait_for(lambda: re.search(r"jobfit_full *\n *Total.* 0\.0 *$", lsf.run(*shown).stdout, re.M), "the ELIM", 60)
        yield
        wait_for(lambda: lsf.host_state() != "closed_Busy", "the host to open", 60)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def workload():
    from support.workload import build

    return build()
