"""The limits that a job should have, written to plain files. The lab writes them to real cgroups."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from jobcore.resources import Resources
from jobcore.site.model import Site, SlurmSite
from jobcore.tag import Controls, Keeping, OwnMemory, Tag
from jobcore.units import MIB
from jobstarter.allocation import Allocation
from jobstarter.cgroups.interface import Placing
from jobstarter.cgroups.limit_files import LimitFiles, Limits, LimitState
from jobstarter.cgroups.v1 import CgroupV1
from jobstarter.cgroups.v2 import CgroupV2
from jobstarter.control import memory_limits, resident_cap
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.schedulers import registry
from jobstarter.schedulers.slurm import controller
from jobstarter.schedulers.slurm.raise_limits import Keeper, SlurmCgroup
from jobstarter.sidecar import journal

V2_FILES = ("max", "high", "swap.max")
V1_FILES = ("limit_in_bytes", "soft_limit_in_bytes", "memsw.limit_in_bytes")


@pytest.fixture(autouse=True)
def _files_that_read_as_the_kernels(monkeypatch):
    def write(path, value):
        path.write_text(f"oom_kill_disable {value}\n" if path.name == "memory.oom_control" else f"{value}\n")

    monkeypatch.setattr(procfs, "write", write)


def in_mib(*sizes):
    return Limits(*(size and size * MIB for size in sizes))


def set_by_scheduler(files, limits):
    files.directory.mkdir(parents=True, exist_ok=True)
    values = (limits.hard, limits.soft, limits.swap if files.unified else limits.total)
    for name, value in zip(V2_FILES if files.unified else V1_FILES, values):
        (files.directory / f"memory.{name}").write_text("max" if value is None else str(value))
    return files


def job_in(directory, limits, *, unified, **allocation):
    files = set_by_scheduler(LimitFiles(directory, unified), limits)
    return Job(Allocation("a", "a", 1000, "lsf", "7", 0, **allocation), limits=LimitState.of(files))


def cap(job, mib):
    job.capped, job.cap_mib = mib is not None, mib
    memory_limits.apply(job)
    return job.limits.files.read()


@pytest.mark.parametrize("unified", [False, True], ids=["v1", "v2"])
@pytest.mark.parametrize("sizes", [(8192, None, None), (8192, None, 0), (8192, 8192, 100), (None, None, None)])
def test_a_lifted_cap_leaves_the_schedulers_limits_as_they_were(tmp_path, unified, sizes):
    job = job_in(tmp_path, in_mib(*sizes), unified=unified)
    capped = cap(job, 2048)
    assert (capped.soft if unified else capped.hard, capped.total) == (2048 * MIB, in_mib(*sizes).total)
    assert cap(job, None) == in_mib(*sizes)


def test_a_cap_above_the_schedulers_limit_does_not_raise_it(tmp_path):
    assert cap(job_in(tmp_path, in_mib(100), unified=False), 200) == in_mib(100)


def after_a_crash(job, last_act):
    """Returns the limits once a new sidecar has taken the job up from a journal that was written before `last_act`."""
    saved = replace(job, limits=replace(job.limits), loan=replace(job.loan))
    last_act(job)
    memory_limits.take_up(saved)
    saved.loan.fence = None
    return cap(saved, None)


def fence(job, mib):
    job.loan.fence = mib * MIB
    memory_limits.apply(job)


@pytest.mark.parametrize("sizes", [(8192, None, 0), (8192, 8192, 100), (None, None, None)])
@pytest.mark.parametrize("journalled_mib", [None, 100, 900])
def test_a_fence_that_the_journal_missed_is_lifted(tmp_path, sizes, journalled_mib):
    job = job_in(tmp_path, in_mib(*sizes), unified=True)
    if journalled_mib:
        fence(job, journalled_mib)
    assert after_a_crash(job, lambda job: fence(job, 300)) == in_mib(*sizes)


@pytest.mark.parametrize("unified", [False, True], ids=["v1", "v2"])
@pytest.mark.parametrize("sizes", [(8192, None, None), (8192, None, 0), (None, None, None)])
def test_a_cap_that_the_journal_missed_is_lifted(tmp_path, unified, sizes):
    job = job_in(tmp_path, in_mib(*sizes), unified=unified)
    assert after_a_crash(job, lambda job: cap(job, 2048)) == in_mib(*sizes)


@pytest.mark.parametrize("unified", [False, True], ids=["v1", "v2"])
def test_a_limit_that_the_scheduler_raises_while_no_sidecar_runs_is_kept(tmp_path, unified):
    job = job_in(tmp_path, in_mib(8192), unified=unified)
    assert after_a_crash(job, lambda job: set_by_scheduler(job.limits.files, in_mib(9000))) == in_mib(9000)


@pytest.mark.parametrize("unified", [False, True], ids=["v1", "v2"])
def test_a_limit_that_the_scheduler_changes_under_a_cap_outlasts_the_cap(tmp_path, unified):
    job = job_in(tmp_path, in_mib(8192), unified=unified)
    cap(job, 2048)
    (tmp_path / ("memory.max" if unified else "memory.limit_in_bytes")).write_text(str(9000 * MIB))
    assert cap(job, None) == in_mib(9000)


def test_the_limit_under_a_cap_outlasts_a_restart(tmp_path, monkeypatch):
    job = job_in(tmp_path / "job", in_mib(8192), unified=False)
    job.cgroup = CgroupV1({"memory": tmp_path}, Placing((), "/job"))
    monkeypatch.setattr(journal, "open_cgroup", lambda placing: job.cgroup)
    cap(job, 2048)
    journal.Journal(tmp_path / "journal").save(job)
    [(recovered, _)] = journal.Journal(tmp_path / "journal").load()
    assert cap(recovered, None) == in_mib(8192)


@pytest.mark.parametrize(
    ("unified", "found", "wanted"),
    [(True, (), (121, None, 121)), (False, (), (121, None, 0)), (False, (110, None, 0), (110, None, 0))],
)
def test_the_backstop_of_a_ceiling_only_lowers_limits_and_outlasts_a_cap(tmp_path, unified, found, wanted):
    job = job_in(tmp_path, in_mib(*found), unified=unified, ceiling_mib=100)
    cap(job, 50)
    assert cap(job, None) == in_mib(*wanted)


@pytest.mark.parametrize("controls", [Controls(trial_cap_mib=50), Controls(resident_cap_mib=50)], ids=["trial", "cap"])
@pytest.mark.parametrize(
    ("unified", "gpus", "variables", "capped"),
    [
        (False, {"gpus": 1}, {}, False),
        (False, {}, {"CUDA_VISIBLE_DEVICES": "0"}, False),
        (False, {}, {"CUDA_VISIBLE_DEVICES": ""}, True),
        (True, {"gpus": 1}, {}, True),
    ],
)
def test_a_gpu_job_gets_no_cap_on_cgroup_v1(tmp_path, monkeypatch, controls, unified, gpus, variables, capped):
    monkeypatch.setattr(resident_cap, "swap_has_room", lambda: True)
    monkeypatch.setattr(CgroupV2, "why_no_resident_cap", lambda *_, **__: None)  # it reads this machine's swappiness
    sizes = Resources(reservation_mib=100, **gpus)
    job = job_in(tmp_path / "job", Limits(), unified=unified)
    tag = Tag("ab" * 8, 1000, "cd" * 8, sizes, sizes, controls)
    job.allocation = registry.issue("lsf", 1000, 1, {"LSB_JOBID": "7", **variables}, tag, Site())
    job.gpus.held = job.allocation.gpus
    job.cgroup = (CgroupV2 if unified else CgroupV1)({"" if unified else "memory": tmp_path}, Placing((), "/job"))
    resident_cap.start(job, [job])
    assert (job.capped, job.limits.files.read() != Limits()) == (capped, capped)
    assert capped or "it has GPUs" in job.actions[0].detail


class AtOnce:
    """Stands in for the sidecar's loop and for its background threads."""

    call_soon = None

    def run(self, function, then):
        then(function())


