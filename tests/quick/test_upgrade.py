"""What each release left on a machine works under this code: its hooks, its state, a backup and a queued job's tag.

Each sample is of three jobs of root's that ran `sleep` on 4000 MiB, and a fourth that still waits on a learned value.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from esub.service import queries
from jobcache.shared_fs import keys, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import backup, collector, reader
from jobcore.records import Source
from jobcore.tag import Tag
from jobstarter.sidecar.journal import Journal
from support.deciding import made_up_run
from support.faults import dropped_faults
from support.rig import ROOT, Rig, wait_for

RELEASES = ("ab691ba", "3b821ff")
JOB = ("-R", "rusage[mem=4000]", "sleep", "0.2")


def placed(text, rig):
    values = {"RIG": rig.directory, "ROOT": ROOT, "LIBRARIES": sysconfig.get_path("purelib"), "PYTHON": sys.executable}
    for name, value in values.items():
        text = text.replace(f"@{name}@", str(value))
    return text


@pytest.fixture(params=RELEASES)
def sample(request):
    return ROOT / "tests/samples" / request.param


@pytest.fixture
def old_hooks(tmp_path_factory, sample):
    with Rig(tmp_path_factory.mktemp("old")) as rig:
        rig.install()  # for the directories, which the earlier install made as well
        for hook in (sample / "hooks").iterdir():
            (rig.hooks / hook.name).write_text(placed(hook.read_text(), rig))
            (rig.hooks / hook.name).chmod(0o755)
        yield rig


@pytest.fixture
def old_state(rig, sample):
    shutil.copytree(sample / "state", rig.places.state)
    for path in (rig.places.shared / "collector", rig.places.private / "shared-at"):
        path.write_text(placed(path.read_text(), rig).replace("node1", os.uname().nodename))
    rig.places.prepare()
    return rig.places


def test_its_esub_and_starter_carry_the_whole_loop(old_hooks):
    rig = old_hooks.start("submit", "sidecar", "collector")
    runs = [rig.run(*JOB) for _ in range(3)]
    rig.wait_until_learned(runs[0].signature, 3)
    assert wait_for(lambda: rig.bsub(*JOB).modify.get("LSB_SUB_RES_REQ")) != JOB[1]
    assert dropped_faults(rig.places) == {}


def test_its_esub_decides_alone_when_the_service_is_down(old_hooks):
    old_hooks.write_policy("teras")
    assert old_hooks.bsub(*JOB).modify["LSB_SUB_NUM_PROCESSORS"] == "4"


def test_its_lua_hook_is_answered(old_hooks, needs):
    needs(shutil.which("lua5.1"), "lua5.1 and lua-socket")
    old_hooks.write_policy("teras")
    old_hooks.start("submit")
    driver = f"""
        slurm = {{SUCCESS = 0, ERROR = -1, log_info = print, log_user = print}}
        dofile("{old_hooks.hooks}/job_submit.lua")
        job = {{user_id = {os.getuid()}, min_mem_per_node = 4096, script = "#!/bin/sh\\nsolve", environment = {{}}}}
        print(slurm_job_submit(job, {{}}, 0), job.cpus_per_task)"""
    assert subprocess.check_output(["lua5.1", "-e", driver], text=True).split() == ["0", "4"]


def test_its_task_prolog_registers_a_job(old_hooks):
    rig = old_hooks.start("submit", "sidecar", "collector")
    script = f"SLURM_TASK_PID=$$ {rig.hooks}/jobfit-task-prolog; sleep 0.2"
    subprocess.run(["sh", "-c", script], env={"PATH": os.defpath, "SLURM_JOB_ID": "77"}, check=True)
    assert rig.job_history(77).run.scheduler == "slurm"


def test_its_state_opens_whole(old_state):
    collector.collect(old_state)
    Mirror(old_state).refresh()
    ((knowledge,),) = json.loads(queries.consult(old_state, 0, {"op": "list"})["result"])
    assert (knowledge["label"], knowledge["estimates"][0]["runs"]) == ("sleep", 3)
    decisions = [job_history.decision for job_history in reader.all_job_histories(old_state)]
    assert [(each.requested.memory_mib, each.context.rules) for each in decisions] == [
        (4000, ("learned-reservation",))
    ] * 3


def test_the_tag_of_its_queued_job_opens_with_its_own_request(old_state, sample):
    keys.shared_key(old_state)
    tag = Tag.open_with_any((sample / "tag").read_text().strip(), keys.tag_keys(old_state), 0)
    assert tag.granted.memory_mib < tag.requested.memory_mib == 4000


def test_the_source_of_its_learned_value_is_known_without_reading_the_reason(old_state, sample):
    decision_id = Tag.open((sample / "tag").read_text().strip(), keys.shared_key(old_state), 0).decision_id
    spool.write_batch(old_state.spool, [made_up_run(1, 1, uid=0, decision_id=decision_id)])
    collector.collect(old_state)
    changes = [
        change for job_history in reader.all_job_histories(old_state) for change in job_history.decision.outcome.changes
    ]
    assert [change.source for change in changes] == [Source.PREDICTED]


def test_its_backup_is_restored(rig, sample):
    rig.places.prepare()
    assert backup.restore(rig.places, sample / "backup") == (3, None)
    assert len(list(reader.all_job_histories(rig.places))) == 3


def test_a_sidecar_takes_up_the_running_job_in_the_journal_of_3b821ff(tmp_path):
    shutil.copy(ROOT / "tests/samples/3b821ff/journal", tmp_path / "job")
    ((job, _),) = Journal(tmp_path).load()
    assert (job.allocation.job_id, job.allocation.tag.requested.memory_mib, job.allocation.reservation_mib) == (
        "103",
        4000,
        17,
    )
