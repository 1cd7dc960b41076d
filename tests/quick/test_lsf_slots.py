"""A job on LSF with fewer slots sees those that it asked for, through the documented JOB_STARTER line."""

import subprocess

import pytest

from esub.lsf.checkup import starter_line
from support.rig import Rig

ONE_SLOT = {"LSB_MCPU_HOSTS": "node1 1 ", "LSB_HOSTS": "node1", "LSB_DJOB_NUMPROC": "1", "LSB_MAX_NUM_PROCESSORS": "1"}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Return a function that gives the variables of LSF and of jobfit that a job's command sees."""
    rig = Rig(tmp_path_factory.mktemp("slots")).install()
    rig.places.off.touch()
    line = starter_line(str(rig.hooks / "jobstarter")).replace("%USRCMD", "/usr/bin/env")

    def run(variables):
        done = subprocess.run(["/bin/sh", "-c", line], env=variables, capture_output=True, text=True, check=True)
        assert done.stderr == ""
        return dict(each.split("=", 1) for each in done.stdout.splitlines() if each.startswith(("LSB", "JOBFIT")))

    return run


def test_its_variables_and_host_files_show_its_own_slots_even_with_jobfit_off(seen, tmp_path):
    files = {name: str(tmp_path / name) for name in ("LSB_DJOB_HOSTFILE", "LSB_DJOB_RANKFILE")}
    for name in files:
        (tmp_path / name).write_text("node1\n")
    assert seen({**ONE_SLOT, **files, "JOBFIT_SLOTS": "3", "LSB_AFFINITY_HOSTFILE": "/cores"}) == {
        **{"LSB_MCPU_HOSTS": "node1 3 ", "LSB_HOSTS": "node1 node1 node1"},
        **{"LSB_DJOB_NUMPROC": "3", "LSB_MAX_NUM_PROCESSORS": "3", **files},
    }
    assert [(tmp_path / name).read_text() for name in files] == ["node1\n" * 3] * 2


def test_it_gains_no_variable_that_its_lsf_does_not_set(seen):
    assert seen({"LSB_MCPU_HOSTS": "node1 2", "JOBFIT_SLOTS": "4"}) == {"LSB_MCPU_HOSTS": "node1 4"}


@pytest.mark.parametrize(
    ("slots", "hosts"),
    [
        ("4", "node1 4"),
        ("2", "node1 4"),
        ("4", "node1 1 node2 1"),
        ("many", "node1 1"),
        ("1000000", "node1 1"),
        ("4", ""),
        ("4", "it's 1"),
    ],
)
def test_a_job_with_all_its_slots_or_with_odd_values_sees_what_lsf_says(seen, slots, hosts):
    assert seen({"LSB_MCPU_HOSTS": hosts, "JOBFIT_SLOTS": slots}) == {"LSB_MCPU_HOSTS": hosts}
