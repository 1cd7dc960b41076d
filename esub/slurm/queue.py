"""Runs squeue and scontrol for the steward, in a name that keeps a job's QOS and association limits in force."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Optional

from esub.scheduler.client import call
from esub.scheduler.queue import STAYS, TIMEOUT_S, Placing, Queue, Queued, Stage
from esub.slurm.cluster import enforces_limits, following_obstacle, parse_settings
from jobcore.errors import JobfitError
from jobcore.findings import Finding
from jobcore.resources import MemoryBasis, Resources, number
from jobcore.schedulers import slurm_admin_comment, slurm_commands, slurm_job_settings
from jobcore.schedulers.slurm_job_settings import PER_GPU
from jobcore.units import ceil_div, clock_seconds

# No field holds a user's text, so no user can forge another's line. Fields joined by "+" form a cell.
_CELLS = (
    "JobArrayID UserID State Partition NumCPUs+NumNodes+cpus-per-task MinMemory+mem-per-tres TimeLimit"
    " Requeue+RestartCnt BatchFlag Reason admin_comment"
)
_AUTHORITY_S = 60.0
_ID = re.compile(r"\d+(?:_\d+)?", re.A)
_SPANS_OF_AN_UPDATE = 500
_PLACES = {"queue": "Partition", "qos": "QOS", "project": "Account", "constraint": "Features"}
_STAGES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"), Stage.WAITING),
    "COMPLETING": Stage.REQUEUEABLE,
}


@dataclass(frozen=True)
class Authority:
    """What Slurm lets the account `uid` do. Its administrators are among its operators.

    Slurm marks a memory or time limit that an operator sets as ADMIN_SET_LIMIT, and no longer checks it against the
    limits of QOSs and associations (`_update_job` in job_mgr.c, 22.05 to 26.05). `scontrol --uid` makes the update the
    owner's, which leaves no mark, but only root, SlurmUser and an account with AdminLevel=Administrator may use it.
    """

    uid: int
    limits_enforced: bool
    administrators: frozenset[int]
    operators: frozenset[int]

    @property
    def can_act_as_owner(self) -> bool:
        return self.uid in self.administrators

    def lifts_limits(self, uid: int) -> bool:
        """Return whether an update in this user's name would free a job from limits that the site enforces."""
        return self.limits_enforced and uid in self.operators

    def require(self) -> None:
        """Raise unless this account can update jobs without lifting their limits."""
        if not self.can_act_as_owner and self.lifts_limits(self.uid):
            raise JobfitError(
                f"uid {self.uid} is only a Slurm operator, so its updates would free jobs from their QOS and"
                " association limits. Use root, or run: sacctmgr modify user jobfit set adminlevel=administrator"
            )


def parse_authority(uid: int, configuration: str, users: str) -> Authority:
    """Parse the output of `scontrol show config` and of `scontrol show assoc_mgr flags=users`."""
    slurm_user = re.findall(r"^SlurmUser *= .*\((\d+)\)", configuration, re.M)
    levels = re.findall(r"^UserName=\S*\((\d+)\) .* AdminLevel=(Operator|Administrator)$", users, re.M)
    administrators = {0, *map(int, slurm_user), *(int(who) for who, level in levels if level == "Administrator")}
    return Authority(
        uid=uid,
        limits_enforced=enforces_limits(parse_settings(configuration)),
        administrators=frozenset(administrators),
        operators=frozenset({*administrators, *(int(who) for who, _ in levels)}),
    )


def ask_authority(uid: int, scontrol: Callable[..., str]) -> Authority:
    """Ask slurmctld what `uid` may do. It knows the admin levels even while slurmdbd is down."""
    configuration = scontrol("show", "config")
    has_database = "accounting_storage/slurmdbd" in configuration
    users = scontrol("show", "assoc_mgr", "flags=users") if has_database else ""
    return parse_authority(uid, configuration, users)


