"""These checks change the kernel's state, so they refuse to run anywhere but in the lab's guest."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import workload as workload_source
from support.lab import CGROUPS, POLICY, Node
from support.rig import IN_GUEST, ROOT, Rig

USERS = {"jobfit": 64001, "slurm": 64002, "alice": 64003, "bob": 64004}


@pytest.fixture(scope="session", autouse=True)
def _guest(tmp_path_factory):
    if not IN_GUEST:
        pytest.exit("The lab's checks run only in its guest: use tests/lab/run", 1)
    with open("/etc/passwd", "a") as passwd, open("/etc/group", "a") as group:
        for name, uid in USERS.items():
            passwd.write(f"{name}:x:{uid}:{uid}::/run/home/{name}:/bin/bash\n")
            group.write(f"{name}:x:{uid}:\n")
            os.makedirs(f"/run/home/{name}")
            os.chown(f"/run/home/{name}", uid, uid)
    for path in (ROOT, Path(sys.prefix), Path(sys.base_prefix), tmp_path_factory.getbasetemp()):
        for directory in (path, *path.parents):
            if not directory.stat().st_mode & 0o001:
                directory.chmod(directory.stat().st_mode | 0o005)


@pytest.fixture(scope="session")
def workload():
    """In memory, so that a node under pressure does not page the program itself in and out."""
    return shutil.copy(workload_source.BINARY, "/run/workload")


@pytest.fixture(scope="session")
def rig(_guest):
    """As on a cluster: the sidecar is root, and the other services are the jobfit account."""
    with Rig("/run/lab/node", POLICY, {"node": {"ceilings": True}}, account="jobfit") as rig:
        yield rig.install().start("submit", "sidecar", "collector")
        assert "Traceback" not in "".join(map(rig.log, rig.services))


@pytest.fixture
def node(rig):
    node = Node(CGROUPS / "jobfit")
    yield node
    rig.end_jobs()
    rig.start(*{"sidecar"} - rig.services.keys())
    node.resize(None)
    subprocess.run(["swapon", "/dev/vda"], check=False, capture_output=True)


@pytest.fixture(scope="session")
def slurm(_guest):
    from support.slurm import Slurm

    with Slurm() as cluster:
        yield cluster
        assert "Traceback" not in "".join(map(cluster.rig.log, cluster.rig.services))


@pytest.fixture
def figure(capsys):
    """Prints a measurement beside the check's name."""

    def show(text):
        with capsys.disabled():
            print(f"\n    {text} ", end="")

    return show
