"""The CPU profile: of real processes under both trackers, and on its way through the journal and the store.

A thread that never rests counts as 1 whether it runs or waits, so these figures hold on a busy machine too.
"""

import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jobcache.store.merging import merge_parts
from jobcore import bounds
from jobcore.records import DecisionContext, Relatives
from jobstarter.allocation import Allocation
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.kernel.netlink import NAMES
from jobstarter.measure import cpu_profile, waits
from jobstarter.measure.counters import Counters
from jobstarter.measure.cpu_profile import CpuProfile
from jobstarter.measure.tracking import EventTracker, ProcTracker
from support.deciding import decide, made_up_run

ON_ONE_CPU = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
SPIN = "timeout {} sh -c 'while :; do :; done'"
THREADS = """
import hashlib, sys, threading, time
end = time.monotonic() + 3
def spin():
    while time.monotonic() < end:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)  # without the interpreter's lock
for _ in range(4):
    threading.Thread(target=spin).start()
"""
EXEC_BY_A_THREAD = """
import os, threading
threading.Thread(target=os.execvp, args=("bash", ["bash", "-c", "while ((SECONDS < 4)); do :; done"])).start()
threading.Event().wait()
"""


def seconds_at(profile, low, high=math.inf):
    return sum(seconds for level, seconds in profile if low <= level <= high)


def share_at(profile, low, high=math.inf):
    return seconds_at(profile, low, high) / seconds_at(profile, 0)


@pytest.fixture(params=[EventTracker, ProcTracker], ids=["events", "proc"])
def profile_of(request, needs):
    needs(procfs.has_schedstat(), "a kernel with CONFIG_SCHED_INFO")
    try:
        tracker = request.param()
    except OSError:
        pytest.skip("needs CAP_NET_ADMIN")

    def measure(*command):
        words = [*ON_ONE_CPU, "sh", "-c", 'read go; exec "$@"', "sh", *map(str, command)]
        with subprocess.Popen(words, stdin=subprocess.PIPE) as process:
            job = Job(Allocation("id", "part", os.getuid(), "local", "1", time.time()))
            tracker.update()
            tracker.add(job.counters, process.pid, None)
            job.sample_cpus(tracker)
            process.stdin.close()
            while not procfs.stat(process.pid).ended:
                time.sleep(0.3)
                tracker.update()
                job.sample_cpus(tracker)
        return job.cpu_profile.entries()

    with contextlib.closing(tracker):
        yield measure


def test_four_threads_on_one_cpu_show_as_four(profile_of):
    assert share_at(profile_of(sys.executable, "-c", THREADS), 3.3, 4.7) > 0.6


def test_a_burst_is_told_from_a_steady_load(profile_of):
    burst = profile_of("sh", "-c", f"for _ in 1 2 3; do {SPIN.format(1.5)} & done; wait; sleep 3")
    steady = profile_of("sh", "-c", SPIN.format(3))
    assert (share_at(burst, 2.4, 3.6) > 0.15, share_at(burst, 0, 0.1) > 0.5) == (True, True), burst
    assert share_at(steady, 0.8, 1.2) > 0.7, steady


def test_processes_that_live_for_less_than_an_interval_count(profile_of):
    short = "sh -c 'n=0; while [ $n -lt 20000 ]; do n=$((n + 1)); done'"
    profile = profile_of("bash", "-c", f"for _ in 1 2 3; do while ((SECONDS < 4)); do {short}; done & done; wait")
    assert share_at(profile, 2, 4) > 0.6, profile


def test_a_program_that_a_thread_has_started_by_exec_is_followed(profile_of):
    assert share_at(profile_of(sys.executable, "-c", EXEC_BY_A_THREAD), 0.8, 1.2) > 0.6


def test_jobfit_run_records_a_profile(rig):
    done = rig.jobfit("run", "--", *ON_ONE_CPU, sys.executable, "-c", THREADS)
    assert done.returncode == 0, done.stderr
    rig.start("submit", "collector")
    run = rig.job_history("last").run
    assert share_at(run.cpu_profile, 3.3, 4.7) > 0.6
    assert seconds_at(run.cpu_profile, 0) == pytest.approx(run.usage.elapsed_s, abs=0.5)


def test_a_restart_keeps_the_profile_so_far_and_marks_the_gap(rig):
    rig.install().start("submit", "sidecar", "collector")
    job = rig.launch("sh", "-c", f"{SPIN.format(2)}; echo spun; read go", stdin=subprocess.PIPE)
    job.stdout.readline()
    rig.stop("sidecar", signal.SIGTERM)
    rig.start("sidecar")
    time.sleep(2)
    run = rig.finish(job)
    assert run.gaps == ("the sidecar was down for part of the run",)
    assert (seconds_at(run.cpu_profile, 0.8, 1.2) > 1, seconds_at(run.cpu_profile, 0, 0.1) > 0.5) == (True, True)


def test_frozen_time_is_left_out():
    class Busy:
        def runnable_s(self, counters):
            return job.age_s - job.frozen_s

    job = Job(Allocation("id", "part", 0, "local", "1", time.time()))
    job.sample_cpus(Busy())
    job.began, job.thawed_s = job.began - 100, 90
    job.sample_cpus(Busy())
    assert job.cpu_profile.entries() == (pytest.approx((1, 10), rel=0.05),)


