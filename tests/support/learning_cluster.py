"""A cluster for tests of sizing, from runs in the spool to what a submission gets."""

import itertools
import json
import time
from dataclasses import replace

from esub.pipeline import Pipeline
from esub.request import Submitter
from esub.settings import VERSION, Settings
from jobcache.learning import cpu_profile
from jobcache.shared_fs import spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.store import collector
from jobcore.records import Ending, Usage
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import Tag
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from support.deciding import ALICE, KEY, made_up_run, policy_of

BOB, CAROL, MALLORY = (Submitter(uid, f"user{uid}") for uid in (1001, 1002, 1003))
SLURM, LSF = "sbatch -c 8 --mem=8000 -t 60 --wrap", "bsub -n 8 -W 60 -R span[hosts=1] -R rusage[mem=8000]"
SOLVE = f"{SLURM} solve"
SERIAL = ((1.0, 100),)


def lean(**keys):
    rule = {"name": "lean", "reservation": "predicted", "cpus": "predicted", "min_runs": 1, **keys}
    return json.dumps({"rules": [rule]})


class Cluster:
    """The real pipeline, store and mirror. Only the runs are made up."""

    def __init__(self, directory):
        self.places, self.policy, self.site = Places.of(Site(), directory), "lean", Site()
        self.places.prepare()
        self.environment = {}
        self.mirror, self._clock = Mirror(self.places), itertools.count(int(time.time()) - 9000)

    def submit(self, line, user=ALICE):
        pipeline = Pipeline(
            Settings(VERSION, self.site, policy_of(self.policy)), KEY, self.mirror.lookup, self.mirror.reports
        )
        self.result = None
        decide = pipeline.decide

        def noting(*arguments, **options):
            self.result = decide(*arguments, **options)
            return self.result

        pipeline.decide = noting
        words = [word.replace("_", " ") for word in line.split()]
        transport = plain_transport(pipeline, user)

        def keeping(message):
            self.reply = transport(message)
            return self.reply

        return submit(read_submission(words, self.site, self.environment, str), keeping, dry=True).decision

    def granted(self, line, user=ALICE):
        granted = self.submit(line, user).outcome.granted
        return granted.cpus, granted.reservation_mib

    def run(
        self, line, demand_mib=1000, profile=SERIAL, user=ALICE, ending=Ending.COMPLETED, times=1, borrows=False, **more
    ):
        """`profile` is what it would show with all its CPUs. Unless it `borrows`, it runs on those reserved alone."""
        for _ in range(times):
            record = self.submit(line, user)
            tag, cpus = Tag.open(self.result.environment["JOBFIT_TAG"], KEY, user.uid), record.outcome.granted.cpus
            shown = profile if borrows else cpu_profile.moved(profile, record.requested.cpus, cpus)
            elapsed_s, own_s = (sum(seconds for _, seconds in each) or 100 for each in (shown, profile))
            usage = Usage(elapsed_s=elapsed_s, demand_mib=demand_mib, shared_s=elapsed_s - own_s)
            of_tag = {
                name: getattr(tag, name) for name in ("signature", "requested", "granted", "relatives", "own_cpus")
            }
            run = made_up_run(demand_mib, next(self._clock), ending, usage=usage, uid=user.uid, **of_tag)
            run = replace(run, scheduler=record.scheduler, cpu_profile=tuple(shown), input_mib=tag.input_mib)
            self.learn(replace(run, **more))
        return cpus

    def learn(self, *records):
        spool.write_batch(self.places.spool, records)
        collector.collect(self.places)
        self.mirror.refresh()
