"""Plans what the policy's `idle` action does next to a running job."""

from __future__ import annotations

from typing import Optional

from esub.policy.matching import MergedRules
from esub.policy.model import Idle, IdleOf, Then
from jobcache.shared_fs import live
from jobcache.shared_fs.live import IdleNote, Job


def idle_s(job: Job, of: IdleOf) -> float:
    """Return for how long the job is known to have been idle, as of its latest report."""
    return (job.gpu_idle_s if of is IdleOf.GPUS else job.cpu_idle_s) or 0.0


def next_note(
    job: Job, rules: MergedRules, last: Optional[IdleNote], now: float, *, enforced: bool
) -> Optional[IdleNote]:
    """Return the note of the step that is due, or None if none is. `last` is the job's latest note of this mode."""
    idle = rules.actions.idle
    if not isinstance(idle, Idle) or idle_s(job, idle.of) < idle.after_s:
        return None
    step = _step(job, idle, last, now)
    if step is None:
        return None
    return IdleNote(
        id=job.id,
        job_id=job.job_id,
        uid=job.uid,
        decision_id=job.decision_id or "",
        rule=rules.source["idle"].name,
        of=idle.of.value,
        step=step,
        time=round(now, 3),
        enforced=enforced,
        cancel_after_s=idle.after_s if idle.then is Then.CANCEL else None,
    )


def _step(job: Job, idle: Idle, last: Optional[IdleNote], now: float) -> Optional[str]:
    """Return the step for a job that has been idle for long enough.

    It is cancelled only once it has stayed idle for as long as a mail, which was taken, has told its owner.
    """
    if last is None:
        return live.MAILED
    if idle.then is Then.MAIL or last.step == live.CANCELLED:
        return None
    reported = now - job.heard_s
    has_worked_since = reported - idle_s(job, idle.of) > last.time
    if has_worked_since or last.cancel_after_s is None or last.of != idle.of:
        return live.MAILED
    is_due = last.step == live.MAILED and reported - last.time >= max(last.cancel_after_s, idle.after_s)
    return live.CANCELLED if is_due else None
