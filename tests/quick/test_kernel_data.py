"""The sidecar's parsers and bookkeeping, which need no kernel."""

import ctypes
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobcore.resources import Resources
from jobcore.tag import Tag
from jobstarter.allocation import Allocation
from jobstarter.cgroups import hierarchy
from jobstarter.control.cpusets import best_fit
from jobstarter.control.guard import may_freeze, spare_s
from jobstarter.job import Job
from jobstarter.kernel import netlink
from jobstarter.measure import hotset
from jobstarter.measure.counters import Counters
from jobstarter.measure.demand import MAX_STEPS, Timeline
from jobstarter.measure.ownership import Ownership

U8, U16, U32, U64 = ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64


def kernel_struct(version):
    """struct taskstats as that version declares it, laid out by ctypes and not by the offsets under test."""

    def delay(name, since=1):
        parts = [f"{name}_count", f"{name}_delay"] + ([f"{name}_max", f"{name}_min"] if version == 15 else [])
        return [(part, U64) for part in parts] if version >= since else []

    def wide(names):
        return [(name, U64) for name in names.split()]

    fields = [("version", U16), ("exit_status", U32), ("flag", U8), ("nice", U8)]
    fields += [
        *delay("cpu"),
        *delay("blkio"),
        *delay("swapin"),
        *wide("real virtual"),
        ("comm", U8 * 32),
        ("sched", U64),
    ]
    fields += [(name, U32) for name in ("uid", "gid", "pid", "ppid", "btime")]
    fields += wide(
        "etime user_us system_us minflt majflt core virt high_water_kib vm read_chars write_chars reads writes"
    )
    fields += wide("read_bytes write_bytes cancelled nvcsw nivcsw uscaled sscaled realscaled")
    fields += [*delay("freepages"), *delay("thrashing", 9), *wide("btime64" * (version >= 10)), *delay("compact", 11)]
    fields += [*wide("tgid tgetime dev inode" * (version >= 12)), *delay("wpcopy", 13), *delay("irq", 14)]
    fields += [("extremes", U64 * 16)] * (version >= 16)
    return type("taskstats", (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize("version", range(8, 18))
def test_every_taskstats_version_is_decoded(version):
    declared = [name for name in netlink.NAMES if hasattr(kernel_struct(version), name)]
    values = {name: 1000 + position for position, name in enumerate(declared)}
    record = bytes(kernel_struct(version)(version=version, **values))
    for_thread = netlink.attribute(4, netlink.attribute(1, b"\0" * 4) + netlink.attribute(3, record))
    for_process = netlink.attribute(5, netlink.attribute(2, b"\0" * 4) + netlink.attribute(3, b"\xff" * len(record)))
    message = netlink.message(20, 0, b"\0" * 4 + for_thread + for_process)
    span = netlink.find_record(message)
    assert (
        dict(zip(netlink.NAMES, netlink.layout(span.version, span.length, span.start).unpack_from(message))) == values
    )
    assert version != 13 or span.length == 416


def exit_of(pid, read_chars=1):
    return tuple({"pid": pid, "read_chars": read_chars}.get(name, 0) for name in netlink.NAMES)


@given(st.randoms(use_true_random=True))
def test_every_exit_goes_to_its_job_however_pids_are_reused_and_events_are_batched(random):
    tallies, ownership = [Counters(), Counters()], Ownership([3])
    alive = {1: (1, tallies[0]), 2: (2, tallies[1]), 3: (3, None)}  # task: its process and job
    for pid, counters in enumerate(tallies, 1):
        ownership.adopt(counters, pid, [pid])
    expected, forks, exits, read_exits = dict.fromkeys([*tallies, None], 0), [], [], None
    for step in range(300):
        task, action = random.choice(sorted(alive)), random.random()
        process, counters = alive[task]
        free = sorted(set(range(4, 12)) - set(alive) - {process for process, _ in alive.values()})
        if action < 0.4 and free:
            child, is_thread = random.choice(free), random.random() < 0.4
            alive[child] = (process if is_thread else child, counters)
            forks.append((99 if is_thread else process, child, alive[child][0]))
        elif action < 0.8 and task > 3:
            del alive[task]
            exits.append(exit_of(task, step))
            expected[counters] += step
        elif action > 0.9 and read_exits is None:  # the exits are read first, and the forks a moment later
            read_exits, exits = exits, []
        elif action > 0.9:
            ownership.apply(forks, read_exits)
            forks, read_exits = [], None
    if read_exits is None:
        read_exits, exits = exits, []
    ownership.apply(forks, read_exits)
    ownership.apply([], exits)
    for counters in tallies:
        assert counters.totals.get("read_chars", 0) == expected[counters]
        assert counters.processes == {process for process, owner in alive.values() if owner is counters}


@pytest.mark.parametrize(
    ("path", "job"),
    [
        ("/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0", "/system.slice/slurmstepd.scope/job_7"),
        (
            "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_1",
            "/system.slice/slurmstepd.scope/sEKNKTV3WPV500",
        ),
        ("/slurm_node1/uid_5/job_7/step_0", "/slurm_node1/uid_5/job_7"),
        ("/lsf/cluster1/job.12.345.1700000000/task", "/lsf/cluster1/job.12.345.1700000000"),
        ("/system.slice/lsfd.service", None),
        ("/user.slice/user-1000.slice/session-3.scope", None),
    ],
)
def test_the_schedulers_cgroup_is_found_in_the_path(path, job):
    assert hierarchy.scheduler_part(path) == job


def test_mounts_of_both_versions():
    points = hierarchy.mounts(
        "30 24 0:26 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw\n"
        "35 24 0:31 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    )
    assert (points[hierarchy.UNIFIED].name, points["cpuacct"].name, "memory" in points) == (
        "unified",
        "cpu,cpuacct",
        False,
    )


@pytest.mark.parametrize(
    ("count", "chosen"), [(1, [7]), (2, [4, 5]), (4, [0, 1, 2, 3]), (5, [0, 1, 2, 3, 7]), (9, None)]
)
def test_best_fit(count, chosen):
    assert best_fit([[0, 1, 2, 3], [4, 5, 6], [7]], count) == chosen


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=400))
def test_the_timeline_is_short_and_never_below_a_sample(samples):
    timeline = Timeline()
    for at, mib in enumerate(samples):
        timeline.add(at, mib)
    assert len(timeline.steps) <= MAX_STEPS
    for at, mib in enumerate(samples):
        assert [level for start, level in timeline.steps if start <= at][-1] >= mib


def test_the_hot_set_leaves_out_files_and_counts_shared_pages_once():
    def mapping(header, resident, share, touched, anonymous):
        figures = {
            "Size": 9999,
            "Rss": resident,
            "Pss": share,
            "Pss_Dirty": 0,
            "Referenced": touched,
            "Anonymous": anonymous,
        }
        return f"1000-2000 {header}\n" + "".join(f"{name}: {kib:>10} kB\n" for name, kib in figures.items())

    smaps = (
        mapping("rw-p 0 00:00 0 ", 100, 100, 40, 100)
        + mapping("r--s 0 08:01 77   /data/big file", 900, 900, 900, 0)
        + mapping("rw-s 0 00:01 5   /dev/zero (deleted)", 80, 20, 80, 0)
    )
    assert hotset.referenced([smaps.encode()]) == (40 + 20) * 1024


@pytest.mark.parametrize(
    ("walltime_s", "expected_s", "frozen_s", "spare"),
    [(None, None, 0, math.inf), (1000, None, 30, 70), (1000, 400, 0, 350), (1000, 700, 0, -100)],
)
def test_a_job_is_frozen_no_longer_than_its_walltime_can_spare(walltime_s, expected_s, frozen_s, spare):
    granted = Resources(walltime_s=walltime_s) if walltime_s else Resources()
    tag = Tag("d", 0, "s", granted, granted, expected_s=expected_s)
    job = Job(Allocation("i", "p", 0, "lsf", "1", time.time(), tag=tag, reservation_mib=1), thawed_s=frozen_s)
    job.meter.resident = 5 << 20
    assert (spare_s(job), may_freeze(job)) == (spare, spare > 0)
