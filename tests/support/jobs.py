"""Finished jobs as the real decision leaves them, with the use that a test wants."""

import time
from dataclasses import replace

from jobcore.records import Usage
from support.deciding import decide, knowing, made_up_run

START = int(time.time()) - 5 * 86400


def hour_of(number, line, *, cpus=1, gib=1, uid=1000, wait_s=0, profile=(), learned_mib=None, **usage):
    """Return a run of one hour that kept so many CPUs busy, and its decision."""
    at = START + 7200 * number
    decision = decide(line, knowledge=learned_mib and knowing(learned_mib)).decision
    decision = replace(decision, id=str(number), uid=uid, time=at - wait_s)
    run = made_up_run(
        0,
        at,
        ended=at + 3600,
        uid=uid,
        job_id=str(number),
        usage=Usage(0, 3600, cpu_s=None if cpus is None else 3600 * cpus, demand_mib=1024 * gib, **usage),
        cpu_profile=profile,
        decision_id=decision.id,
        signature=decision.signature,
        scheduler=decision.scheduler,
        requested=decision.requested,
        granted=decision.outcome.granted,
    )
    return run, decision
