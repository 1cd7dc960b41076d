"""Keeps a Slurm job's ceiling: it sets Slurm's limits to what the user asked for, and covers a lowered job's."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Optional

from jobcore.records import SchedulerLimits
from jobcore.resources import number
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server
from jobcore.site.model import ROOM_FOR_STEPS_PCT, Site
from jobcore.tag import Keeping, OwnMemory
from jobcore.units import MIB
from jobstarter.allocation import Allocation, integer
from jobstarter.cgroups import covers
from jobstarter.cgroups.hierarchy import UNIFIED, membership, mounts
from jobstarter.cgroups.limit_files import LimitFiles, Limits, LimitState
from jobstarter.control import memory_limits
from jobstarter.control.memory_limits import limits_for
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.kernel.inotify import Inotify
from jobstarter.schedulers.interface import JobLimits, Kept, LimitKeeper
from jobstarter.schedulers.slurm import controller
from jobstarter.schedulers.slurm.allocation import is_step, with_slurm_job
from jobstarter.schedulers.slurm.controller import SlurmJob

_STEP_PATH = re.compile(r"(/.+?)/(step_[^/]+)(?:/.*)?")
_STEPS_BETWEEN_SWEEPS = 64
_SETTING_LIFE_S = 15.0
_DEFAULT_MIN_RAM_SPACE = 30 * MIB
log = logging.getLogger(__name__)
# From cli_filter: what srun asked for, the share of the lowered job that it got, and the option.
_STEP = re.compile(r"(?P<mib>\d{1,12}):\d+:mem(?P<per_cpu>-per-cpu)?", re.A)


@dataclass(frozen=True)
class SlurmCgroup:
    """The cgroup of a job, seen from one of its steps."""

    job: Path
    step_name: str
    unified: bool
    identity: int  # its inode, since Slurm may remove the directory and make it again
    stepd: Optional[int] = None  # the pid of this step's slurmstepd

    @classmethod
    def of(cls, pid: int) -> Optional[SlurmCgroup]:
        """Return the cgroup of the process's job, or None unless it is in a Slurm step that has a memory limit."""
        points = mounts()
        hierarchy = "memory" if "memory" in points else UNIFIED
        match = _STEP_PATH.fullmatch(dict(membership(pid)).get(hierarchy, ""))
        if match is None or hierarchy not in points:
            return None
        job = points[hierarchy] / match[1][1:]
        try:
            status = job.stat()
        except OSError:
            return None
        task = procfs.stat(pid)
        found = cls(job, match[2], hierarchy == UNIFIED, status.st_ino, task.parent if task else None)
        # A user can give such names to cgroups that are delegated to them. A limit on the job alone may be jobfit's.
        return found if status.st_uid == 0 and found.step.read().hard is not None else None

    @property
    def files(self) -> LimitFiles:
        """The files of the whole job's limits."""
        return LimitFiles(self.job, self.unified)

    @property
    def step(self) -> LimitFiles:
        """The files of this step's limits."""
        return self.step_files(self.step_name)

    def step_files(self, name: str) -> LimitFiles:
        """Return the files in which Slurm sets the limits of the named step."""
        return LimitFiles(self.job / name / "user" if self.unified else self.job / name, self.unified)

    def all_steps(self) -> list[LimitFiles]:
        """Return the files of each step that the job has now."""
        return [self.step_files(path.name) for path in self.job.glob("step_*")]

    def is_of_job(self, job_id: str) -> bool:
        """Return whether this can be the job's cgroup.

        From Slurm 26.05 its name has no job id, so the answer is always yes.
        """
        return not self.job.name.startswith("job_") or self.job.name == f"job_{job_id}"

    def exists(self) -> bool:
        """Return whether the directory is still there, and has not been removed and made again."""
        try:
            return self.job.stat().st_ino == self.identity
        except OSError:
            return False

    def is_writable(self) -> bool:
        return os.access(self.job / ("memory.max" if self.unified else "memory.limit_in_bytes"), os.W_OK)


@dataclass
class _Held:
    cgroup: SlurmCgroup
    job: Job  # the registered one, or else a stand-in that only has limits
    limits: LimitState
    limit_pct: int = 100  # AllowedRAMSpace, as far as it is known
    hides_request: bool = False  # only slurmctld can tell what the job asked for
    answer: Optional[SlurmJob] = None
    watches: set[int] = field(default_factory=set)


