"""A process tells the sidecar its own job id, so nothing is done to that id but in its user's name."""

import signal
from types import SimpleNamespace

from jobcore.schedulers import slurm_commands
from jobcore.site.model import Site
from jobstarter.allocation import Allocation
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.schedulers.slurm.scheduler import SCHEDULER


def test_the_sidecar_cancels_only_a_job_of_the_user_who_named_it(monkeypatch):
    asked = []
    monkeypatch.setattr(slurm_commands, "query", lambda site, *words: asked.append(words))
    monkeypatch.setattr(procfs, "catches", lambda pid, number: True)
    monkeypatch.setattr(Job, "live_roots", lambda job: [0])
    job = Job(Allocation("run", "part", 61001, "slurm", "77", 0.0))
    SCHEDULER.send_ending_signal(job, signal.SIGTERM, Site(), SimpleNamespace(run=lambda call, then: call()))
    assert asked == [("scancel", "--user=61001", "77")]
