"""Translates between the esub's parameters, as a site's other esubs leave them, and the neutral request."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Optional

from esub.lsf import neighbours
from esub.lsf.placement import read_placement
from esub.lsf.syntax import resreq as grammar
from esub.lsf.syntax.parm import (
    COMMAND,
    GPU,
    HOST_LIMIT,
    LIMIT,
    RES_REQ,
    RESET,
    TASK_COUNTS,
    TIME_ESTIMATE,
    WALLTIME,
    Bare,
    Value,
    with_line_breaks,
)
from esub.request import HAS_DEADLINE, IN_ADVANCE_RESERVATION, Request, Unreadable, Work
from esub.signature.variables import EXPORTS, with_listed_wishes
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Amount, MemoryBasis, Notation, Resources, number, times
from jobcore.site.model import LsfSite, Site
from jobcore.units import MIB, ceil_div, unit_bytes

TASKS, MAX_TASKS = TASK_COUNTS[:2]
ENV_VARS = "LSF_SUB4_SUB_ENV_VARS"  # -env
DESCRIPTION = "LSB_SUB_JOB_DESCRIPTION"
DEADLINE, ADVANCE_RESERVATION = "LSB_SUB_TERM_TIME", "LSB_SUB2_USE_RSV"  # -t and -U
_IBM_TASKS = TASK_COUNTS[2:]
_AMOUNTS = (RES_REQ, LIMIT, WALLTIME, *TASK_COUNTS, HOST_LIMIT, *GPU)
_LIMIT = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)(?:([KMGTPEZ])B?)?(!?)", re.A)
_FRACTIONS_OF_UNIT = 64  # so that a reservation at a GB site is a short, exact decimal
_MAX_CACHED = 1024
_WRITTEN: dict[tuple[object, ...], dict[str, Value]] = {}
_ARRAY = re.compile(r"\[[\d,:%-]+\](%\d+)?$")

BEFORE, AFTER, UNSEEN = (name.decode() for name in (neighbours.BEFORE, neighbours.AFTER, neighbours.UNSEEN))
_MODIFY_LINE = re.compile(r'\s*(LS[BF]_SUB\w*)\s*=\s*(?:"([^"]*)"|([^\s"]+))\s*', re.A)
_NUMBERS = (LIMIT, WALLTIME, *TASK_COUNTS)
_ALL_FIELDS = ("reservation_mib", "limit_mib", "cpus", "hosts", "walltime_s")
# Memory may be written for each task, and an esub that sets -M may well take it from the reservation.
_FIELDS_HELD_BY = {
    RES_REQ: ("reservation_mib", "cpus", "hosts"),
    LIMIT: ("limit_mib", "reservation_mib", "cpus"),
    WALLTIME: ("walltime_s",),
    **dict.fromkeys(TASK_COUNTS, ("cpus",)),
}
_OPTIONS = {RES_REQ: "-R", LIMIT: "-M", WALLTIME: "-W", **dict.fromkeys(TASK_COUNTS, "-n")}


@dataclass(frozen=True)
class LsfJob:
    """A request, with what is needed to write changes back in the user's own notation."""

    request: Request
    parm: Mapping[str, str]
    resreq: grammar.ResReq
    limit_each_mib: Optional[Fraction]
    unit: str
    implied: tuple[str, ...] = ()  # the names in `parm` whose values have a queue's or a profile's defaults in them


def is_submission(parm: Mapping[str, str]) -> bool:
    """Return whether the esub is called by bsub. bmod and brestart show it only some of a job's options."""
    return not any(parm.get(name) == "Y" for name in ("LSB_SUB_MODIFY", "LSB_SUB_MODIFY_ONCE", "LSB_SUB_RESTART"))


def is_update(parm: Mapping[str, str]) -> bool:
    """Return whether the esub is called by bmod."""
    return "Y" in (parm.get("LSB_SUB_MODIFY"), parm.get("LSB_SUB_MODIFY_ONCE"))