class Keeper(LimitKeeper):
    """Sets the limits of this node's Slurm jobs, asking slurmctld about a job whose allocation is in doubt."""

    def __init__(self, site: Site, server: Server, coverer: covers.Coverer, *, lasting: bool) -> None:
        """Make a keeper. A `lasting` one also undoes Slurm's rewrites as they happen, in the loop of `server`."""
        self._site, self._coverer, self._background = site, coverer, BackgroundCalls(server.call_soon)
        self._held: dict[int, _Held] = {}
        self._asking: dict[int, list[Callable[[], None]]] = {}
        self._setting_pct, self._setting_expires = 100, -math.inf  # AllowedRAMSpace, by slurmctld
        self._inotify: Optional[Inotify] = None
        with contextlib.suppress(OSError):
            self._inotify = Inotify() if lasting else None
        if self._inotify:
            server.watch(self._inotify.descriptor, self.undo_rewrites)

    def find(self, pid: int) -> Optional[JobLimits]:
        cgroup = SlurmCgroup.of(pid)
        return _JobLimits(self, cgroup) if cgroup else None

    def prepare_resize(self, job: Job) -> bool:
        held = next((held for held in self._held.values() if held.job is job), None)
        if held is None:
            return True
        steps = [files for files in held.cgroup.all_steps() if files.read().hard]
        if not all(self._coverer.cover(files.directory, covers.MEMORY) for files in (held.cgroup.files, *steps)):
            return False
        held.limits.steps = {files: files.read() for files in steps}
        self._watch(held)
        return True

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def attach(self, cgroup: SlurmCgroup, job: Job) -> _Held:
        """Make `job` the one whose wanted limits go into this cgroup. What is known of those limits carries over."""
        held = self._held.get(cgroup.identity)
        if held is None:
            held = self._held[cgroup.identity] = _Held(cgroup, job, job.limits or LimitState.of(cgroup.files))
        held.job, job.limits, held.limits.has_steps = job, held.limits, True
        return held

    def keep(
        self,
        cgroup: SlurmCgroup,
        allocation: Allocation,
        environment: Optional[Mapping[str, str]],
        done: Callable[[Kept], None],
    ) -> None:
        """Set the job's limits and, given a task's `environment`, its step's. It may have to wait for slurmctld."""
        held = self._held.get(cgroup.identity) or self.attach(cgroup, Job(allocation))
        step = cgroup.step.read()
        held.limit_pct = max(held.limit_pct, *map(shown_limit_pct, (held.limits.found, step)))
        # On cgroup v1 Slurm may set no soft limit. The hard one alone shows neither the request nor AllowedRAMSpace.
        held.hides_request = step.soft is None and not allocation.own_memory
        is_unclear = held.hides_request or may_hide_room(self._site, held.limit_pct)
        needs_setting = is_unclear and not allocation.own_memory
        asks_setting = needs_setting and time.monotonic() > self._setting_expires

        def needs_job(setting_pct: int) -> bool:
            has_hidden_room = held.hides_request and self._site.slurm.allowed_pct(setting_pct) < setting_pct
            return not held.answer and (allocation.in_doubt or has_hidden_room)

        def ask() -> tuple[Optional[SlurmJob], Optional[int]]:
            setting_pct = controller.ask_allowed_ram_pct(self._site) if asks_setting else None
            if not needs_job(setting_pct or self._setting_pct):
                return None, setting_pct
            return controller.ask(self._site, allocation.job_id, allocation.uid, allocation.node), setting_pct

        def finish() -> None:
            known = allocation
            if held.answer and (allocation.in_doubt or held.hides_request):
                known = with_slurm_job(allocation, held.answer, self._site)
            if needs_setting:
                held.limit_pct = max(held.limit_pct, self._setting_pct)
            done(self._set(held, cgroup, known, environment))

        if not (asks_setting or needs_job(self._setting_pct)):
            finish()
        elif cgroup.identity in self._asking:  # the tasks of a step come all at once
            self._asking[cgroup.identity].append(finish)
        else:
            self._asking[cgroup.identity] = [finish]
            self._background.run(ask, partial(self._answered, held))

    def undo_rewrites(self) -> None:
        """Write again what Slurm has overwritten at a step: a cover's text, or the resident cap of a job with none."""
        written = self._inotify.written() if self._inotify else set()
        for held in self._held.values():
            if held.watches & written:
                with contextlib.suppress(OSError):
                    memory_limits.apply(held.job)

    def forget_ended(self) -> None:
        for identity, held in list(self._held.items()):
            if not held.cgroup.exists() and identity not in self._asking:
                del self._held[identity]
                while self._inotify and held.watches:
                    self._inotify.unwatch(held.watches.pop())

    def _answered(self, held: _Held, answers: tuple[Optional[SlurmJob], Optional[int]]) -> None:
        job, setting_pct = answers
        held.answer = job or held.answer
        if setting_pct:
            self._setting_pct, self._setting_expires = setting_pct, time.monotonic() + _SETTING_LIFE_S
        for finish in self._asking.pop(held.cgroup.identity):
            try:
                finish()
            except Exception:  # the other tasks still need their limits
                log.exception("fault while setting the limits of job %s", held.job.allocation.job_id)

    def _set(
        self, held: _Held, cgroup: SlurmCgroup, allocation: Allocation, environment: Optional[Mapping[str, str]]
    ) -> Kept:
        allocation = replace(allocation, ceiling_mib=None)  # the killing is left to Slurm's limits
        state = held.limits
        self._note_request(held, allocation)
        if state.own is None:
            limits = SchedulerLimits.CHANGEABLE if cgroup.is_writable() else SchedulerLimits.FIXED
            return Kept(allocation, limits, certain=not allocation.in_doubt)
        # The covers come first, so that no other step can undo what is written now.
        may_be_lowered = allocation.is_lowered or (allocation.in_doubt and allocation.own_memory is not None)
        is_safe = not may_be_lowered or self._coverer.cover(cgroup.job, covers.MEMORY, cgroup.stepd)
        try:
            memory_limits.apply(held.job)
            _set_steps(state, state.own, cgroup, allocation, environment)
        except OSError as error:
            log.error("job %s: cannot set its limits in %s: %s", allocation.job_id, cgroup.job, error)
            return Kept(
                allocation, SchedulerLimits.FIXED if cgroup.exists() else SchedulerLimits.CHANGEABLE, certain=False
            )
        self._watch(held)
        is_fixed = not is_safe and cgroup.exists()
        return Kept(allocation, SchedulerLimits.FIXED if is_fixed else SchedulerLimits.CHANGEABLE, certain=True)

    def _watch(self, held: _Held) -> None:
        is_covered = covers.is_covered(held.cgroup.job, covers.MEMORY)
        for name in covers.FILES[covers.MEMORY] if is_covered else ["memory.high"]:
            with contextlib.suppress(OSError):  # each version of cgroups has only some of them
                if self._inotify:
                    held.watches.add(self._inotify.watch(held.cgroup.job / name))

    def _note_request(self, held: _Held, allocation: Allocation) -> None:
        """Record the memory that the job may use, from which its wanted limits follow."""
        state, own = held.limits, allocation.own_memory
        if own and allocation.own_mib:
            if held.cgroup.unified:
                own = replace(own, swap_pct=own.swap_pct + own.v2_swap_pct)
            state.own, state.own_bytes = own, allocation.own_mib * MIB
        elif state.own is None:
            if allocation.in_doubt and allocation.enforced:  # it may have been lowered
                return
            if not held.hides_request:
                state.own_bytes = max(state.found.soft or 0, (allocation.reservation_mib or 0) * MIB)
            elif held.answer and held.answer.reservation_mib:
                state.own_bytes = max(held.answer.reservation_mib * MIB, _DEFAULT_MIN_RAM_SPACE)
        if state.own_bytes:
            state.own = without_room(state.own, self._site, held.limit_pct)


