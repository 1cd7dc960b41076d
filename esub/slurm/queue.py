"""squeue and scontrol, for the steward."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Optional

from esub.client import call
from esub.queue import TIMEOUT_S, Queue, Queued, Stage
from esub.request import Share
from jobcache.resources import Resources, number
from jobcache.units import ceil_div

# No field holds a user's text, so no user can forge another's line.
_FIELDS = "JobArrayID UserID State Partition NumCPUs MinMemory TimeLimit Requeue BatchFlag Reason admin_comment"
_ID = re.compile(r"\d+(?:_\d+)?", re.A)
_SPANS_OF_AN_UPDATE = 500
_TIME = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", re.A)


class SlurmQueue(Queue):
    name = "slurm"

    def waiting(self) -> list[Queued]:
        return [job for job in self._list("--states=PENDING") if job.stage is Stage.WAITING]

    def look(self, job_id: str) -> list[Queued]:
        return self._list(f"--jobs={job_id}", "--states=all")

    def _list(self, *options: str) -> list[Queued]:
        """Without --array, squeue joins waiting elements even where their memory differs."""
        layout = ",".join(f"{field}:|" for field in _FIELDS.split())
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        text = call(
            ["squeue", "--noheader", "--all", "--array", "--noconvert", f"--Format={layout}", *options],
            environment=environment,
            fine="Invalid job id",
            timeout_s=TIMEOUT_S,
        )
        return list(filter(None, map(parse_line, text.splitlines())))

    def reservation_mib(self, job: Queued, share: Share) -> Optional[int]:
        each = re.fullmatch(r"([1-9]\d*)M?", job.memory, re.A)
        return int(each[1]) * _parts(job, share) if each and share.per != "gpus" else None

    def writable_mib(self, job: Queued, share: Share, mib: int) -> int:
        """An odd number, which people do not choose. By that TaskProlog tells the steward's value from an owner's."""
        return (ceil_div(mib, _parts(job, share)) | 1) * _parts(job, share)

    def updates(self, jobs: Sequence[Queued], others: Sequence[Queued]) -> list[Queued]:
        elements = sorted((int(job.job_id.partition("_")[2]), job) for job in jobs if "_" in job.job_id)
        joined = [job for job in jobs if "_" not in job.job_id]
        for _, alike in itertools.groupby(elements, key=lambda element: element[1].memory):
            indexes, (first, *_) = zip(*alike)
            spans = _spans(indexes)
            for at in range(0, len(spans), _SPANS_OF_AN_UPDATE):
                named = ",".join(spans[at : at + _SPANS_OF_AN_UPDATE])
                joined.append(replace(first, job_id=f"{first.job_id.partition('_')[0]}_[{named}]"))
        return joined

    def change(self, job: Queued, share: Share, old: Resources, new: Resources) -> None:
        changes = []
        if new.reservation_mib != old.reservation_mib and (total := number(new.reservation_mib)):
            field = "MinMemoryCPU" if share.per == "cpus" else "MinMemoryNode"
            changes.append(f"{field}={ceil_div(total, _parts(job, share))}")
        if new.walltime_s != old.walltime_s and (seconds := number(new.walltime_s)):
            changes.append(f"TimeLimit={ceil_div(seconds, 60)}")
        if changes:
            _scontrol("update", f"JobId={job.job_id}", *changes)

    def requeue_held(self, job: Queued) -> None:
        _scontrol("requeuehold", job.job_id)

    def release(self, job: Queued) -> None:
        # Slurm makes it wait two minutes, unless its start lies in the future when the epilog ends.
        _scontrol("update", f"JobId={job.job_id}", "StartTime=now+10")
        _scontrol("release", job.job_id)


def _scontrol(*words: str) -> None:
    call(["scontrol", *words], timeout_s=TIMEOUT_S)


def _spans(indexes: Sequence[int]) -> list[str]:
    rows = (list(row) for _, row in itertools.groupby(enumerate(indexes), key=lambda pair: pair[1] - pair[0]))
    return [f"{row[0][1]}-{row[-1][1]}" if len(row) > 1 else str(row[0][1]) for row in rows]


def _parts(job: Queued, share: Share) -> int:
    return job.cpus if share.per == "cpus" else 1


def parse_line(line: str) -> Optional[Queued]:
    """None for a job that is not jobfit's."""
    cells = [cell.strip() for cell in line.split("|", 10)]
    if len(cells) != 11:
        return None
    job_id, uid, state, partition, cpus, memory, limit, requeue, batch, reason, comment = cells
    named, decision = _ID.fullmatch(job_id), re.search(r"\bjobfit=([0-9a-f]{16})\b", comment)
    if not (named and decision and uid.isdecimal() and cpus.isdecimal()):
        return None
    clock = _TIME.fullmatch(limit)
    return Queued(
        job_id=job_id,
        uid=int(uid),
        decision_id=decision[1],
        stage={"PENDING": Stage.WAITING, "COMPLETING": Stage.REQUEUEABLE}.get(state, Stage.OTHER),
        queue=partition.replace(",", " "),
        cpus=int(cpus),
        memory=memory,
        walltime_s=sum(int(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1))) if clock else None,
        rerunnable=requeue == "1" and batch != "0",
        held="held" in reason.lower(),
        out_of_memory=reason == "OutOfMemory",
    )
