"""Every task of a job counts once, and no task of another."""

import subprocess
from pathlib import Path

from jobcore.units import KIB, MIB
from support.lab import V2


def test_the_thesis_check_holds(rig, workload, figure):
    usage = rig.run(workload, "readers", 63, 5, user="alice").usage
    figure(f"{usage.tasks} tasks read {usage.read_chars} bytes")
    assert usage.tasks == 378
    assert abs(usage.read_chars - 396_361_728) <= 8 * KIB


def test_the_starter_is_not_the_job(rig, workload):
    usage = rig.run(workload, "hold", 1, 1500).usage
    assert (usage.tasks, usage.exit_code) == (1, 0)
    assert usage.read_chars <= 2 * KIB
    assert usage.demand_mib < 2.5


def test_orphans_daemons_and_odd_threads_all_count(rig, workload):
    run = rig.run(workload, "awkward")
    assert (run.usage.tasks, run.incomplete) == (10, ())
    assert abs(run.usage.read_chars - 6 * MIB) <= 8 * KIB
    assert 1.5 <= run.usage.elapsed_s < 6  # it waits for the orphan, as LSF does, and not for the daemon


def test_reused_pids_go_to_the_right_job(rig, workload):
    pid_max = Path("/proc/sys/kernel/pid_max")
    usual = pid_max.read_text()
    jobs = [rig.bsub(workload, "storm", count) for count in (500, 700)]
    pid_max.write_text("340")  # the kernel reuses from 300 on, so each pid comes round many times a second
    try:
        stranger = subprocess.Popen([workload, "storm", "900"])
        processes = [rig.dispatch(job) for job in jobs]
        for process in (stranger, *processes):
            assert process.wait() == 0
    finally:
        pid_max.write_text(usual)
    assert [rig.finish(process).usage.tasks for process in processes] == [501, 701]


def test_every_delay_is_measured_and_psi_where_there_is_one(rig, workload):
    usage = rig.run(workload, "direct", 8, "/dev/vdb").usage
    assert usage.blkio_delay_s > 0
    assert usage.read_bytes >= 8 * MIB
    assert None not in (usage.cpu_delay_s, usage.freepages_delay_s, usage.thrashing_delay_s, usage.compact_delay_s)
    assert usage.psi_io_s > 0 if V2 else usage.psi_io_s is None


def test_delays_are_unknown_and_not_zero_with_delay_accounting_off(rig, workload):
    switch = Path("/proc/sys/kernel/task_delayacct")
    switch.write_text("0")
    try:
        run = rig.run(workload, "hold", 4, 300)
    finally:
        switch.write_text("1")
    assert run.usage.swapin_delay_s is None
    assert "sysctl kernel.task_delayacct=1" in run.unknown[0]


def test_a_job_seen_on_its_first_host_only_is_incomplete(rig, workload):
    run = rig.run("-n", 4, workload, "hold", 4, 100, environment={"LSB_MCPU_HOSTS": "node1 2 node2 2 "})
    assert run.incomplete == ("seen on 1 of its 2 hosts",)
