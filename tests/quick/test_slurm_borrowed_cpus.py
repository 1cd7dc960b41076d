"""A Slurm job with fewer CPUs reserved than it asked for: the variables that it sees, and how its steps are fitted."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from support.rig import Rig, wait_for

# srun as far as cli_filter sees it. Its arguments are NAME=VALUE. It prints its options and its environment, and then
# stays until its input ends, as a step would.
SRUN = """
local options, stated = {type = "srun", jobid = "unset", ntasks = "1", ["cpus-per-task"] = "0"}, {}
local function give(name, value)
  if value then options[name], stated[#stated + 1] = value, '"' .. name .. '":"' .. value .. '"' end
end
for name, variable in pairs({jobid = "JOB_ID", ntasks = "NTASKS", ["cpus-per-task"] = "CPUS_PER_TASK",
    ["tres-per-task"] = "TRES_PER_TASK", mem = "MEM_PER_NODE", ["mem-per-cpu"] = "MEM_PER_CPU"}) do
  give(name, os.getenv("SLURM_" .. variable))
end
if os.getenv("SLURM_OVERLAP") then options.overlap_by_variable = "set" end
for _, word in ipairs(arg) do
  local name, value = string.match(word, "^%-*(.-)=(.*)")
  give(name, name == "jobid" and string.match(value, "%d+") or value)
  if name == "mem" then options["mem-per-cpu"] = nil end
end
slurm = {SUCCESS = 0, json_cli_options = function() return table.concat(stated, ",") end}
dofile("cli_filter.lua")
slurm_cli_pre_submit(options)
for name, value in pairs(options) do io.write(name, "=", value, " ") end
for name, value in pairs(require("posix.stdlib").getenv()) do io.write(name, "=", value, " ") end
print()
io.stdout:flush()
io.read("*a")
"""
SCONTROL = '#!/bin/sh\necho "$*" >>asked\ncat "shown-$3"\n'
# It asked for -c 8 --mem=8000, and has -c 2 --mem=1000.
LOWERED = (
    "JOBFIT_OWN=8:1:8000 JOBFIT_CPUS=8:2 JOBFIT_RESIZED=8000:1000:2 JOBFIT_MEMORY_IS=NODE SLURM_MEM_PER_NODE=1000 "
    "SLURM_CPUS_PER_TASK=2 SLURM_TRES_PER_TASK=cpu=2 SLURM_CPUS_ON_NODE=2 SLURM_JOB_CPUS_PER_NODE=2 "
    "SLURM_TASKS_PER_NODE=1 SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST=node1 SLURMD_NODENAME=node1"
)
# The same with --mem-per-cpu=1000.
PER_CPU = "JOBFIT_OWN=8:1:1000 JOBFIT_RESIZED=4000:500:2 JOBFIT_MEMORY_IS=CPU SLURM_MEM_PER_NODE= SLURM_MEM_PER_CPU=500"
SEEN = ("CPUS_PER_TASK", "TRES_PER_TASK", "CPUS_ON_NODE", "JOB_CPUS_PER_NODE", "TASKS_PER_NODE")
TWO_THREADS = "CoresPerSocket=8 CPUTot=16 Sockets=1 ThreadsPerCore=2"


def pairs(text):
    return dict(word.partition("=")[::2] for word in text.split())


def seen(environment):
    return " ".join(environment.get(f"SLURM_{name}", "-") for name in SEEN)


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("hooks")) as rig:
        yield rig.install("slurm").hooks


class Node:
    """The real TaskProlog and cli_filter, with stand-ins for srun, scontrol and the starter."""

    def __init__(self, hooks, directory, lua):
        self.directory, self._lua, self.processes = directory, lua, []
        prolog, calls = re.subn(
            r"until .*jobstarter.starter.*", "until true; do", (hooks / "jobfit-task-prolog").read_text()
        )
        assert calls == 1
        (directory / "prolog").write_text(prolog)
        text = (hooks / "cli_filter.lua").read_text()
        line = next(line for line in text.splitlines() if line.startswith("local SCONTROL"))
        (directory / "cli_filter.lua").write_text(text.replace(line, 'local SCONTROL = "./scontrol"'))
        (directory / "srun.lua").write_text(SRUN)
        (directory / "scontrol").write_text(SCONTROL)
        (directory / "scontrol").chmod(0o755)

    def shows(self, what, text):
        (self.directory / f"shown-{what}").write_text(f"{text}\n")

    def prolog(self, environment):
        """Return the environment that a task gets, if Slurm starts it with this one."""
        environment = {name: value for name, value in environment.items() if value and name.isupper()}
        command = ["/bin/sh", self.directory / "prolog"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        for verb, _, rest in (line.partition(" ") for line in done.stdout.splitlines()):
            if verb == "export":
                environment.update(pairs(rest))
            else:
                environment.pop(rest, None)
        return environment

    def job(self, changes=""):
        script = subprocess.Popen(["sleep", "600"])
        self.processes.append(script)
        return self.prolog(pairs(f"{LOWERED} SLURM_TASK_PID={script.pid} {changes}"))

    def start(self, job, words, **how):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self._lua, "srun.lua", *words.split()]
        self.processes.append(subprocess.Popen(command, cwd=self.directory, env=job, text=True, **pipes, **how))
        return self.processes[-1]

    def srun(self, job, words=""):
        printed, errors = self.start(job, words).communicate(timeout=60)
        assert errors == ""
        return pairs(printed)

    def is_busy(self, job, words):
        step = self.start(job, f"{words} immediate=1")
        return "Requested nodes are busy" in step.communicate(timeout=60)[1] and step.returncode == 1

    def running(self, job, words):
        step = self.start(job, f"{words} immediate=1")
        assert step.stdout.readline(), step.communicate()
        return step


@pytest.fixture
def node(hooks, needs, tmp_path):
    program = shutil.which("lua5.1")
    modules = "require 'socket.unix'; require 'posix'"
    needs(program and subprocess.run([program, "-e", modules]).returncode == 0, "lua5.1, lua-socket and lua-posix")
    made = Node(hooks, tmp_path, program)
    yield made
    for process in made.processes:
        with process:
            process.kill()


def request(options):
    """What Slurm is asked for: tasks, CPUs for each, and flags."""
    flags = [name for name in ("overlap", "overlap_by_variable", "overcommit") if options.get(name) == "set"]
    return " ".join([f"{options['ntasks']}x{options['cpus-per-task']}", *flags])


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ("", "8 cpu=8 8 8 1"),
        ("SLURM_TRES_PER_TASK=gres/gpu:1,cpu:2", "8 gres/gpu:1,cpu:8 8 8 1"),
        ("JOBFIT_OWN=8:3:8000 SLURM_CPUS_ON_NODE=6", "8 cpu=8 24 24 3"),
        # One CPU is a core of two, in which Slurm sees room for two tasks.
        ("SLURM_CPUS_PER_TASK=1 JOBFIT_CPUS=8:1 SLURM_TASKS_PER_NODE=2", "8 cpu=8 8 8 1"),
        # Lowered by the steward, and given its CPUs back.
        ("JOBFIT_CPUS=8:8 JOBFIT_RESIZED= JOBFIT_ASKED=1000 SLURM_TRES_PER_TASK=cpu=8", "8 cpu=8 8 8 1"),
        ("SLURM_CPUS_PER_TASK=8 SLURM_CPUS_ON_NODE=8 SLURM_JOB_CPUS_PER_NODE=8", "8 cpu=8 8 8 1"),
        # Clamped from 16 and then lowered, and only clamped.
        ("JOBFIT_CPUS=16:2", "8 cpu=8 8 8 1"),
        ("JOBFIT_OWN=", "2 cpu=2 2 2 1"),
        # The policy gave it its CPUs, so sbatch set no variable.
        ("SLURM_CPUS_PER_TASK= SLURM_TRES_PER_TASK=", "- - 8 8 1"),
        ("JOBFIT_OWN=8:0:1", "2 cpu=2 2 2 1"),
        ("JOBFIT_OWN=$(x):1:1", "2 cpu=2 2 2 1"),
    ],
)
def test_the_script_sees_the_cpus_that_are_its_own(node, changes, shown):
    assert seen(node.job(changes)) == shown


@pytest.mark.parametrize(
    ("words", "asked", "shown"),
    [
        ("", "1x2", "8 cpu=8 8"),
        ("ntasks=1 cpus-per-task=8 cpu-bind=q", "1x2", "8 cpu=8 8"),
        ("ntasks=1 cpus-per-task=4", "1x1", "4 cpu=4 4"),
        ("cpus-per-task=2", "4x1 overcommit", "2 cpu=2 8"),  # Slurm fills the job with tasks
        ("ntasks=8 cpus-per-task=1", "8x1 overcommit", "1 cpu=1 8"),
        ("ntasks-per-node=4 cpus-per-task=2", "1x1 overcommit", "2 cpu=2 8"),
        ("ntasks=1 cpus-per-task=1 exact=set", "1x2 overlap", "1 cpu=1 1"),
        ("ntasks=1 cpus-per-task=1 exclusive=exclusive", "1x2 overlap_by_variable", "1 cpu=1 1"),
        ("ntasks=1 cpus-per-task=6", "1x2 overlap", "6 cpu=6 6"),
        ("ntasks=1 tres-per-task=cpu=4", "1x1", "4 cpu=4 4"),
        ("ntasks=1 cpus-per-task=1 gres=gpu:1", "1x1", "1 cpu=1 1"),
    ],
)
def test_a_step_fits_the_allocation_and_sees_what_it_asked_for(node, words, asked, shown):
    options = node.srun(node.job(), words)
    assert (request(options), options["tres-per-task"]) == (asked, f"cpu={options['cpus-per-task']}")
    real = f"SLURM_CPUS_PER_TASK={options['cpus-per-task']} SLURM_TRES_PER_TASK={options['tres-per-task']}"
    task = node.prolog({**options, **pairs(f"{real} SLURM_CPUS_ON_NODE=2 SLURM_STEP_ID=0 SLURM_OVERCOMMIT=1")})
    assert seen(task) == f"{shown} 8 1"
    assert (task["SLURM_MEM_PER_NODE"], task.keys() & {"SLURM_OVERCOMMIT", "SLURM_OVERLAP"}) == ("8000", set())


def test_a_step_that_exports_nothing_sees_the_same(node):
    options = node.srun(node.job(), "ntasks=1 cpus-per-task=4 export=NONE")
    passed = {name: value for name, value in options.items() if name.startswith("SLURM_")}
    task = node.prolog({**passed, **pairs("SLURM_CPUS_PER_TASK=1 SLURM_CPUS_ON_NODE=1 SLURM_STEP_ID=0")})
    assert (seen(task), [name for name in task if name.startswith("SLURM_JOBFIT")]) == ("4 cpu=4 4 8 1", [])
    assert request(node.srun(task, "ntasks=1 overlap=set")) == "1x1 overlap"


def test_a_step_that_is_not_given_the_cpus_of_a_task_keeps_the_whole_job(node):
    job = node.job()
    del job["SLURM_CPUS_PER_TASK"], job["SLURM_TRES_PER_TASK"]
    assert [request(node.srun(job, words)) for words in ("", "ntasks=8")] == ["1x0", "8x0 overcommit"]
    options = node.srun(job, "exact=set")
    real = "SLURM_CPUS_PER_TASK=2 SLURM_TRES_PER_TASK=cpu=2 SLURM_STEP_ID=0"
    assert (request(options), seen(node.prolog({**options, **pairs(real)}))) == ("1x2 overlap", "- - 1 8 1")


def test_a_step_that_slurm_would_have_refused_still_asks_for_too_much(node):
    assert request(node.srun(node.job(), "ntasks=3 cpus-per-task=3")) == "3x3"
    assert node.srun(node.job(), "mem=8001")["mem"] == "8001"
    assert node.srun(node.job(PER_CPU), "mem-per-cpu=1001")["mem-per-cpu"] == "4004"


def test_a_job_that_is_clamped_too_has_its_steps_held_to_the_clamp(node):
    assert request(node.srun(node.job("JOBFIT_CPUS=16:2"), "ntasks=1 cpus-per-task=16")) == "1x2"


@pytest.mark.parametrize(
    ("changes", "words", "option", "limit_mib"),
    [
        ("", "", "mem", 8000),
        ("", "ntasks=1 cpus-per-task=1 mem=2G", "mem", 2048),
        ("", "ntasks=1 cpus-per-task=2 mem-per-cpu=300", "mem-per-cpu", 600),
        (PER_CPU, "ntasks=1 cpus-per-task=3", "mem-per-cpu", 3000),
        (PER_CPU, "mem=700", "mem", 700),
    ],
)
def test_the_node_is_told_the_memory_that_a_step_asked_for(node, changes, words, option, limit_mib):
    options = node.srun(node.job(changes), words)
    assert (options[option], options["JOBFIT_STEP"]) == ("0", f"{limit_mib}:0:mem")


def test_a_list_of_cpus_to_bind_to_is_dropped(node):
    bindings = [node.srun(node.job(), f"cpu-bind={how}")["cpu-bind"] for how in ("map_cpu:0,7", "cores")]
    assert bindings == ["none", "cores"]


@pytest.mark.parametrize(
    ("changes", "words", "at_once"),
    [
        ("", "cpus-per-task=1 mem=100", 8),
        ("", "cpus-per-task=1 mem=100 exclusive=exclusive", 8),
        ("", "cpus-per-task=3 mem=0", 2),
        ("", "cpus-per-task=1 mem=2500", 3),
        ("", "cpus-per-task=1", 1),  # each inherits all of the job's memory
        (PER_CPU, "cpus-per-task=1 mem-per-cpu=2000", 4),
    ],
)
def test_as_many_steps_run_at_once_as_the_request_has_room_for(node, changes, words, at_once):
    job, words = node.job(changes), f"ntasks=1 {words}"
    steps = [node.running(job, words) for _ in range(at_once)]
    assert (node.is_busy(job, words), node.is_busy(job, f"{words} overlap=set")) == (True, False)
    assert not node.is_busy(node.job(changes), words), "the steps of another job do not count"
    steps[at_once // 2].kill()
    steps[at_once // 2].wait()
    assert not node.is_busy(job, words)


def test_steps_take_whole_cores(node):
    node.shows("node", f"NodeName=node1 {TWO_THREADS}")
    job, words = node.job(), "ntasks=1 cpus-per-task=1 mem=100"
    assert request(node.srun(job, "ntasks=1 cpus-per-task=4")) == "1x2 overlap"
    for _ in range(4):
        node.running(job, words)
    assert node.is_busy(job, words)


def test_steps_do_not_wait_for_memory_where_slurm_does_not_count_it(node):
    node.shows("config", "SelectTypeParameters    = CR_CORE")
    job = node.job()
    node.running(job, "ntasks=1 cpus-per-task=1")
    assert not node.is_busy(job, "ntasks=1 cpus-per-task=1")


def test_a_crowd_of_steps_all_get_a_turn_and_never_too_many_at_once(node):
    job, most = node.job(), 0
    waiting = [node.start(job, "ntasks=1 cpus-per-task=2 mem=100") for _ in range(12)]
    for step in waiting:
        os.set_blocking(step.stdout.fileno(), False)
    while waiting:
        started = set()

        def is_full(started=started):
            started.update(step for step in waiting if step.stdout.buffer.read())
            return len(started) >= 4

        wait_for(is_full, "four steps")
        most = max(most, len(started))
        for step in started:
            step.stdin.close()
            waiting.remove(step)
    assert most == 4


def test_a_small_step_passes_a_large_one_that_waits_and_a_signal_ends_the_wait(node):
    job = node.job()
    node.running(job, "ntasks=1 cpus-per-task=1 mem=100")
    large = node.start(job, "", preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))
    assert not node.is_busy(job, "ntasks=1 cpus-per-task=1 mem=100")
    large.terminate()
    assert (*large.communicate(timeout=60), large.returncode) == ("", "srun: Cancelled pending step for job 7\n", 1)


def test_an_allocation_that_the_job_makes_does_not_inherit_its_loan(node):
    assert request(node.srun({**node.job(), "SLURM_JOB_ID": "8", "JOBFIT_RESIZED": ""}, "ntasks=4")) == "4x8"


@pytest.mark.parametrize("comment", ["site jobfit-own=8:1:8000 jobfit=1", '{"a": 1, "jobfit-own": "8:1:8000"}'])
@pytest.mark.parametrize("job_id", ["7", "5_2"])
def test_an_attach_from_outside_is_fitted_by_what_slurm_knows(node, comment, job_id):
    node.shows("job", f"JobId=7 JobName=x AdminComment={comment} CPUs/Task=2 MinMemoryNode=1000M")
    options = node.srun({}, f"--jobid={job_id} overlap=set ntasks=1 cpus-per-task=8 mem=4000")
    assert (request(options), options["mem"], options["JOBFIT_STEP"]) == ("1x2 overlap", "0", "4000:0:mem")
    assert (node.directory / "asked").read_text() == f"--oneliner show job {job_id}\n"
    real = "SLURM_CPUS_PER_TASK=2 SLURM_CPUS_ON_NODE=2 SLURM_MEM_PER_NODE=1000 SLURM_STEP_ID=3"
    task = node.prolog({**options, **pairs(f"{real} SLURM_JOB_ID=7 SLURM_JOB_NODELIST=node1")})
    assert (seen(task), task["SLURM_MEM_PER_NODE"]) == ("8 - 8 8 -", "8000")
    assert request(node.srun(task, "overlap=set")) == "1x2 overlap"


def test_an_attach_gets_its_share_of_a_job_that_has_only_less_memory(node):
    node.shows("job", "JobId=7 JobName=x AdminComment=jobfit-own=0:1:8192 CPUs/Task=8 MinMemoryNode=1G")
    other_job = {**node.job(), "SLURM_JOB_ID": "6"}
    options = node.srun(other_job, "--jobid=7 overlap=set cpus-per-task=8 mem=4G")
    assert (request(options), options["mem"]) == ("1x8 overlap", "512")


def test_an_attach_to_a_job_that_jobfit_left_alone_is_unchanged(node):
    node.shows("job", "JobId=7 JobName=x CPUs/Task=2 MinMemoryNode=1000M")
    options = node.srun({}, "--jobid=7 cpus-per-task=8 mem=4000")
    assert (request(options), options["mem"]) == ("1x8", "4000")