def read_job(parm: Mapping[str, str], site: Site, cwd: str, environment: Mapping[str, str]) -> LsfJob:
    """Read the job, with the changes of the site's other esubs. Raises Unreadable."""
    chained = with_neighbours(parm, environment)
    parm = chained.parm
    resreq, limit_each, resources, notation, gpu_types, layout = _read_amounts(tuple(map(parm.get, _AMOUNTS)), site.lsf)
    if chained.fixed:
        notation = replace(notation, fixed=(*chained.fixed, *notation.fixed))
    project = parm.get("LSB_SUB_PROJECT_NAME") or environment.get("LSB_DEFAULTPROJECT")
    request = Request(
        scheduler="lsf",
        resources=resources,
        work=work_of(parm, cwd, environment),
        notation=notation,
        placement=read_placement(parm, resreq, site, environment, chained.later),
        project=project and project[:4096],
        interactive=parm.get("LSB_SUB_INTERACTIVE") == "Y",
        holds_licence=resreq.holds_licence,
        not_understood=resreq.no_total,
        keeps_request=_why_it_keeps_its_request(parm),
        has_time_estimate=TIME_ESTIMATE in parm,
        rerunnable=parm.get("LSB_SUB_RERUNNABLE") == "Y" or None,
        gpu_types=gpu_types,
        layout=layout | {"host_list"} if "LSB_SUB_HOSTS" in parm else layout,
        if_shared=(resources, notation) if parm.get("LSB_SUB_EXCLUSIVE") == "Y" else None,
    )
    return LsfJob(request, parm, resreq, limit_each, site.lsf.unit)


def with_implied(job: LsfJob, implied: Mapping[str, str], site: Site) -> LsfJob:
    """Return the job with the amounts that these parameters give it, although its user has not typed them."""
    parm, typed = {**job.parm, **implied}, job.request
    resreq, _, resources, notation, _, _ = _read_amounts(tuple(map(parm.get, _AMOUNTS)), site.lsf)
    notation = replace(
        notation,
        cpus_stated=typed.notation.cpus_stated,
        fixed=tuple(dict.fromkeys(typed.notation.fixed + notation.fixed)),
    )
    names_no_memory = typed.resources.reservation_mib is ABSENT and typed.resources.limit_mib is ABSENT
    request = replace(
        typed,
        resources=resources,
        notation=notation,
        default_memory=names_no_memory and resources.reservation_mib is not ABSENT,
        if_shared=typed.if_shared and (resources, notation),
    )
    return replace(job, request=request, parm=parm, resreq=resreq, implied=tuple(implied))


@functools.lru_cache(maxsize=_MAX_CACHED)
def _read_amounts(
    values: tuple[Optional[str], ...], lsf: LsfSite
) -> tuple[grammar.ResReq, Optional[Fraction], Resources, Notation, tuple[str, ...], frozenset[str]]:
    """Read the parameters named in _AMOUNTS. This is cached, since the jobs of a sweep all have the same."""
    parm = {name: value for name, value in zip(_AMOUNTS, values) if value is not None}
    resreq = grammar.parse_resreq(parm.get(RES_REQ, ""), grammar.bare_unit_mib(lsf.unit))
    least, most = _task_range(parm)
    tasks: Amount = most if (least or 1) == most and "{" not in resreq.text else UNKNOWN
    cpus = times(tasks, resreq.cores_per_task)
    hosts = _hosts(resreq, tasks)
    limit_each = _limit_each(parm, lsf)
    reservation_basis, limit_basis = _reservation_basis(resreq, lsf), _limit_basis(parm, resreq, lsf)

    def totals(on: Amount) -> tuple[Amount, Amount]:
        shape = Resources(cpus, hosts=on)
        reservation = _total(resreq.memory.mib if resreq.memory else None, reservation_basis, shape)
        limit = UNLIMITED if limit_each == 0 else _total(limit_each, limit_basis, shape)
        return UNKNOWN if resreq.no_total else reservation, limit

    walltime = _count(parm, WALLTIME)
    gpus = grammar.read_gpus(_gpu_option(parm), resreq.text, lsf.reserve_per)
    all_gpus = times(gpus.each, {"job": 1, "host": hosts, "task": tasks}[gpus.per]) if gpus else ABSENT
    seconds = UNLIMITED if walltime == 0 else walltime or ABSENT
    resources = Resources(cpus, *totals(hosts), seconds, hosts, gpus=all_gpus)
    notation = Notation(
        reservation=reservation_basis,
        limit=limit_basis,
        cpu_step=resreq.cores_per_task,
        cpus_stated=least is not None,
        most_cpus=most * resreq.cores_per_task,
        least_hosts=ceil_div(least or 1, resreq.tile) if resreq.tile else 1,
        on_one_host=totals(1) if hosts is UNKNOWN else None,
        fixed=_fixed(resreq, tasks, gpus),
        gpus_each=gpus.each if gpus else 0,
        gpus_per_host=bool(gpus and gpus.per == "host"),
    )
    layout = {"tasks": least is not None, "hosts": resreq.one_host or resreq.tile or resreq.other_span}
    return resreq, limit_each, resources, notation, gpus.types if gpus else (), frozenset(filter(layout.get, layout))


