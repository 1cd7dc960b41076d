import pytest

from support.lsf import Lsf
from support.rig import Rig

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


@pytest.fixture(scope="session")
def workload():
    from support.workload import build

    return build()
