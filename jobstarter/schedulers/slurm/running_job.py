"""Reads a running job's record, and works out the settings that credit it or give it its own request back."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Optional

from jobcore.resources import number
from jobcore.schedulers import slurm_admin_comment, slurm_job_settings
from jobcore.schedulers.slurm_admin_comment import CREDIT, SENT_BACK
from jobcore.schedulers.slurm_job_settings import PER_GPU
from jobcore.units import ceil_div, clock_seconds
from jobstarter.allocation import Allocation

# No field holds a user's text, so no user can forge a row.
_FIELDS = """JobID JobArrayID UserID State NodeList TimeLimit Requeue BatchFlag RestartCnt Deadline Reservation
    NumTasks cpus-per-task cpus-per-tres tres-per-task MinMemory mem-per-tres admin_comment""".split()
LAYOUT = "--Format=" + ",".join(f"{field}:|" for field in _FIELDS)
_ROW = re.compile("^" + r"([^|\n]*)\|" * (len(_FIELDS) - 1) + r"(.*?)\|$", re.M | re.S)
_STARTED = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")
_STEP = re.compile(r"^StepId=(\S+)\.(\d+) UserId=\d+ StartTime=\S+ TimeLimit=(\S+)", re.M)


@dataclass(frozen=True)
class RunningJob:
    """What slurmctld holds for a job that has its nodes."""

    job_id: str
    listed_id: str  # commands take this one, since an array's last element has the id of the whole array
    uid: int
    nodes: str
    minutes: Optional[int]  # its time limit, if it has one
    rerunnable: bool
    restarts: int
    must_end_by_a_date: bool  # its deadline, or the end of its reservation
    tasks: int
    cpus_per_task: int
    cpus_per_tres: str
    tres_per_task: str
    each_mib: int  # for each node, CPU or GPU
    mem_per_tres: str
    comment: str

    @property
    def own_minutes(self) -> Optional[int]:
        """Its time limit without what jobfit has added."""
        return self.minutes and slurm_admin_comment.without_credit(self.comment, self.minutes)

    @property
    def can_go_back(self) -> bool:
        """Whether it can be requeued with no risk that it never runs, or that it is sent back again and again."""
        was_sent_back = slurm_admin_comment.was_sent_back(self.comment, self.restarts)
        return self.rerunnable and not (self.must_end_by_a_date or was_sent_back)


def parse(listed: str, job_id: str) -> Optional[RunningJob]:
    """Parse what squeue prints with LAYOUT. Return None unless this job is running or suspended."""
    rows = (dict(zip(_FIELDS, map(str.strip, cells))) for cells in _ROW.findall(listed))
    row = next((row for row in rows if row["JobID"] == job_id), None)
    if row is None or row["State"] not in _STARTED:
        return None
    per_gpu = PER_GPU.fullmatch(row["mem-per-tres"])
    return RunningJob(
        job_id=job_id,
        listed_id=row["JobArrayID"],
        uid=_count(row["UserID"]),
        nodes=row["NodeList"],
        minutes=_minutes(row["TimeLimit"]),
        rerunnable=row["Requeue"] == "1" and row["BatchFlag"] != "0",
        restarts=_count(row["RestartCnt"]),
        must_end_by_a_date=bool(_count(row["Deadline"])) or row["Reservation"] not in ("", "(null)"),
        tasks=_count(row["NumTasks"]) or 1,
        cpus_per_task=_count(row["cpus-per-task"]) or 1,
        cpus_per_tres=row["cpus-per-tres"],
        tres_per_task=row["tres-per-task"],
        each_mib=int(per_gpu[2]) if per_gpu else _count(row["MinMemory"]),
        mem_per_tres=row["mem-per-tres"],
        comment="" if row["admin_comment"] == "(null)" else row["admin_comment"],
    )


def _count(text: str) -> int:
    digits = re.match(r"\d+", text, re.A)
    return int(digits[0]) if digits else 0


def _minutes(limit: str) -> Optional[int]:
    seconds = clock_seconds(limit)
    # Backfill gives a job with no limit one of a year, and Slurm cannot show more.
    return None if seconds is None or seconds >= 365 * 86400 else round(seconds / 60)


def step_limits(shown: str, job: RunningJob) -> dict[str, int]:
    """Return the minutes of each step that has a time limit of its own. `shown` is from `scontrol show step`."""
    limits = {
        f"{job.job_id}.{step}": _minutes(limit)
        for of_job, step, limit in _STEP.findall(shown)
        if of_job in (job.job_id, job.listed_id)
    }
    return {step: minutes for step, minutes in limits.items() if minutes}


def credit_settings(job: RunningJob, allocation: Allocation, minutes: int) -> list[str]:
    """Return the settings that add to the job's time limit, and that record what the limit was without any credit."""
    if job.minutes is None:
        return []
    planned = {seconds // 60 for seconds, _ in allocation.tag.attempts} if allocation.tag else set()
    limit = job.minutes + minutes
    while limit in planned:  # the record would also hold for the attempt that gets this limit
        limit += 1
    comment = slurm_admin_comment.with_entry(job.comment, CREDIT, f"{limit}:{job.own_minutes}")
    return [f"TimeLimit={limit}", f"AdminComment={comment}"]


def sent_back_setting(job: RunningJob) -> str:
    """Return the setting that marks the job as sent back, from its next requeue on."""
    return f"AdminComment={slurm_admin_comment.with_entry(job.comment, SENT_BACK, str(job.restarts))}"


def own_size_settings(job: RunningJob, allocation: Allocation) -> list[str]:
    """Return the settings that give the job its own CPUs and memory. They take nothing away that it has."""
    tag = allocation.tag
    granted_cpus = (number(tag.granted.cpus) if tag else None) or allocation.cpus
    own_cpus = (tag.own_cpus or 0) if tag and allocation.hosts == 1 else 0
    settings = _cpu_settings(job, own_cpus, granted_cpus)
    own = slurm_admin_comment.own_memory(job.comment) or allocation.own_memory
    if own is None or not own.each_mib:
        return settings
    each_mib = own.each_mib
    if own.per == "cpus":  # it is recorded for the CPUs that the decision granted
        each_mib = ceil_div(each_mib * granted_cpus, max(granted_cpus, own_cpus))
    if own.per == "host":  # its owner may have changed it to memory for each CPU
        each_mib = max(each_mib, allocation.reservation_mib or 0)
    if own.per == "cpus" and settings:
        each_mib = max(each_mib, ceil_div(job.each_mib * job.tasks * job.cpus_per_task, own_cpus))
    elif each_mib <= job.each_mib:
        return settings
    return settings + slurm_job_settings.for_memory(own.per, each_mib, job.mem_per_tres)


def _cpu_settings(job: RunningJob, own_cpus: int, granted_cpus: int) -> list[str]:
    if per_gpu := PER_GPU.fullmatch(job.cpus_per_tres):
        each = ceil_div(int(per_gpu[2]) * own_cpus, granted_cpus)
        return [f"CpusPerTres={per_gpu[1]}{each}"] if own_cpus > granted_cpus else []
    per_task = own_cpus // job.tasks
    if per_task <= job.cpus_per_task:
        return []
    return slurm_job_settings.for_cpus(per_task * job.tasks, per_task, [job.tres_per_task])