def _task_range(parm: Mapping[str, str]) -> tuple[Optional[int], int]:
    """Return the least and the most tasks of -n. The least is None for a job with no -n."""
    least = _count(parm, TASKS) or _count(parm, _IBM_TASKS[0])
    return least, _count(parm, MAX_TASKS) or _count(parm, _IBM_TASKS[1]) or least or 1


def _why_it_keeps_its_request(parm: Mapping[str, str]) -> Optional[str]:
    if parm.get("LSB_SUB_EXCLUSIVE") == "Y":
        return "it asks for whole hosts"
    if parm.get("LSB_SUB_LOGIN_SHELL"):
        return "under -L it starts without its tag, so its node would not know what it asked for"
    if parm.get(DEADLINE):
        return HAS_DEADLINE
    return IN_ADVANCE_RESERVATION if parm.get(ADVANCE_RESERVATION) else None


def _gpu_option(parm: Mapping[str, str]) -> Optional[str]:
    return next((parm[name][:1024] for name in GPU if name in parm), None)


def _count(parm: Mapping[str, str], name: str) -> Optional[int]:
    if name not in parm:
        return None
    if not re.fullmatch(r"\d{1,12}", parm[name], re.A):
        raise Unreadable(f"{name} is not a number")
    return int(parm[name])


def _hosts(resreq: grammar.ResReq, tasks: Amount) -> Amount:
    if resreq.one_host or tasks == 1:
        return 1
    return ceil_div(tasks, resreq.tile) if resreq.tile and isinstance(tasks, int) else UNKNOWN


def _limit_each(parm: Mapping[str, str], lsf: LsfSite) -> Optional[Fraction]:
    if LIMIT not in parm:
        return None
    match = _LIMIT.fullmatch(parm[LIMIT])
    if match is None:
        raise Unreadable("-M is not a size that LSF takes")
    return Fraction(match[1]) * unit_bytes(match[2] or lsf.unit[0]) / MIB


def _basis(per: str, resreq: grammar.ResReq, step_mib: int) -> MemoryBasis:
    return MemoryBasis("cpus", resreq.cores_per_task, step_mib) if per == "task" else MemoryBasis(per, 1, step_mib)


