"""Applies what a site's own esubs write to a submission, and works out which fields jobfit must leave alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from esub.lsf import neighbours
from esub.lsf.syntax.parm import COMMAND, LIMIT, RES_REQ, RESET, TASK_COUNTS, WALLTIME

BEFORE, AFTER, UNSEEN = (name.decode() for name in (neighbours.BEFORE, neighbours.AFTER, neighbours.UNSEEN))
_LINE = re.compile(r'\s*(LS[BF]_SUB\w*)\s*=\s*(?:"([^"]*)"|([^\s"]+))\s*', re.A)
_NUMBERS = (LIMIT, WALLTIME, *TASK_COUNTS)
_ALL = ("reservation_mib", "limit_mib", "cpus", "hosts", "walltime_s")
# Memory may be written for each task, and an esub that sets -M may well take it from the reservation.
_HOLDS = {
    RES_REQ: ("reservation_mib", "cpus", "hosts"),
    LIMIT: ("limit_mib", "reservation_mib", "cpus"),
    WALLTIME: ("walltime_s",),
    **dict.fromkeys(TASK_COUNTS, ("cpus",)),
}
_OPTIONS = {RES_REQ: "-R", LIMIT: "-M", WALLTIME: "-W", **dict.fromkeys(TASK_COUNTS, "-n")}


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
        fixed += [(field, f"what {environment[UNSEEN][:60]} makes of it was not known in time") for field in _ALL]
    for source in (BEFORE, AFTER):
        for line in environment.get(source, "").split("\n"):
            name = line.partition("=")[0].strip()
            match = _LINE.fullmatch(line)
            if name in _HOLDS and not (match and _is_taken(name, match[2], match[3])):
                fixed += [(field, f"another esub's {_OPTIONS[name]} cannot be read") for field in _HOLDS[name]]
            elif match and name != COMMAND:  # a site's wrapper says less about a job than the user's command
                merged[name] = match[3] or match[2]
                if match[3] == RESET:
                    del merged[name]
                if source == AFTER:
                    later.add(name)
                if source == AFTER and name in _HOLDS:
                    reason = f"an esub that runs after jobfit's sets {_OPTIONS[name]}"
                    fixed += [(field, reason) for field in _HOLDS[name]]
    return Chained(merged, tuple(fixed), frozenset(later))


def _is_taken(name: str, quoted: str | None, bare: str | None) -> bool:
    """Return whether LSF accepts the value as written. It drops a number in quotes, and text without them."""
    if bare == RESET:
        return True
    if name in _NUMBERS:
        return bare is not None and bare[0].isdigit()
    return quoted is not None
