"""Reads the sizes of LSF's hosts, and finds those on which the jobs of a queue can land."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional

from esub.lsf.cluster.listings import EVERYTHING, parse_groups, parse_size, rows
from jobcore.site.bounds import HostKind

_EVERY_HOST = (EVERYTHING, "others")


@dataclass(frozen=True)
class Hosts:
    """The hosts that have slots, and the members of each host group."""

    by_name: Mapping[str, HostKind] = field(default_factory=dict)
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def kinds(
        self, words: Sequence[str], host_slots: Optional[float], processor_slots: Optional[float]
    ) -> tuple[HostKind, ...]:
        """Return each kind of host that a queue's HOSTS names, with no more slots than the queue may use there.

        `host_slots` and `processor_slots` are the queue's HJOB_LIMIT and PJOB_LIMIT.
        """
        included, excluded = set[str](), set[str]()
        for word in words or [EVERYTHING]:
            name = re.sub(r"/?(\+\d*|!)?$", "", word)  # a group ends in a slash, and may have a preference
            if name.startswith("~"):
                excluded.update(self._members(name[1:]))
            else:
                included.update(self._members(name))
        # A name that is not known, such as a host of another cluster, stands for a host of unknown size.
        kinds = dict.fromkeys(self.by_name.get(name, HostKind()) for name in sorted(included - excluded))
        return tuple(dict.fromkeys(_within(kind, host_slots, processor_slots) for kind in kinds if kind.cpus != 0))

    def _members(self, name: str) -> Sequence[str]:
        members = self.groups.get(name, [name])
        return list(self.by_name) if any(each in _EVERY_HOST for each in members) else members


def _within(kind: HostKind, host_slots: Optional[float], processor_slots: Optional[float]) -> HostKind:
    by_processors = math.ceil(processor_slots * kind.cpus) if processor_slots and kind.cpus else None
    limits = [int(slots) for slots in (kind.cpus, host_slots, by_processors) if slots]
    return replace(kind, cpus=min(limits, default=None))


def parse_hosts(lshosts: str, bhosts: str, bmgroup: str, unit_mib: int) -> Hosts:
    """Parse `lshosts -w`, `bhosts -w` and `bmgroup -r -w`. Raises ValueError."""
    facts = {row["HOST_NAME"]: row for row in rows(lshosts, "HOST_NAME")}
    by_name = {}
    for row in rows(bhosts, "HOST_NAME"):
        if row["HOST_NAME"] == "lost_and_found":  # where LSF keeps the jobs of hosts that were removed
            continue
        own = facts.get(row["HOST_NAME"], {})
        size = own.get("maxmem", "-")  # LSF does not know that of a host which is down
        slots = [int(row[column]) for column in ("MAX", "JL/U") if row.get(column, "").isdecimal()]
        features = re.findall(r"[\w.-]+", " ".join(own.get(name, "") for name in ("type", "model", "RESOURCES")))
        by_name[row["HOST_NAME"]] = HostKind(
            memory_mib=None if size == "-" else int(parse_size(size, unit_mib).mib),
            cpus=min(slots, default=None),
            features=tuple(features),
        )
    return Hosts(by_name, parse_groups(bmgroup))
