"""What a reading of a node's GPUs says of each job, and how long a job counts as idle."""

import json
import os

import pytest

from jobcore.units import MIB
from jobstarter.kernel import nvml, procfs
from jobstarter.kernel.nvml import Device, Process
from jobstarter.measure import gpus
from jobstarter.measure.activity import Activity
from jobstarter.measure.counters import Counters
from jobstarter.measure.demand import Meter
from support.gpus import stand_in, using

OURS, THEIRS, NO_JOBS = 1, 2, 3


def on(name, util, **processes):
    pids = {"ours": OURS, "theirs": THEIRS, "other": NO_JOBS}
    return Device(name, util, tuple(Process(pids[who], MIB, share) for who, share in processes.items()))


@pytest.mark.parametrize(
    ("held", "devices", "expected"),
    [
        (1, [on("a", 30, ours=None), on("b", 100, theirs=None)], 30),
        (1, [on("a", 0, ours=None), on("b", 100, other=None)], 0),
        (2, [on("a", 80, ours=None), on("b", 0), on("c", 100, theirs=None)], 40),
        pytest.param(1, [on("a", 0), on("b", 100, theirs=None)], 0, id="never opened"),
        pytest.param(1, [on("a", 90, other=None), on("b", 0)], None, id="a container or MPS may work for it"),
        pytest.param(1, [on("a", 90), on("b", 0)], None, id="a process too short to be listed"),
        pytest.param(1, [on("a", None, ours=None), on("b", 0)], None, id="MIG"),
        pytest.param(1, [on("a", None), on("b", 0)], None, id="its GPU may be the one under MIG"),
        pytest.param(1, [on("a", 0, ours=None), on("b", None)], 0, id="another GPU is under MIG"),
        pytest.param(1, [], None, id="GPUs of another make"),
        pytest.param(1, [on("a", 90, ours=20, theirs=70)], 20, id="shared"),
        pytest.param(1, [on("a", 90, ours=0, theirs=90)], 0, id="shared, and idle"),
        pytest.param(1, [on("a", 90, ours=None, theirs=None)], None, id="shared, with no figures by process"),
        pytest.param(1, [on("a", 90, ours=0, other=90)], None, id="MPS"),
        pytest.param(1, [on("a", 90, ours=85, other=0)], 90, id="beside an X server"),
    ],
)
def test_a_jobs_utilisation_is_its_own_or_unknown(held, devices, expected):
    use = gpus.GpuUse(held)
    owners = {OURS: use, THEIRS: gpus.GpuUse(1)}
    gpus.take_in(devices, owners)
    assert gpus.measure(use, devices, owners) == expected


def test_a_job_is_idle_until_it_does_more_than_wake_now_and_then():
    activity = Activity(quiet=0.02, burst=0.5)
    for second in range(1, 601):
        activity.add(second, 0.3 if second % 60 == 0 else 0.0)
    assert activity.idle_s == 600
    activity.add(601, 1.0)
    assert activity.idle_s == 0


def test_a_missing_sample_ends_an_idle_spell_and_shows_in_the_curve():
    activity = Activity()
    for at_s, level in ((1000, 0), (2000, None), (2010, 0)):
        activity.add(at_s, level)
    assert (activity.idle_s, activity.mean()) == (10, None)
    assert [level for _, level in activity.curve()] == [0, None, 0]


def test_a_long_run_keeps_its_mean_and_its_shape_in_few_steps():
    activity = Activity()
    for minute in range(1, 10_001):
        activity.add(60 * minute, 100 * (minute % 2) if minute > 5000 else 10)
    curve = activity.curve()
    assert (activity.mean(), len(curve) <= 32) == (pytest.approx(30), True)
    assert (curve[0], curve[-1][1]) == ((0, 10), pytest.approx(50, abs=1))


def test_pinned_and_managed_memory_count_as_demand(monkeypatch):
    def mapping(name, kib):
        return f"70-71 rw-s 0 00:05 1  {name}\nSize: 9999999 kB\nRss: {2 * kib} kB\nPss:  {kib} kB\nPss_Dirty: 1 kB\n"

    sizes = {"/dev/nvidiactl": 4 << 20, "/usr/lib/libcuda.so": 9000, "/dev/nvidia-uvm": 1 << 20, "/dev/nvidia0": 7000}
    smaps, read = "".join(map(mapping, sizes, sizes.values())).encode(), procfs.read
    monkeypatch.setattr(procfs, "read", lambda path: smaps if str(path).endswith("smaps") else read(path))
    meter, counters = Meter(), Counters({os.getpid()})
    before = meter.sample(counters, None)
    meter.note_driver_memory(nvml._host_memory(os.getpid()))
    assert (meter.sample(counters, None) - before) / MIB == pytest.approx(5120, abs=5)
    assert meter.total == meter.current


@pytest.mark.parametrize(
    ("trouble", "expected"), [(None, (30, 700)), ("gpu0/mig", (None, None)), ("hang", (None, None))]
)
def test_run_reports_a_gpus_use_and_trouble_with_the_driver_harms_nothing(rig, tmp_path, trouble, expected):
    library = stand_in(tmp_path / "nvml", 2)
    if trouble:
        (library / trouble).touch()
    environment = {**os.environ, "PYTHONPATH": str(library), "CUDA_VISIBLE_DEVICES": "0"}
    script = f"{using(library, 0, 700, 30)}; sleep {1 if trouble else 4}"
    done = rig.jobfit("run", "--report", tmp_path / "report", "--", "sh", "-c", script, env=environment)
    report = json.loads((tmp_path / "report").read_text())
    assert (done.returncode, done.stderr, report["usage"]["gpus"]) == (0, "", 1)
    assert (report["gpu_util_pct"], report["gpu_mem_mib"]) == (pytest.approx(expected[0], abs=10), expected[1])
    assert report["usage"]["demand_mib"] > 0
