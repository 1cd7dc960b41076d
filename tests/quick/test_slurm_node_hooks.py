"""What TaskProlog shows a job whose CPUs were clamped, how its srun is fitted, and where doctor looks for the hooks."""

import os
import shutil
import subprocess

import pytest

from esub.slurm.checkup import compare_slurm
from jobcore.site.model import Site
from support.rig import Rig

IN_JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node1"}
CUT = {"JOBFIT_CPUS": "4:1", "JOBFIT_MEMORY_IS": "CPU", "SLURM_CPUS_PER_TASK": "1", **IN_JOB}
SRUN = """
slurm = {SUCCESS = 0}
dofile("cli_filter.lua")
options = {type = "srun", jobid = "7", ["mem-per-cpu"] = os.getenv("WANTED")}
slurm_cli_pre_submit(options)
print(options["mem-per-cpu"], os.getenv("JOBFIT_STEP"))
"""
SUBMIT = """
slurm = {SUCCESS = 0, log_info = function() end, log_user = function() end}
dofile("job_submit.lua")
job = {user_id = tonumber(os.getenv("USER_ID")), script = "#!/bin/sh\\nsolve", array_inx = os.getenv("INDEXES"),
       environment = {JOBFIT_ARRAY = os.getenv("INHERITED")}}
slurm_job_submit(job, {}, 0)
print(job.environment.JOBFIT_ARRAY)
"""


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("hooks")) as rig:
        yield rig.install("slurm").start("submit", "sidecar").hooks


@pytest.fixture
def lua(hooks, needs):
    program = shutil.which("lua5.1")
    modules = "require 'socket.unix'; require 'posix'"
    needs(program and subprocess.run([program, "-e", modules]).returncode == 0, "lua5.1, lua-socket and lua-posix")
    return lambda text, **variables: subprocess.check_output([program, "-e", text], cwd=hooks, env=variables, text=True)


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ("JOBFIT_RESIZED=8192:100:1 SLURM_MEM_PER_CPU=100", "2048"),
        ("JOBFIT_RESIZED=8192:8192:1 SLURM_MEM_PER_CPU=8192", "2048"),
        ("JOBFIT_RESIZED=8192:2048:1 SLURM_MEM_PER_CPU=2048", "2048"),
        ("JOBFIT_RESIZED=8192:100:1 SLURM_MEM_PER_CPU=51 JOBFIT_ASKED=8192", "2048"),
        ("JOBFIT_RESIZED=2731:100:3 SLURM_MEM_PER_CPU=100 JOBFIT_CPUS=4:3 SLURM_CPUS_PER_TASK=3", "2048"),
        ("JOBFIT_RESIZED=2048:100:0 SLURM_MEM_PER_CPU=100 JOBFIT_CPUS=4:4 SLURM_CPUS_PER_TASK=4", "2048"),
        ("JOBFIT_RESIZED=8192:100:1 SLURM_MEM_PER_CPU=100 SLURM_STEP_ID=0 JOBFIT_STEP=2048:100:mem-per-cpu", "2048"),
        ("JOBFIT_RESIZED=8192:100:1 SLURM_MEM_PER_CPU=50 SLURM_STEP_ID=0 JOBFIT_STEP=1024:50:mem-per-cpu", "1024"),
    ],
)
def test_a_job_sees_the_memory_for_each_cpu_that_it_asked_for(hooks, variables, shown):
    environment = {**CUT, **dict(word.split("=") for word in variables.split())}
    done = subprocess.run(hooks / "jobfit-task-prolog", env=environment, capture_output=True, text=True, check=True)
    environment.update(line.removeprefix("export ").split("=") for line in done.stdout.splitlines())
    assert (environment["SLURM_MEM_PER_CPU"], done.stderr) == (shown, "")


@pytest.mark.parametrize(
    ("granted", "wanted", "share"), [(100, 2048, 100), (100, 1024, 50), (8192, 2048, 8192), (100, 8192, 100)]
)
def test_a_step_gets_the_same_share_of_a_job_whose_cpus_were_cut(lua, granted, wanted, share):
    printed = lua(SRUN, **CUT, JOBFIT_RESIZED=f"8192:{granted}:1", WANTED=str(wanted))
    assert printed.split() == [str(share), f"{wanted}:{share}:mem-per-cpu"]


def test_a_step_keeps_its_memory_in_a_job_that_names_none_and_whose_cpus_were_clamped(lua):
    assert lua(SRUN, **IN_JOB, JOBFIT_RESIZED="0:0:2", WANTED="400").split() == ["400", "nil"]


def test_job_submit_marks_an_array_and_not_a_job_that_an_element_submits(lua):
    assert lua(SUBMIT, USER_ID=str(os.getuid()), INDEXES="1-3") == "1\n"
    assert lua(SUBMIT, USER_ID=str(os.getuid()), INHERITED="1") == "\n"


def test_doctor_looks_beside_slurm_conf_for_hooks_that_are_named_without_a_path(hooks, tmp_path):
    def missing(directory):
        shown = f"SLURM_CONF = {directory}/slurm.conf\nTaskProlog = jobfit-task-prolog\nTaskEpilog = jobfit-task-epilog"
        return [finding.text for finding in compare_slurm(Site(), shown) if finding.text.startswith("Task")]

    assert missing(hooks) == []
    assert missing(tmp_path) == ["TaskProlog does not call jobfit", "TaskEpilog does not call jobfit"]