def _set_steps(
    state: LimitState,
    own: OwnMemory,
    cgroup: SlurmCgroup,
    allocation: Allocation,
    environment: Optional[Mapping[str, str]],
) -> None:
    """Set the limits of the step whose task has this `environment`. With none, note each running step's limits."""
    if environment is None:  # a sidecar before this one knew them
        for files in cgroup.all_steps():
            state.steps[files] = limits_of_running_step(state.own_bytes, own, files.read())
    else:
        found = cgroup.step.read()
        if allocation.own_mib:
            size = step_size(allocation, environment, found.soft)
        elif own.each_mib:  # an earlier step told the job's request, and this one cannot tell its own
            size = state.own_bytes
        else:
            size = found.soft or state.own_bytes
        _write_step(state, cgroup.step, limits_for(size, own, found))
    extern = cgroup.step_files("step_extern")  # what pam_slurm_adopt brings into the job passes no TaskProlog
    if (found := extern.read()).hard:
        _write_step(state, extern, limits_for(state.own_bytes, own, found))


def _write_step(state: LimitState, files: LimitFiles, limits: Limits) -> None:
    files.write(limits)
    files.show(limits)
    if files not in state.steps and len(state.steps) % _STEPS_BETWEEN_SWEEPS == 0:
        state.steps = {other: wanted for other, wanted in state.steps.items() if other.directory.exists()}
    state.steps[files] = limits


