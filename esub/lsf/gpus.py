"""Reads and changes the GPUs that a job asks for, with -gpu or in its rusage."""

from __future__ import annotations

import re
from typing import NamedTuple, Optional

from esub.lsf.syntax.resreq import replace_group
from esub.request import distinct_names

_IN_OPTION = re.compile(r"(?<![\w.])num\s*=\s*(?P<count>\d{1,9})(?:\s*/\s*(?P<per>task|host))?", re.I)
_IN_RUSAGE = re.compile(
    r"(?<![\w.])ngpus_(?:physical|shared|excl_p|excl_t)\s*=\s*(?P<count>\d{1,9})(?:\.0*)?(?:/(?P<per>task|host|job))?"
)
_MODEL = re.compile(r"(?<![\w.])gmodel\s*=\s*([\w.]+)")  # what follows a hyphen or # is the size of its memory


class Gpus(NamedTuple):
    """A request for GPUs as it is written, before it is multiplied by hosts or tasks."""

    each: int
    per: str  # job, host or task
    types: tuple[str, ...]
    alternatives: bool = False


def read_gpus(option: Optional[str], requirement: str, reserve_per: str) -> Optional[Gpus]:
    """Return a job's GPUs, or None. `option` is the text of -gpu, which by default means one for each host."""
    if option is None and "ngpus_" not in requirement:
        return None
    types = distinct_names(_MODEL.findall(f"{option or ''} {requirement}"))
    found = list(_IN_OPTION.finditer(option or "")) or list(_IN_RUSAGE.finditer(requirement))
    default = reserve_per if reserve_per == "task" or (found and found[0].re is _IN_RUSAGE) else "host"
    if not found:
        return None if option is None else Gpus(1, default, types)
    most = max(found, key=lambda entry: int(entry["count"]))
    gpus = Gpus(int(most["count"]), (most["per"] or default).lower(), types, len(found) > 1 or "{" in requirement)
    return gpus if gpus.each else None


def in_rusage(option: Optional[str], requirement: str) -> bool:
    """Return whether the number of GPUs is in the requirement, and not in -gpu."""
    return not _IN_OPTION.search(option or "") and bool(_IN_RUSAGE.search(requirement))


def requirement_with(requirement: str, each: int) -> str:
    return _IN_RUSAGE.sub(lambda entry: replace_group(entry, "count", str(each)), requirement)


def option_with(option: str, each: int) -> str:
    if _IN_OPTION.search(option):
        return _IN_OPTION.sub(lambda entry: replace_group(entry, "count", str(each)), option)
    return ":".join(filter(None, [f"num={each}", option.strip("- ")]))
