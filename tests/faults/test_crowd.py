"""A regression farm submits, with the deadlines as shipped, while another user floods the service."""

import concurrent.futures
import contextlib
import shutil
import subprocess

import pytest

from support.faults import dropped_faults
from support.flood import flooding
from support.rig import ABORT, Rig

POLICY = "rules: [{name: cap, max: {walltime: 1d}, ratio: {memory_per_cpu: 1GiB}}]"
JOB_SUBMIT = """
slurm = {SUCCESS = 0, ERROR = -1, log_info = function() end, log_user = function() end}
dofile("hooks/job_submit.lua")
for _ = 1, 200 do
  print(slurm_job_submit({user_id = 61002, script = "#!/bin/sh\\nsolve", time_limit = 9999, environment = {}}, {}, 0))
end
"""


@pytest.fixture(params=["quiet", "flooded"])
def login(request, tmp_path_factory):
    site = {"deadlines": {}, "slurm": {"user": "root"}}
    with Rig(tmp_path_factory.mktemp("crowd"), POLICY, site) as rig:
        rig.install().install("slurm").start("submit")
        with flooding(rig.socket("submit"), 61001) if request.param == "flooded" else contextlib.nullcontext():
            yield rig


def test_each_of_200_esubs_100_at_a_time_gets_the_policy_from_the_service(login):
    def submit(number):
        done = login.bsub("-W", "48:00" if number % 2 else "1:00", "-M", 4096, "solve", number)
        return done.status, done.modify.get("LSB_SUB_NUM_PROCESSORS"), "JOBFIT_TAG" in done.environment

    with concurrent.futures.ThreadPoolExecutor(100) as pool:
        results = list(pool.map(submit, range(200)))
    assert results == [(0, "4", True), (ABORT, None, False)] * 100, login.log("submit")
    assert dropped_faults(login.places) == {}


def test_with_the_service_down_each_of_100_esubs_at_once_applies_the_policy_itself(tmp_path):
    with Rig(tmp_path, POLICY, {"deadlines": {}}) as rig, concurrent.futures.ThreadPoolExecutor(100) as pool:
        rig.install()
        assert set(pool.map(lambda number: rig.bsub("-W", "48:00", "solve", number).status, range(100))) == {ABORT}
        assert dropped_faults(rig.places) == {"service-down": 100}


def test_each_of_200_calls_of_job_submit_gets_the_policy_from_the_service(login):
    printed = subprocess.check_output([shutil.which("lua5.1"), "-e", JOB_SUBMIT], cwd=login.directory, text=True)
    assert printed.split() == ["-1"] * 200
