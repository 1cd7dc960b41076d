"""job_submit.lua in a bare Lua against a real service. The lab runs it inside slurmctld."""

import os
import shutil
import subprocess

import pytest

from support import sabotage
from support.faults import dropped_faults
from support.rig import Rig

DRIVER = """
slurm = {SUCCESS = 0, ERROR = -1, log_info = function() end, log_user = function(_, text) io.stderr:write(text) end}
dofile(arg[1])
for _ = 1, tonumber(arg[4]) do
  job = {user_id = tonumber(arg[2]), time_limit = tonumber(arg[3]), min_mem_per_node = 16384, cpus_per_task = 65534,
         script = "#!/bin/sh\\nsolve caf\\233", admin_comment = "site", environment = {JOBFIT_TAG = "parents"}}
  status = slurm_job_submit(job, {}, 0)
end
print(status, job.cpus_per_task, #job.environment.JOBFIT_TAG > 20, job.environment.JOBFIT_TAG == "", job.admin_comment)
"""


@pytest.fixture
def submit(tmp_path_factory, needs):
    lua = shutil.which("lua5.1")
    needs(lua and subprocess.run([lua, "-e", "require 'socket.unix'"]).returncode == 0, "lua5.1 and lua-socket")
    with Rig(tmp_path_factory.mktemp("lua"), "teras", {"deadlines": {"submit": "2s"}}) as rig:
        (rig.directory / "driver.lua").write_text(DRIVER)

        def call(minutes=5, times=1):
            command = [lua, "driver.lua", "hooks/job_submit.lua", *map(str, (os.getuid(), minutes, times))]
            done = subprocess.run(command, cwd=rig.directory, capture_output=True, text=True, check=True)
            return [*done.stdout.split(), done.stderr]

        call.rig = rig.install("slurm")
        yield call


def test_it_applies_the_decision_and_keeps_the_sites_comment(submit):
    submit.rig.start("submit")
    *result, own_memory, comment, notice = submit()
    assert (result, comment[:7], notice) == (["0", "16", "true", "false", "site"], "jobfit=", "")
    assert own_memory.startswith("jobfit-memory=16384:host:")
    rejected = submit(minutes=15 * 1440)
    assert (rejected[0], "maximum of 14d" in rejected[-1]) == ("-1", True)


@pytest.mark.parametrize("reply", sabotage.GARBAGE[:-1], ids=repr)
def test_it_lets_jobs_pass_and_stops_calling_a_service_that_fails(submit, reply):
    with sabotage.false_service(submit.rig.socket("submit"), reply) as calls:
        assert submit(times=50) == ["0", "65534", "false", "true", "site", ""]
    assert (len(calls), dropped_faults(submit.rig.places)) == (1, {"service-down": 50})
