"""A made-up LSF queue, with a store and a steward around it."""

import time
from dataclasses import replace

from esub.lsf.queue import LsfQueue
from esub.pipeline import Pipeline
from esub.scheduler.queue import Queued, Stage
from esub.settings import Sources
from jobcache.shared_fs import spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore.errors import JobfitError
from jobcore.site.paths import Places
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from jobfit.steward.service import Steward
from support.deciding import ALICE, KEY, made_up_run

LEARNING = "rules: [{name: learned, reservation: optimal}]"


class MadeUpQueue(LsfQueue):
    def __init__(self, site):
        super().__init__(site)
        self.jobs, self.changed, self.refuses = {}, [], False

    def waiting(self):
        return [job for job in self.jobs.values() if job.stage is Stage.WAITING]

    def look(self, job_id):
        return [job for job in self.jobs.values() if job.job_id == job_id]

    def set(self, job_id, **changes):
        self.jobs[job_id] = replace(self.jobs[job_id], **changes)

    def change(self, job, share, old, new, place=None):
        if self.refuses:
            raise JobfitError("bmod failed")
        self.changed.append(job.job_id)
        self.set(job.job_id, memory=f"rusage[mem={new.reservation_mib}]")
        if new.walltime_s != old.walltime_s:
            self.set(job.job_id, walltime_s=new.walltime_s)

    def requeue_held(self, job):
        self.set(job.job_id, stage=Stage.WAITING, held=True)

    def release(self, job):
        self.set(job.job_id, held=False)


class Cluster:
    def __init__(self, directory, policy=LEARNING, site="{}"):
        (directory / "policy.yaml").write_text(policy)
        (directory / "site.yaml").write_text(site)
        self.sources = Sources(directory / "site.yaml", directory / "policy.yaml")
        self.settings = self.sources.load()
        self.places = Places.of(self.settings.site, directory)
        self.places.prepare()
        self.queue = MadeUpQueue(self.settings.site)

    def submit(self, mib=4000, environment=None, *, learned=False):
        submission = read_submission(
            ["bsub", "-R", f"rusage[mem={mib}]", "./a"], self.settings.site, environment or {}, str
        )
        mirror = Mirror(self.places) if learned else None
        if mirror:
            mirror.refresh()
        pipeline = Pipeline(self.settings, KEY, mirror and mirror.lookup)
        self.decision = submit(submission, plain_transport(pipeline, ALICE), dry=False).decision
        mib = self.decision.outcome.granted.reservation_mib if learned else mib
        spool.write_batch(self.places.spool, [self.decision])
        job_id = str(len(self.queue.jobs))
        self.queue.jobs[job_id] = Queued(
            job_id, 1000, self.decision.id, Stage.WAITING, "q", 1, f"rusage[mem={mib}]", rerunnable=True
        )
        return job_id

    def finish(self, *demands, **more):
        runs = [made_up_run(mib, time.time() - 1, signature=self.decision.signature, **more) for mib in demands]
        spool.write_batch(self.places.spool, runs)

    def kill(self, job_id, ending):
        self.queue.set(job_id, stage=Stage.REQUEUEABLE)
        self.finish(900, ending=ending, job_id=job_id, decision_id=self.queue.jobs[job_id].decision_id)

    def round(self):
        """By a new steward each time, so nothing rests on its memory. Returns each job's reservation."""
        collector.collect(self.places)
        Steward(self.sources, self.settings, self.places, self.queue).round()
        return [int(job.memory[11:-1]) for job in self.queue.jobs.values()]
