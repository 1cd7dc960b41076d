"""Translates between a Placement and the fields of a job description that say where the job goes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Optional

from esub.policy.matching import SETS
from esub.request import MAX_CONSTRAINT, MAX_NAME, MAX_NAMES, Placement, Request, distinct_names
from esub.routing.moves import text_of
from jobcore.records import Move
from jobcore.site.hostlist import expand_hosts
from jobcore.site.model import Site

_OPTIONS = {
    "wckey": "wckey",
    "mail": "mail_user",
    "advance_reservation": "reservation",
    "switches": "req_switch",
    "admin_comment": "admin_comment",
}
FIELDS = {
    **{"queue": "partition", "qos": "qos", "project": "account", "constraint": "features", "licences": "licenses"},
    **{"exclusive": "shared", **_OPTIONS},
}
SPELLINGS = {
    **{"queue": "--partition", "qos": "--qos", "project": "--account", "constraint": "--constraint"},
    **{"licences": "--licenses", "exclusive": "--exclusive", "wckey": "--wckey", "mail": "--mail-user"},
    **{"advance_reservation": "--reservation", "switches": "--switches", "cpus": "--cpus-per-task", "memory": "--mem"},
    **{"hosts": "--nodes", "walltime": "--time", "gpus": "--gpus", "gpu_type": "--gpus=TYPE:COUNT"},
    **{"tasks": "--ntasks", "host_list": "--nodelist"},
}
# What a job_submit.lua from an earlier release does not send, or cannot write.
UNSEEN_BY_OLD_HOOKS = frozenset({SETS, "qos", "wckey", "mail", "advance_reservation", "switches"})
_NO_SWITCHES = ("0", "4294967294")
_SHARED_UNSET = "65534"
_ALL_OF = re.compile(r"[\w.&,-]+")  # a constraint with no alternatives
_LICENCE = re.compile(r"([^:=,;]+)(?:[:=](\d{1,9}))?")


def read_placement(description: Mapping[str, str], hosts: Optional[int], site: Site) -> Placement:
    """Read where a job goes. `hosts` is its number of hosts, where that is fixed."""
    default = (site.slurm.config and site.slurm.config.default_partition) or site.default_queue
    partitions = description.get("partition") or description.get("default_partition") or default or ""
    constraint, licences = description.get("features", ""), description.get("licenses", "")
    try:
        named = expand_hosts(description.get("req_nodes", "")[:1024]) if site.server_types else []
    except ValueError:
        named = []
    options = [(key, description[field][:1024]) for key, field in _OPTIONS.items() if description.get(field)]
    return Placement(
        queues=distinct_names(partitions.split(",")),
        hosts=tuple(named) if hosts and len(named) >= hosts else (),  # Slurm may add others
        features=distinct_names(re.split("[&,]", constraint)) if _ALL_OF.fullmatch(constraint) else (),
        by_default=not description.get("partition"),
        qos=description.get("qos", "")[:MAX_NAME] or None,
        constraint=constraint[:MAX_CONSTRAINT] or None,
        licences=_licences(licences) if licences else (),
        exclusive=description.get("shared") == "0",
        options=tuple([option for option in options if option[0] != "switches" or option[1] not in _NO_SWITCHES]),
        fixed=_fixed(description),
    )


def _licences(text: str) -> tuple[tuple[str, int], ...]:
    found = _LICENCE.findall(text[:MAX_CONSTRAINT].replace("|", ","))[:MAX_NAMES]
    return tuple([(name, int(count or 1)) for name, count in found])


def _fixed(description: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    fixed = []
    licences = description.get("licenses", "")
    if "|" in licences or len(licences) > MAX_CONSTRAINT or licences.count(",") >= MAX_NAMES:
        fixed.append(("licences", "they are alternatives, or too many"))
    if len(description.get("features", "")) > MAX_CONSTRAINT:
        fixed.append(("constraint", "it is too long"))
    if len(description.get("admin_comment", "")) > 1024 or description.get("admin_comment", "").startswith("{"):
        fixed.append(("admin_comment", "it is JSON, or too long"))
    return tuple(fixed)


def modifications(placed: Request, moves: tuple[Move, ...]) -> dict[str, str]:
    """Return the fields of the job description that these moves change."""
    changes = {FIELDS[move.field]: text_of(placed, move.field) or "" for move in moves}
    if "shared" in changes:
        changes["shared"] = "0" if placed.placement.exclusive else _SHARED_UNSET
    return changes
