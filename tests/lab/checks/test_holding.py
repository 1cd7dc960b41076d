"""Lowered jobs that all grow at once, on a node that has room for fewer than three of them."""

import contextlib
import os
import re
import signal
import subprocess
import time

import pytest

from jobcore.records import HELD, Ending
from support.growing import after_gate, ways_to_grow
from support.lab import CGROUPS, V2, actions, cgroup_of, is_frozen, rusage
from support.rig import wait_for

NODE_MIB, ASKED_MIB, NEEDED_MIB = 1400, 550, 520


@pytest.fixture(scope="module", autouse=True)
def _as_under_systemd(rig):
    """A starter that waits would launch a sidecar of its own in place of one that a check has killed."""
    starter = rig.hooks / "jobstarter"
    text = starter.read_text()
    starter.write_text(re.sub(r"(exec lsf \$\$) .*? serve sidecar --idle-exit \d+", r"\1", text))
    assert starter.read_text() != text
    yield
    starter.write_text(text)


@pytest.fixture
def full_node(node):
    subprocess.run(["swapoff", "/dev/vda"], check=True)
    node.resize(NODE_MIB)
    return node


def lowered(rig, command, *options):
    return rig.bsub("-q", "lowered", *options, *rusage(ASKED_MIB), command)


def start(rig, submissions):
    """Returns once each has started its command or waits to."""
    jobs = [rig.dispatch(each) for each in submissions]
    wait_for(lambda: len(list((rig.places.node / "jobs").glob("[!.]*"))) >= len(jobs), "the jobs to register")
    return jobs


def pack(rig, workload, gate):
    ways = ways_to_grow(workload, NEEDED_MIB).values()
    neighbour = rig.bsub(*rusage(100), after_gate(gate, f"{workload} hold 80 3000"))
    return start(rig, [neighbour, *(lowered(rig, after_gate(gate, way)) for way in ways)])


def all_finish(rig, jobs):
    try:
        runs = [rig.finish(job) for job in jobs]
    except subprocess.TimeoutExpired:
        journal = [path.read_text() for path in (rig.places.node / "jobs").glob("[!.]*")]
        print([job.poll() for job in jobs], *journal, *map(rig.log, rig.services), sep="\n")
        raise
    assert [(job.output, job.returncode) for job in jobs] == [("done\n", 0)] * len(jobs), runs
    return runs


def was_held_while_growing(run):
    return any("before its first" not in text for text in actions(run, HELD))


@pytest.mark.long
def test_all_finish_and_the_neighbour_is_never_held(rig, full_node, workload, tmp_path, figure):
    jobs = pack(rig, workload, tmp_path / "gate")
    (tmp_path / "gate").touch()
    neighbour, *runs = all_finish(rig, jobs)
    figure(f"held for {[round(run.usage.held_s) for run in runs]} s")
    assert {run.ending for run in runs} == {Ending.COMPLETED}
    assert any(map(was_held_while_growing, runs))
    assert (neighbour.usage.frozen_s, actions(neighbour, HELD)) == (0, [])
    for run in runs:
        assert abs(run.ended - run.started - run.usage.held_s - run.usage.elapsed_s) < 0.1
    wait_for(lambda: not rig.places.lending.exists(), "the node to stop lending")


def test_a_stand_in_releases_them_in_a_safe_order_while_the_sidecar_stays_down(rig, full_node, workload, tmp_path):
    with limits_service(rig):
        jobs = pack(rig, workload, tmp_path / "gate")
        (tmp_path / "gate").touch()
        wait_for(lambda: full_node.used_mib() > 400, "the jobs to grow")
        rig.stop("sidecar", signal.SIGKILL)
        neighbour, *runs = all_finish(rig, jobs)
        assert (actions(neighbour, HELD), any(map(was_held_while_growing, runs))) == ([], True)
        rig.start("sidecar")


def test_a_job_goes_on_whatever_a_killed_sidecar_did_to_it_last(rig, full_node, workload, tmp_path):
    jobs = pack(rig, workload, tmp_path / "gate")
    rig.stop("sidecar", signal.SIGKILL)
    for job in jobs[1:]:  # as if it had done this just after writing the journal
        cgroup = CGROUPS / cgroup_of(job.pid)[1:]
        if not V2:
            (cgroup / "memory.oom_control").write_text("1")
            (cgroup / "memory.limit_in_bytes").write_text("30M")
        elif (cgroup / "memory.high").read_text() != "max\n":
            (cgroup / "memory.high").write_text("30M")
            (cgroup / "cpu.max").write_text("1000")
    rig.start("sidecar")
    (tmp_path / "gate").touch()
    all_finish(rig, jobs)


@contextlib.contextmanager
def limits_service(rig):
    rig.start("limits")
    try:
        yield
    finally:
        rig.stop("limits")


@pytest.mark.long
def test_with_swap_all_finish_and_none_has_to_wait(rig, node, workload, tmp_path):
    node.resize(NODE_MIB)
    jobs = pack(rig, workload, tmp_path / "gate")
    (tmp_path / "gate").touch()
    assert [actions(run, HELD) for run in all_finish(rig, jobs)] == [[]] * len(jobs)


@pytest.fixture
def held(rig, full_node, workload, tmp_path):
    """A job that is held, and the gate that ends the two jobs that it waits for."""

    def make(command):
        full_node.resize(NODE_MIB + 64)  # on cgroup v1, two whole requests and a third job's first step take that
        keep = f"{workload} hold {NEEDED_MIB} 1000000 & {after_gate(tmp_path / 'end', 'kill $!')}"
        job, *others = start(rig, [lowered(rig, after_gate(tmp_path / "grow", command)), *[lowered(rig, keep)] * 2])
        wait_for(lambda: full_node.used_mib() > 2 * NEEDED_MIB, "the others to grow")
        (tmp_path / "grow").touch()
        wait_for(lambda: is_frozen(job.pid), "the hold")
        return job, others

    return make


@pytest.mark.long
def test_a_held_job_acts_on_a_signal(rig, held, workload, tmp_path):
    job, others = held(f"trap 'echo trapped; exit 3' TERM; {workload} grow {NEEDED_MIB} 5 1")
    os.killpg(job.pid, signal.SIGTERM)
    rig.finish(job)
    assert (job.output, job.returncode) == ("trapped\n", 3)
    (tmp_path / "end").touch()
    all_finish(rig, others)


@pytest.mark.long
def test_no_job_stays_held_once_every_service_is_gone(rig, held, workload, tmp_path):
    job, others = held(f"{workload} grow {NEEDED_MIB} 5 1")
    (tmp_path / "end").touch()
    rig.stop("sidecar", signal.SIGKILL)
    began = time.monotonic()
    assert [each.communicate(timeout=300)[0] for each in (*others, job)] == ["done\n"] * 3
    assert time.monotonic() - began > 115


@pytest.mark.long
def test_files_that_a_job_leaves_in_memory_make_others_wait_and_kill_none(rig, full_node, workload, tmp_path):
    left = "/dev/shm/left"
    growers = [lowered(rig, after_gate(tmp_path / "gate", f"{workload} hold {NEEDED_MIB} 2000"))] * 3
    try:
        all_finish(rig, start(rig, [lowered(rig, f"head -c {NEEDED_MIB}M /dev/zero >{left} && echo done")]))
        jobs = start(rig, growers)
        (tmp_path / "gate").touch()
        assert any(run.usage.held_s for run in all_finish(rig, jobs))
    finally:
        os.unlink(left)