@pytest.fixture
def start_step(tmp_path, monkeypatch):
    """Sets limits as Slurm would for a step, and returns those of the job and the step after TaskProlog."""

    def start(slurms, tag=None, *, unified=True, site=None, answer=controller.SlurmJob(), setting=None):  # noqa: B008
        site = site or Site()
        monkeypatch.setattr(controller, "ask", lambda *_: answer)
        monkeypatch.setattr(controller, "ask_allowed_ram_pct", lambda _: setting)
        cgroup, coverer = SlurmCgroup(tmp_path, "step_batch", unified, 1), SimpleNamespace(cover=lambda *_: True)
        keeper = Keeper(site, AtOnce(), coverer, lasting=False)
        keeper._background = AtOnce()
        variables = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "100"}
        allocation = registry.issue("slurm", 1000, 1, variables, tag, site)
        for files in (cgroup.files, cgroup.step):
            set_by_scheduler(files, in_mib(*slurms))
        for _task in range(2):
            keeper.keep(cgroup, allocation, variables, lambda kept: None)
        return cgroup.files.read(), cgroup.step.read()

    return start


ASKED = Resources(reservation_mib=100)
SHADOW = Tag("ab" * 8, 1000, "cd" * 8, ASKED, ASKED, enforced=False, memory_per="host")
FROM_BEFORE_THE_ROOM = replace(SHADOW, enforced=True, controls=Controls(own_memory=OwnMemory(100)))


@pytest.mark.parametrize("unified", [False, True], ids=["v1", "v2"])
@pytest.mark.parametrize("tag", [None, SHADOW, FROM_BEFORE_THE_ROOM], ids=["undecided", "shadow", "queued before"])
def test_no_job_keeps_the_room_that_allowed_ram_space_leaves(start_step, tag, unified):
    job, step = start_step((1000, 100, 0), tag, unified=unified)
    assert (job.hard, step) == (100 * MIB, in_mib(100, 100, 0))


@pytest.mark.parametrize(
    ("hard", "setting", "allowance", "wanted"),
    [
        (100, 100, None, 100),
        (110, 110, None, 110),
        (1000, 1000, 110, 110),
        (1000, 1000, 1000, 1000),
        (250, 1000, None, 100),  # Slurm stops at the node's size
        (250, 250, None, 250),
        (250, None, None, 250),
    ],
)
def test_an_undecided_job_keeps_the_users_allowance(start_step, hard, setting, allowance, wanted):
    site = Site(slurm=SlurmSite(allowance_pct=allowance))
    assert start_step((hard, 100, 0), site=site, setting=setting) == (in_mib(wanted, 100, 0),) * 2


def test_the_room_is_also_taken_out_of_the_swap_limit_to_which_an_old_slurm_adds_it(start_step):
    assert start_step((1000, 100, 1050)) == (in_mib(100, 100, 150),) * 2


def test_a_job_that_may_have_been_lowered_is_not_cut_to_its_reservation(start_step):
    assert start_step((1000, 100, 0), answer=None)[1].hard == 1000 * MIB
    lowered = controller.SlurmJob("ab" * 8, OwnMemory(600, keeping=Keeping.EXACT), 100, 100)
    assert start_step((1000, 100, 0), answer=lowered)[1] == in_mib(600, 600, 0)