class SlurmQueue(Queue):
    name = "slurm"
    movable = tuple(_PLACES)
    _asked: Optional[tuple[float, Authority]] = None
    _shown: Optional[tuple[float, str]] = None

    def waiting(self) -> list[Queued]:
        return [job for job in self._list("--states=PENDING") if job.stage is Stage.WAITING]

    def look(self, job_id: str) -> list[Queued]:
        return self._list(f"--jobs={job_id}", "--states=all")

    def _list(self, *options: str) -> list[Queued]:
        """List jobs with squeue. Without --array, it would join waiting elements even where their memory differs."""
        layout = ",".join(f"{cell.replace('+', ': ,')}:|" for cell in _CELLS.split())
        return list(filter(None, map(parse_line, self._squeue(layout, *options).splitlines())))

    def _squeue(self, layout: str, *options: str) -> str:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        return call(
            [self._program("squeue"), "--noheader", "--all", "--array", "--noconvert", f"--Format={layout}", *options],
            environment=environment,
            fine="Invalid job id",
            timeout_s=TIMEOUT_S,
        )

    def reservation_mib(self, job: Queued, basis: MemoryBasis) -> Optional[int]:
        each = (PER_GPU if basis.per == "gpus" else re.compile(r"()([1-9]\d*)M?", re.A)).fullmatch(job.memory)
        return int(each[2]) * _parts(job, basis) if each else None

    def basis_of(self, job: Queued, granted: Resources) -> MemoryBasis:
        """Ask scontrol whether the job's memory is per CPU or per node, since squeue does not say."""
        if each := PER_GPU.fullmatch(job.memory):
            return MemoryBasis("gpus", max((number(granted.reservation_mib) or 0) // int(each[2]), 1))
        shown = self._scontrol("show", "job", job.job_id)
        per_cpu = re.search(r"^ +MinCPUsNode=\d+ MinMemoryCPU=", shown, re.M)
        return MemoryBasis("cpus") if per_cpu else MemoryBasis("host", number(granted.hosts) or 1)

    def _authority(self) -> Authority:
        if self._asked is None or time.monotonic() > self._asked[0] + _AUTHORITY_S:
            self._asked = time.monotonic(), ask_authority(os.geteuid(), self._scontrol)
        return self._asked[1]

    def require_rights(self) -> None:
        try:
            self._authority().require()
        except JobfitError:
            self._asked = None  # so that the remedy works at once
            raise

    def may_resize(self, job: Queued) -> bool:
        return not self._authority().lifts_limits(job.uid)

    def _settings(self) -> str:
        if self._shown is None or time.monotonic() > self._shown[0] + _AUTHORITY_S:
            self._shown = time.monotonic(), self._scontrol("show", "config")
        return self._shown[1]

    def following_obstacle(self) -> Optional[Finding]:
        return following_obstacle(self._settings())

    def writable_mib(self, job: Queued, basis: MemoryBasis, mib: int) -> int:
        """Round Slurm's figure up to an odd number.

        People do not choose odd sizes, so TaskProlog can tell the steward's value from an owner's.
        """
        return (ceil_div(mib, _parts(job, basis)) | 1) * _parts(job, basis)

    def updates(self, jobs: Sequence[Queued], others: Sequence[Queued]) -> list[Queued]:
        elements = sorted((int(job.job_id.partition("_")[2]), job) for job in jobs if "_" in job.job_id)
        joined = [job for job in jobs if "_" not in job.job_id]
        for _, alike in itertools.groupby(elements, key=lambda element: (element[1].memory, element[1].cpus)):
            indexes, (first, *_) = zip(*alike)
            spans = _spans(indexes)
            for at in range(0, len(spans), _SPANS_OF_AN_UPDATE):
                named = ",".join(spans[at : at + _SPANS_OF_AN_UPDATE])
                joined.append(replace(first, job_id=f"{first.job_id.partition('_')[0]}_[{named}]"))
        return joined

    def change(self, job: Queued, basis: MemoryBasis, old: Resources, new: Resources, place: Placing = STAYS) -> None:
        settings, parts = [], _parts(job, basis)
        if new.cpus != old.cpus and (cpus := number(new.cpus)):
            settings, parts = self._cpu_settings(job, cpus), _parts(replace(job, cpus=cpus), basis)
        total = number(new.reservation_mib)
        if total and (total != old.reservation_mib or parts != _parts(job, basis)):
            settings += _memory_settings(job, basis, ceil_div(total, parts))
        for key, value in place.items():
            settings.append(f"{_PLACES[key]}={self._default_partition() if key == 'queue' and not value else value}")
        if settings:  # in one update, so that the job cannot start with half of them
            self._update(job, *settings)
        if new.walltime_s != old.walltime_s and (seconds := number(new.walltime_s)):
            self._set_minutes(job, ceil_div(seconds, 60))

    def _default_partition(self) -> str:
        config = self._site.slurm.config
        name = (config and config.default_partition) or self._site.default_queue
        if not name:
            raise JobfitError("Slurm's default partition is not known; name it as `default_queue` in site.yaml")
        return name

    def _cpu_settings(self, job: Queued, cpus: int) -> list[str]:
        """Return the settings that give a one-node job `cpus`."""
        per_task, rest = divmod(cpus * (job.cpus_per_task or job.cpus), job.cpus)
        if rest:
            raise JobfitError(f"{cpus} CPUs cannot be divided among the tasks of job {job.job_id}")
        copies = self._squeue("tres-per-task:", f"--jobs={job.array_id}", "--states=PENDING").split()
        return slurm_job_settings.for_cpus(cpus, per_task, copies)

    def _update(self, job: Queued, *settings: str) -> None:
        """Change settings, in the owner's name wherever Slurm allows that. `Authority` tells why."""
        words = ("update", f"JobId={job.job_id}", *settings)
        if job.uid == os.geteuid():
            self._scontrol(*words)
            return
        self.require_rights()
        authority = self._authority()
        if not authority.can_act_as_owner:
            self._scontrol(*words)
            return
        try:
            self._scontrol(f"--uid={job.uid}", *words)
        except JobfitError:
            if authority.limits_enforced:
                raise
            self._scontrol(*words)  # the site may forbid owners this change, and there is no limit to lift

    def _set_minutes(self, job: Queued, minutes: int) -> None:
        try:
            self._update(job, f"TimeLimit={minutes}")
        except JobfitError as error:
            if "permission denied" not in str(error).lower() or not self._authority().can_act_as_owner:
                raise
            # Of a job's several partitions, Slurm checks an owner's raise against one, perhaps the shortest.
            # An owner may always lower the limit, and that clears the operator's mark. The first update changes
            # nothing: it fails where the site's job_submit forbids owners any, and the mark would stay.
            self._update(job, f"TimeLimit={(job.walltime_s or 60) // 60}")
            self._scontrol("update", f"JobId={job.job_id}", f"TimeLimit={minutes + 1}")
            self._update(job, f"TimeLimit={minutes}")

    def cancel(self, job: Queued) -> None:
        call([self._program("scancel"), job.job_id], timeout_s=TIMEOUT_S)

    def requeue_held(self, job: Queued) -> None:
        self._scontrol("requeuehold", job.job_id)

    def release(self, job: Queued) -> None:
        # Slurm makes it wait two minutes, unless its start lies in the future when the epilog ends.
        self._scontrol("update", f"JobId={job.job_id}", "StartTime=now+10")
        self._scontrol("release", job.job_id)

    def _scontrol(self, *words: str) -> str:
        return call([self._program("scontrol"), *words], timeout_s=TIMEOUT_S)

    def _program(self, name: str) -> str:
        return slurm_commands.find(self._site, name) or name


def _spans(indexes: Sequence[int]) -> list[str]:
    rows = (list(row) for _, row in itertools.groupby(enumerate(indexes), key=lambda pair: pair[1] - pair[0]))
    return [f"{row[0][1]}-{row[-1][1]}" if len(row) > 1 else str(row[0][1]) for row in rows]


def _parts(job: Queued, basis: MemoryBasis) -> int:
    """Return the factor between the memory figure that Slurm keeps (per CPU, GPU or node) and the job's total."""
    return job.cpus if basis.per == "cpus" else max(basis.count, 1)


def _memory_settings(job: Queued, basis: MemoryBasis, each_mib: int) -> list[str]:
    settings = slurm_job_settings.for_memory(basis.per, each_mib, job.memory)
    if not settings:
        raise JobfitError(f"job {job.job_id} no longer asks for memory per GPU; set its memory with scontrol update")
    return settings


def parse_line(line: str) -> Optional[Queued]:
    """Parse one line of squeue's output. None for a job that is not jobfit's."""
    cells = [cell.strip() for cell in line.split("|", 10)]
    if len(cells) != 11:
        return None
    job_id, uid, state, partition, size, memories, limit, requeueing, batch, reason, comment = cells
    cpus, hosts, per_task, *_ = *size.split(), "", "", ""
    (memory, per_tres), (requeue, restarts) = (cell.partition(" ")[::2] for cell in (memories, requeueing))
    comment = comment.removesuffix("|")
    named, decision = _ID.fullmatch(job_id), slurm_admin_comment.decision_id(comment)
    if not (named and decision and uid.isdecimal() and cpus.isdecimal()):
        return None
    walltime_s = clock_seconds(limit)
    if walltime_s:
        walltime_s = 60 * slurm_admin_comment.without_credit(comment, round(walltime_s / 60))
    return Queued(
        job_id=job_id,
        uid=int(uid),
        decision_id=decision,
        stage=_STAGES.get(state, Stage.OTHER),
        queue=partition.replace(",", " "),
        cpus=int(cpus),
        memory=per_tres if "gpu" in per_tres else memory,
        walltime_s=None if walltime_s is None else round(walltime_s),
        rerunnable=requeue == "1" and batch != "0",
        held="held" in reason.lower(),
        out_of_memory=reason == "OutOfMemory",
        hosts=int(hosts) if hosts.isdecimal() else None,
        running=state == "RUNNING",
        failed=state in ("FAILED", "TIMEOUT", "OUT_OF_MEMORY"),
        changing=state == "RESIZING",
        restarted=restarts not in ("", "0"),
        sent_back=restarts.isdecimal() and slurm_admin_comment.was_sent_back(comment, int(restarts)),
        cpus_per_task=int(per_task) if per_task.isdecimal() and int(per_task) else None,
    )
