"""What a worker asks of LSF: more time for a job, a requeue with its own request, and no new jobs for a while."""

import re
import time
from dataclasses import replace

import pytest

from jobcache.shared_fs import ledger
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.tag import Tag
from jobstarter.allocation import Allocation
from jobstarter.schedulers.lsf.control import LsfControl
from support.rig import wait_for

DECISION = "0123456789abcdef"


@pytest.fixture
def control(lsf):
    return LsfControl(Site(), lsf.rig.places, "")


def started(lsf, *options, element=""):
    """Start a job, and return what its node would know of it had it asked for 4 tasks and 900 MB."""
    job = lsf.bsub(*options, "-R", "select[ncpus>0] span[hosts=1] rusage[mem=100]", "sleep 300") + element
    wait_for(lambda: lsf.state(job) == "RUN", f"job {job} to start")
    tag = Tag(DECISION, 0, "", Resources(4, 900), Resources(1, 100), own_cpus=4)
    return Allocation("a", "a", lsf.uid, "lsf", job, 0.0, tag=tag, decision_id=DECISION, reservation_mib=100)


@pytest.fixture(autouse=True)
def _no_job_is_left(lsf):
    yield
    lsf.run("bkill", *lsf.submitted)


def test_time_is_added_to_a_jobs_own_limit_or_its_queues_default_up_to_the_queues_maximum(lsf, control):
    own, unlimited = started(lsf, "-W", 5), started(lsf)
    by_default, near = (started(lsf, "-q", "jobfit_runlimit", *limit) for limit in ((), ("-W", 59)))
    assert control.ask().no_credit is None
    assert [control.add_time(job, 2) for job in (own, own, unlimited, by_default, near)] == [True] * 4 + [False]
    assert [lsf.run_limit(job.job_id) for job in (own, unlimited, by_default, near)] == [9, None, 12, 59]


def test_only_the_named_element_of_its_own_user_gets_time(lsf, control):
    first = started(lsf, "-J", "pair[1-2]", "-W", 5, element="[1]")
    array = first.job_id.partition("[")[0]
    wait_for(lambda: lsf.state(f"{array}[2]") == "RUN")
    assert not control.add_time(replace(first, uid=first.uid + 1), 1)
    assert not control.add_time(replace(first, job_id=array), 1)
    assert not control.send_back(replace(first, uid=first.uid + 1), 0)
    assert control.add_time(first, 1)
    assert [lsf.run_limit(f"{array}[{index}]") for index in (1, 2)] == [6, 5]


@pytest.mark.parametrize(("options", "element"), [((), ""), (("-J", "pair[1-2]"), "[2]")], ids=["job", "element"])
def test_a_job_goes_back_with_its_own_memory_tasks_and_time(lsf, control, options, element):
    job = started(lsf, "-W", 5, *options, element=element)
    assert control.add_time(job, 3)
    assert control.send_back(job, 3)
    wait_for(lambda: "mem=900" in lsf.show(job.job_id) and lsf.state(job.job_id) == "RUN", "its next run", 60)
    shown = lsf.show(job.job_id)
    assert "Requested Resources <select[ncpus>0] span[hosts=1] rusage[mem=900]>" in shown
    assert re.search(r", 4 (Task\(s\)|Processors Requested)", shown)
    assert lsf.run_limit(job.job_id) == 5
    (entry,) = ledger.read(lsf.rig.places, DECISION).of_job([job.job_id], time.time())
    assert (entry.reservation_mib, entry.cpus) == (900, 4)
    if element:
        assert "mem=100" in lsf.show(job.job_id.replace("[2]", "[1]"))


@pytest.mark.usefixtures("elim")
def test_a_closed_host_takes_no_job_and_opens_by_itself_unless_an_admin_has_closed_it(lsf, control, monkeypatch):
    running = started(lsf)
    assert [finding.level for finding in control.check()] == ["ok", "ok"]
    monkeypatch.setattr("jobstarter.schedulers.lsf.control.CLOSED_S", 30)
    assert control.close()
    wait_for(lambda: lsf.host_state() == "closed_Busy", "the host to close", 30)
    job = lsf.bsub("true")
    time.sleep(3)
    assert (lsf.state(job), lsf.state(running.job_id)) == ("PEND", "RUN")
    lsf.wait(job)
    lsf.run("badmin", "hclose", lsf.host)
    try:
        assert control.close()
        control.reopen()
        assert lsf.host_state() == "closed_Adm"
    finally:
        lsf.run("badmin", "hopen", lsf.host)