def test_a_kernel_that_does_not_count_waiting_gives_no_profile(monkeypatch):
    monkeypatch.setattr(procfs, "has_schedstat", lambda: False)
    job, tracker = Job(Allocation("id", "part", 0, "local", "1", time.time())), ProcTracker()
    tracker.add(job.counters, os.getpid(), None)
    for _ in range(2):
        job.sample_cpus(tracker)
        job.began -= 1
    assert job.cpu_profile.entries() == ()


def test_noise_around_one_cpu_stays_one_and_any_run_has_few_entries():
    steady, wild, total_s = CpuProfile(), CpuProfile(), 0
    for second in range(1001):
        steady.add(second, second + 0.03 * (second % 2))
        wild.add(second, total_s := total_s + (second / 30) ** 2)
    assert steady.entries() == ((1.0, 1000),)
    assert len(wild.entries()) == 41
    assert sum(level * seconds for level, seconds in wild.entries()) == pytest.approx(total_s, rel=1e-3)


def test_parts_on_one_host_add_their_seconds_and_an_unknown_part_makes_all_unknown():
    first, second = (made_up_run(9, at, cpu_profile=((1.0, 10), (level, 5))) for at, level in ((1, 4.0), (2, 2.0)))
    assert merge_parts([first, second]).cpu_profile == ((1.0, 20), (2.0, 5), (4.0, 5))
    assert merge_parts([first, replace(second, cpu_profile=())]).cpu_profile == ()
    assert merge_parts([first, replace(second, hosts=("node2",))]).cpu_profile == ()
    merged = merge_parts([made_up_run(9, n, cpu_profile=((n / 10, 2),)) for n in range(100)]).cpu_profile
    assert (len(merged), sum(level * seconds for level, seconds in merged)) == (40, pytest.approx(990, rel=1e-3))


@pytest.mark.parametrize(
    "fields",
    [
        {"cpu_profile": ((math.nan, 1),)},
        {"cpu_profile": ((1, -1),)},
        {"cpu_profile": ((1, math.inf),)},
        {"cpu_profile": ((2, 1), (1, 1))},
        {"cpu_profile": tuple((n, 1) for n in range(65))},
        {"relatives": Relatives(pool="../x")},
    ],
)
def test_a_run_with_an_impossible_profile_or_relative_is_out_of_bounds(fields):
    sound = made_up_run(9, 1, cpu_profile=((0, 1), (1.5, 2)), relatives=Relatives("ab", "cd", "ef"))
    assert (bounds.fault_of(sound), bool(bounds.fault_of(replace(sound, **fields)))) == (None, True)


@pytest.mark.parametrize("fields", [{"earlier": "a b"}, {"relatives": Relatives(variant="x" * 65)}])
def test_a_decision_with_an_impossible_relative_is_out_of_bounds(fields):
    sound = decide("bsub ./a").decision
    assert bounds.fault_of(sound) is None
    assert "none of jobfit's" in bounds.fault_of(replace(sound, context=DecisionContext((), **fields)))


class Sleeper:
    """A shell, and the threads beside it, whose run-queue delays the test sets."""

    def __init__(self, monkeypatch, others):
        self.counters, self.waited_ns, self.clock = Counters({1}), 0, itertools.count()
        monkeypatch.setattr(procfs, "cpu_clock_ns", lambda pid: next(self.clock))
        monkeypatch.setattr(procfs, "threads", lambda pid: range(1, 2 + others))
        monkeypatch.setattr(procfs, "schedstat", lambda pid, tid: (0, self.waited_ns if tid == 1 else 0))
        monkeypatch.setattr(procfs, "stat", lambda pid: None)
        monkeypatch.setattr(procfs, "is_runnable", lambda tid: self.is_runnable)
        self.polled, self.is_runnable = cpu_profile.PolledRunnable(), False

    def has_task(self, tid):
        return True

    def read(self):
        return cpu_profile.runnable_with_exit_records(self.counters, self), self.polled.read([1])


@pytest.mark.parametrize(("booked_s", "others", "counted_s"), [(3, 0, 0), (3600, 500, 0), (0.8, 0, 0.8), (3, 500, 3)])
def test_a_sleep_that_is_booked_as_a_wait_does_not_count(monkeypatch, booked_s, others, counted_s):
    shell = Sleeper(monkeypatch, others)
    assert shell.read() == (0, 0)
    shell.waited_ns = round(booked_s * 1e9)
    assert shell.read() == pytest.approx((counted_s, counted_s), abs=0.05)


@pytest.mark.parametrize(("is_runnable", "counted_s"), [(True, 1), (False, 0)], ids=["starved", "asleep"])
def test_a_wait_that_lasts_for_many_readings_counts_as_it_goes(monkeypatch, is_runnable, counted_s):
    now_ns, instants = 0, itertools.count()
    monkeypatch.setattr(waits, "time", SimpleNamespace(monotonic_ns=lambda: now_ns + next(instants)))
    thread, totals = Sleeper(monkeypatch, 0), []
    thread.is_runnable = is_runnable
    for second in range(30):
        now_ns, thread.waited_ns = second * 10**9, second // 5 * 5 * 10**9
        totals.append(thread.read())
    for before, after in zip(totals[5:], totals[6:]):
        assert after == pytest.approx([each + counted_s for each in before], abs=0.001)


def test_a_sleep_that_is_booked_as_a_wait_in_an_exit_record_does_not_count(monkeypatch):
    shell = Sleeper(monkeypatch, 0)
    shell.read()
    shell.counters.add_exits([tuple({"pid": 1, "cpu_delay": 60 * 10**9}.get(name, 0) for name in NAMES)])
    shell.counters.processes.clear()
    assert cpu_profile.runnable_with_exit_records(shell.counters, shell) == 0