def _reservation_basis(resreq: grammar.ResReq, lsf: LsfSite) -> MemoryBasis:
    memory = resreq.memory
    step = 1 if memory and memory.suffixed else max(resreq.unit_mib // _FRACTIONS_OF_UNIT, 1)
    usual = "host" if resreq.tile and lsf.reserves_on_each_host else lsf.reserve_per
    return _basis((memory and memory.per) or usual, resreq, step)


def _limit_basis(parm: Mapping[str, str], resreq: grammar.ResReq, lsf: LsfSite) -> MemoryBasis:
    per = "host" if parm.get(HOST_LIMIT) == "Y" and lsf.limit_per == "task" else lsf.limit_per
    return _basis(per, resreq, 1 if _has_suffix(parm) else resreq.unit_mib)


def _has_suffix(parm: Mapping[str, str]) -> bool:
    return parm.get(LIMIT, "").rstrip("!")[-1:].isalpha()


def _total(each_mib: Optional[Fraction], basis: MemoryBasis, shape: Resources) -> Amount:
    if not each_mib:
        return ABSENT
    parts = basis.parts(shape)
    return UNKNOWN if parts is None else ceil_div(each_mib.numerator * parts, each_mib.denominator)


def _fixed(resreq: grammar.ResReq, tasks: Amount, gpus: Optional[grammar.Gpus]) -> tuple[tuple[str, str], ...]:
    fixed = []
    if gpus and gpus.per == "task":
        fixed.append(("cpus", "its GPUs follow its tasks"))
    if gpus and (gpus.alternatives or resreq.why_fixed):
        fixed.append(("gpus", resreq.why_fixed or "it names several numbers of them"))
    if resreq.why_fixed:
        fixed += [(field, resreq.why_fixed) for field in ("reservation_mib", "cpus", "hosts")]
    if tasks is UNKNOWN:
        fixed.append(("cpus", "it asks for a range of tasks"))
    if resreq.tile or resreq.other_span:
        fixed.append(("cpus", "its span lays the tasks out over hosts"))
    if resreq.other_span or (resreq.tile and tasks is UNKNOWN):
        fixed.append(("hosts", "its span lays the tasks out over hosts"))
    return tuple(fixed)


def work_of(parm: Mapping[str, str], cwd: str, environment: Mapping[str, str]) -> Work:
    """Return what the job runs."""
    text = parm.get(COMMAND)
    if ENV_VARS in parm:
        environment = with_listed_wishes({**environment, EXPORTS: parm[ENV_VARS]})
    return Work(
        text=text and with_line_breaks(text),
        cwd=parm.get("LSB_SUB3_CWD") or cwd,
        name=_ARRAY.sub("", parm.get("LSB_SUB_JOB_NAME", "")[:4096]),
        container=" ".join(word for word in parm.get("LSB_SUB_ADDITIONAL", "")[:4096].split() if word != "jobfit"),
        environment=tuple(environment.items()),
    )


def modifications(job: LsfJob, granted: Resources) -> dict[str, Value]:
    """Return the parameters that the grant changes, for the modify file."""
    if granted is job.request.resources:
        return {}
    key = (*map(job.parm.get, _AMOUNTS), job.unit, job.request.resources, job.request.notation, granted)
    if (changes := _WRITTEN.get(key)) is None:  # the jobs of a sweep all get the same
        if len(_WRITTEN) >= _MAX_CACHED:
            _WRITTEN.clear()
        changes = _WRITTEN[key] = _modifications(job, granted)
    return dict(changes)


def _modifications(job: LsfJob, granted: Resources) -> dict[str, Value]:
    asked, notation = job.request.resources, job.request.notation
    changes: dict[str, Value] = {}
    if granted == asked:
        return changes
    tasks = (number(granted.cpus) or 1) // notation.cpu_step
    if granted.cpus != asked.cpus:
        # The least must be written before the most, or LSF makes a range of the old and the new number.
        changes.update(dict.fromkeys((TASKS, MAX_TASKS, *(n for n in _IBM_TASKS if n in job.parm)), tasks))
    text = _with_span(_requirement(job, granted), asked, granted, tasks)
    if (gpus_each := notation.written_gpus(asked, granted)) != notation.gpus_each:
        if grammar.has_gpus_in_rusage(_gpu_option(job.parm), text):
            text = grammar.with_gpus(text, gpus_each)
        else:
            name = next(name for name in GPU if name in job.parm)
            changes[name] = grammar.gpu_option_with(job.parm[name], gpus_each)
    if text != job.resreq.text:
        changes[RES_REQ] = text.replace('"', "'") or RESET
    if limit := _new_limit(job, granted):
        changes[LIMIT] = limit
    if granted.walltime_s != asked.walltime_s and isinstance(granted.walltime_s, int):
        changes[WALLTIME] = granted.walltime_s
    return changes


def _requirement(job: LsfJob, granted: Resources) -> str:
    resreq, basis, total = job.resreq, job.request.notation.reservation, granted.reservation_mib
    old_each = resreq.memory.mib if resreq.memory else None
    if resreq.no_total or total == _total(old_each, basis, granted):
        return resreq.text
    old_total = Fraction(number(job.request.resources.reservation_mib) or 0)
    if not isinstance(total, int):
        return grammar.without_memory(resreq, {old_total, old_each or old_total})
    each = basis.each(total, granted)
    # Nextflow selects on the job's total, and others on the number in rusage.
    mirrors = {old_total: total, old_each: each} if old_each else {}
    return grammar.with_memory(resreq, each, mirrors)


def _with_span(text: str, asked: Resources, granted: Resources, tasks: int) -> str:
    """Return the requirement with a span for the granted hosts, if they change or new tasks must stay on one."""
    if granted.hosts == asked.hosts and not (granted.hosts == 1 and granted.cpus != asked.cpus and tasks > 1):
        return text
    hosts = number(granted.hosts) or 1
    return grammar.with_span(text, "hosts=1" if hosts == 1 else f"ptile={math.ceil(tasks / hosts)}")


def _new_limit(job: LsfJob, granted: Resources) -> Optional[Bare]:
    """Return the value to write for -M, in the user's own unit, or None if it stays."""
    limit, basis = granted.limit_mib, job.request.notation.limit
    if limit is ABSENT and job.request.resources.limit_mib is not ABSENT:
        return RESET
    if not basis or not isinstance(limit, int) or limit == _total(job.limit_each_mib, basis, granted):
        return None
    mib = basis.each(limit, granted)
    size = f"{mib}MB" if _has_suffix(job.parm) else str(mib * MIB // unit_bytes(job.unit[0]))
    return Bare(f"{size}!" if job.parm.get(LIMIT, "").endswith("!") else size)


@dataclass(frozen=True)
class Chained:
    """A submission's options after the other esubs' changes, and the fields that jobfit must not change."""

    parm: Mapping[str, str]
    fixed: tuple[tuple[str, str], ...] = ()  # fields of Resources, each with the reason
    later: frozenset[str] = frozenset()  # the parameters that an esub after jobfit's sets


def with_neighbours(parm: Mapping[str, str], environment: Mapping[str, str]) -> Chained:
    """Merge the other esubs' changes into `parm`.

    `environment` holds what `neighbours.consult` found, under the names BEFORE, AFTER and UNSEEN.
    """
    if not environment.keys() & {BEFORE, AFTER, UNSEEN}:
        return Chained(parm)
    merged, fixed, later = dict(parm), list[tuple[str, str]](), set[str]()
    if UNSEEN in environment:
        fixed += [
            (field, f"what {environment[UNSEEN][:60]} makes of it was not known in time") for field in _ALL_FIELDS
        ]
    for source in (BEFORE, AFTER):
        for line in environment.get(source, "").split("\n"):
            name = line.partition("=")[0].strip()
            match = _MODIFY_LINE.fullmatch(line)
            if name in _FIELDS_HELD_BY and not (match and _is_taken(name, match[2], match[3])):
                fixed += [(field, f"another esub's {_OPTIONS[name]} cannot be read") for field in _FIELDS_HELD_BY[name]]
            elif match and name != COMMAND:  # a site's wrapper says less about a job than the user's command
                merged[name] = match[3] or match[2]
                if match[3] == RESET:
                    del merged[name]
                if source == AFTER:
                    later.add(name)
                if source == AFTER and name in _FIELDS_HELD_BY:
                    reason = f"an esub that runs after jobfit's sets {_OPTIONS[name]}"
                    fixed += [(field, reason) for field in _FIELDS_HELD_BY[name]]
    return Chained(merged, tuple(fixed), frozenset(later))


def _is_taken(name: str, quoted: str | None, bare: str | None) -> bool:
    """Return whether LSF accepts the value as written. It drops a number in quotes, and text without them."""
    if bare == RESET:
        return True
    if name in _NUMBERS:
        return bare is not None and bare[0].isdigit()
    return quoted is not None