@dataclass(frozen=True)
class _JobLimits(JobLimits):
    keeper: Keeper
    cgroup: SlurmCgroup

    def is_of_job(self, job_id: str) -> bool:
        return self.cgroup.is_of_job(job_id)

    def attach(self, job: Job) -> None:
        self.keeper.attach(self.cgroup, job)

    def keep(
        self, allocation: Allocation, environment: Optional[Mapping[str, str]], done: Callable[[Kept], None]
    ) -> None:
        self.keeper.keep(self.cgroup, allocation, environment, done)


def shown_limit_pct(found: Limits) -> int:
    """Return the AllowedRAMSpace that Slurm's limits show. The node's size and MinRAMSpace can make it seem lower."""
    return round(100 * found.hard / found.soft) if found.hard and found.soft else 100


def may_hide_room(site: Site, shown_pct: int) -> bool:
    """Return whether only Slurm's settings can tell if limits of `shown_pct` are an allowance or room for jobfit."""
    return site.slurm.allowance_pct is None and 100 < shown_pct < ROOM_FOR_STEPS_PCT


def without_room(own: Optional[OwnMemory], site: Site, limit_pct: int) -> Optional[OwnMemory]:
    """Return how to limit a job so that it cannot use the room that AllowedRAMSpace leaves for jobfit.

    This holds whether or not jobfit decided on the job. Left in that room, a job stalls at its request on cgroup v2,
    and takes its neighbours' memory on v1. None leaves Slurm's limits as they are.
    """
    allowed = site.slurm.allowed_pct(limit_pct)
    if allowed == limit_pct:
        return own
    return replace(own or OwnMemory(0, limit_pct=allowed), keeping=Keeping.EXACT)


def limits_of_running_step(job_size: int, own: OwnMemory, found: Limits) -> Limits:
    """Return a running step's present limits, or the whole job's if Slurm has rewritten the step's."""
    if found.hard is None or found.soft is None:
        return found
    is_ours = found.hard <= found.soft * own.limit_pct // 100 + MIB
    return found if is_ours else limits_for(job_size, own, found)


def step_size(allocation: Allocation, environment: Mapping[str, str], soft: Optional[int]) -> int:
    """Return the bytes that a step asked for on this node, or the job's where that is not known.

    It does not follow from a limit that may have been raised already, since each task of the step comes here.
    """
    whole, (own_cpus, cpus) = (allocation.own_mib or 0) * MIB, _own_and_present_cpus(allocation)
    unchanged = allocation.own_mib == allocation.reservation_mib and not allocation.first_mib and own_cpus == cpus
    if unchanged:
        return soft or whole
    asked = _STEP.fullmatch(environment.get("JOBFIT_STEP", ""))
    if asked is None or not is_step(environment):
        return whole
    size = int(asked["mib"]) * MIB
    if asked["per_cpu"]:  # for the CPUs that the step would have had
        size = size * (integer(environment, "SLURM_CPUS_ON_NODE") or allocation.cpus) * own_cpus // cpus
    return min(size, whole)


def _own_and_present_cpus(allocation: Allocation) -> tuple[int, int]:
    """Return the CPUs that the job would have had without jobfit, and those that it has. They differ only if cut."""
    tag = allocation.tag
    if tag is None:
        return 1, 1
    cpus = allocation.cpus if allocation.cpus_told and allocation.hosts == 1 else number(tag.granted.cpus)
    if not cpus:
        return 1, 1
    return max(tag.own_cpus or 0, number(tag.requested.cpus) or 0, cpus), cpus
