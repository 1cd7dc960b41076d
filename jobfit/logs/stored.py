"""Reads the store's runs as past jobs."""

from __future__ import annotations

from dataclasses import replace
from typing import Optional

from esub.decision import recorded
from esub.policy.model import GIVEN_KEYS
from esub.request import OPTIONS
from esub.submitters import name_of
from jobcache.accounting.charges import held_without_tag
from jobcache.learning.samples import unshared_profile, unshared_s
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.records import DecisionRecord, Outcome, Run
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobfit.logs.past_job import PastJob

GROUPS = ENFORCED, SHADOW, CONTROL = "enforced", "shadow", "control"


def user_of(run: Run) -> str:
    """Return the name of the user whose run this is."""
    return (run.imported and run.imported.user) or name_of(run.uid)


def untagged_job(run: Run, site: Site) -> tuple[PastJob, tuple[float, float, float]]:
    """Return a run with no valid tag as a job that no policy can size, so that it still counts among all jobs."""
    request, identity = recorded.restore(_stand_in(run, held_without_tag(run)), site)
    times, elapsed_s = (run.started, run.started, run.ended), run.usage.elapsed_s or 0
    return PastJob(run.job_id, user_of(run), request, identity, run.ending, None, elapsed_s, *times), times


def past_job(
    job_history: JobHistory, site: Optional[Site] = None
) -> Optional[tuple[PastJob, tuple[float, float, float]]]:
    """Return a run as a past job, with its submission, start and end, or None if it has no valid tag.

    The store has no job names or arguments, so no rule can match on them.
    """
    run, decision = job_history.run, job_history.decision
    if run is None or run.requested is None or not (run.signature or run.imported):
        return None
    request, identity = recorded.restore(decision or _stand_in(run, run.requested), site or Site())
    identity = replace(identity, input_mib=run.input_mib)
    submitted = run.imported.submitted if run.imported else run.started
    peak_mib = run.usage.demand_mib if run.imported or run.ending.for_memory or not run.incomplete else None
    times = (decision.time if decision else submitted, run.started, run.ended)
    job = PastJob(run.job_id, user_of(run), request, identity, run.ending, peak_mib, unshared_s(run), *times)
    job = job._replace(cpu_profile=unshared_profile(run))
    return (_as_typed(job, decision) if decision else job), times


def _as_typed(job: PastJob, record: DecisionRecord) -> PastJob:
    """Return the job as its decision record shows that it was submitted, before any rule moved it."""
    if record.given is None:
        return job
    asked, typed, request = recorded.placement_of(record), frozenset(record.given), job.request
    placement = replace(
        request.placement,
        queues=tuple(filter(None, (asked["queue"] or "").split(","))),
        by_default="queue" not in typed,
        qos=asked["qos"],
        constraint=asked["constraint"],
        exclusive="exclusive" in typed,
    )
    request = replace(
        request,
        placement=placement,
        project=asked["project"],
        layout=typed & {"hosts", "tasks", "host_list"},
        default_memory="memory" not in typed,
    )
    without_values = typed & {"licences", *OPTIONS}
    return job._replace(request=request, shows=frozenset({"given", *GIVEN_KEYS}) - without_values)


def _stand_in(run: Run, requested: Resources) -> DecisionRecord:
    """Make up a decision record for a run that was imported, or whose own record has not arrived."""
    origin = run.imported
    return DecisionRecord(
        id="",
        time=run.started,
        uid=run.uid,
        scheduler=run.scheduler,
        signature=run.signature or "",
        label=origin.label if origin else "",
        mode="off",
        policy="",
        requested=requested,
        outcome=Outcome(requested),
        queue=origin.queue if origin else None,
        project=origin.project if origin else None,
        barrier=None if run.signature else "what it ran is unknown",
    )


def group_of(job_history: JobHistory) -> Optional[str]:
    """Return ENFORCED, SHADOW or CONTROL for a run, or None if it has no decision."""
    decision = job_history.decision
    if decision is None:
        return None
    if decision.control:
        return CONTROL
    return ENFORCED if decision.mode == "enforce" else SHADOW
