"""Ends a job that has passed its ceiling as its scheduler would: the same signals, in the same order."""

from __future__ import annotations

import signal
import time

from jobcore.records import Ending
from jobcore.service.background import BackgroundCalls
from jobcore.site.model import Site
from jobcore.units import MIB, format_mib
from jobstarter.job import WATCHFUL_INTERVAL_S, Job
from jobstarter.schedulers import interface


def check(job: Job) -> None:
    """Mark the job for ending if its latest sample is above its ceiling."""
    ceiling_mib = job.allocation.ceiling_mib
    if ceiling_mib and job.meter.current > ceiling_mib * MIB and job.killed_for is not Ending.CEILING:
        demand = format_mib(job.meter.current / MIB)
        mark(job, f"its demand of {demand} passed its ceiling of {format_mib(ceiling_mib)}")


def mark(job: Job, reason: str) -> None:
    """Record that the job is to be ended, and tell its user why."""
    job.killed_for = Ending.CEILING
    job.note("killed", reason)
    job.tell(f"this job is being ended, since {reason}. Ask for more memory.")


def advance(job: Job, site: Site, background: BackgroundCalls) -> None:
    """Send a marked job the next signal if it is due. Call it after each sample of the job's memory."""
    if job.killed_for is not Ending.CEILING:
        return
    now = time.monotonic()
    job.next_sample = min(job.next_sample, now + WATCHFUL_INTERVAL_S)
    if now < job.next_signal:
        return
    scheduler = interface.get(job.allocation.scheduler)
    number = scheduler.ending_signals[min(job.signals_sent, len(scheduler.ending_signals) - 1)]
    job.signals_sent += 1
    # Otherwise SIGKILL goes again at each sample, for what has forked meanwhile.
    if scheduler.send_ending_signal(job, number, site, background):
        wait_s = job.allocation.kill_wait_s or scheduler.signal_wait_s
        job.next_signal = now + wait_s * (2 if number is signal.SIGKILL else 1)
