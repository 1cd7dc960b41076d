"""Reads a bmod. Its esub sees only the options that change, so the rest comes from `bjobs -UF`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from esub.lsf import adapter, placement
from esub.lsf.syntax.parm import COMMAND, GPU, LIMIT, RES_REQ, RESET, TASK_COUNTS, WALLTIME
from esub.policy.model import GIVEN_KEYS, RANGE_KEYS
from esub.request import Request, Unreadable
from esub.routing.facts import given
from esub.scheduler.messages import Update
from jobcore.schedulers.lsf_listings import shown_limit
from jobcore.site.model import Site
from jobcore.units import unit_bytes

_END = r"(?:>(?=, [A-Z\d]|;? ?$)|$)"  # the end of the line ends a field too, so that no search starts over
_SHOWN = {
    "LSB_SUB_JOB_NAME": rf", Job Name <(.*?){_END}",
    placement.NAMES["project"]: r", Project <(?!default>)([^>]{0,512})>",
    placement.NAMES["app"]: r", Application <([^>\s]{1,512})>",
    placement.NAMES["mail"]: r", Mail <([^>\s]{1,512})>",
    placement.QUEUE: r", Status <\w{1,16}>, Queue <([^>\s]{1,512})>",
    RES_REQ: rf", Requested Resources <(.*?){_END}",
    GPU[0]: rf", Requested GPU <(.*?){_END}",
    adapter.TASKS: r", (\d{1,9}) (?:Task\(s\)|Processors Requested)",
}
_MAX_SHOWN = 128 << 10
_FLAGS = {placement.EXCLUSIVE: ", Exclusive Execution", "LSB_SUB_INTERACTIVE": ", Interactive"}
_UNSEEN = frozenset({"command", "arguments", "workdir", "pre_exec", "post_exec"})
_ALL = frozenset({*GIVEN_KEYS, *RANGE_KEYS, "name", "interactive", *_UNSEEN})


def owner_of(shown: str) -> Optional[str]:
    """Return the owner of the job that bjobs shows, or None if the job's own text forges the user field."""
    found = set(re.findall(r", User <([^>\s]{1,512})>,", shown))
    return found.pop() if len(found) == 1 else None


def read_update(parm: Mapping[str, str], shown: str, site: Site) -> Update:
    """Read a bmod. `shown` is the job as bjobs prints it; without it, rules can match only on the bmod's options."""
    new = {name: value for name, value in parm.items() if name != COMMAND}
    stated = {name: value for name, value in new.items() if value != RESET}
    alone = _request(stated, site, frozenset())
    named = frozenset({*given(alone), *(["name"] if "LSB_SUB_JOB_NAME" in stated else [])})
    if not (old := _parm_of(shown, site)):
        no_queue = replace(alone.placement, queues=() if alone.placement.by_default else alone.placement.queues)
        return Update(None, replace(alone, placement=no_queue, unseen=_ALL - named), named)
    replaced = {*new, *(TASK_COUNTS if new.keys() & set(TASK_COUNTS) else ()), *(GPU if new.keys() & set(GPU) else ())}
    merged = {**{name: value for name, value in old.items() if name not in replaced}, **stated}
    before, after = (_request(each, site, _UNSEEN - named) for each in (old, merged))
    restated = {key for key in named if _value(before, key) == _value(after, key)} if RES_REQ in new else set()
    named = (named - restated) | {*given(before)} - {*given(after)}  # such as by -Pn
    return Update(before, after, named, running=not re.search(r", Status <(PEND|PSUSP)>", shown))


def _value(request: Request, key: str) -> object:
    """Return the value of a key that -R may merely restate. For any other key, return a value that equals none."""
    gpus, place = (request.resources.gpus, request.gpu_types), request.placement
    values = {"licences": place.licences, "constraint": place.constraint, "hosts": request.resources.hosts}
    return {**values, "gpus": gpus, "gpu_type": gpus}.get(key, object())


def _request(parm: Mapping[str, str], site: Site, unseen: frozenset[str]) -> Request:
    return replace(adapter.read_job(parm, site, "", {}).request, unseen=unseen)


def _parm_of(shown: str, site: Site) -> dict[str, str]:
    """Return the parameters of a submission that would give this job. Of an array, the first element counts."""
    text = re.split(r"\n(?=Job <\d+(?:\[\d+\])?>,)", shown.strip())[0][:_MAX_SHOWN]
    parm = {name: found[1] for name, pattern in _SHOWN.items() if (found := re.search(pattern, text, re.M))}
    if placement.QUEUE not in parm:
        return {}
    parm.update({name: "Y" for name, words in _FLAGS.items() if words in text})
    if limit := shown_limit(text, "MEMLIMIT"):
        parm[LIMIT] = f"{limit[0] * unit_bytes(limit[1][0]) / unit_bytes(site.lsf.unit[0]):f}"
    if minutes := shown_limit(text, "RUNLIMIT"):
        parm[WALLTIME] = str(math.ceil(minutes[0] * 60))
    try:
        adapter.read_job(parm, site, "", {})
    except Unreadable:  # its own text imitates a field
        return {}
    return parm
