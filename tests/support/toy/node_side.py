"""The toy scheduler behind the node side's interface."""

from dataclasses import replace

from jobstarter.allocation import without_unasked_ceiling
from jobstarter.schedulers.interface import NodeScheduler
from support.toy import TOY


class Toy(NodeScheduler):
    job_id_variable = "TOY_JOB_ID"

    def allocate(self, tagged, pid, environment, site):
        named = replace(tagged, scheduler=TOY.name, job_id=environment[self.job_id_variable])
        return without_unasked_ceiling(named, site)


SCHEDULER = Toy()
