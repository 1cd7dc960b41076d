"""Writes groups of whole nodes as one job with a compound resource requirement."""

from __future__ import annotations

from collections.abc import Sequence

from esub.lsf.syntax.amounts import bare_amount, reserved_amount
from esub.scheduler.whole_nodes import SCRIPT, NodeGroup, WholeNodes
from jobcore.site.model import LsfSite


def request(groups: Sequence[NodeGroup], lsf: LsfSite) -> WholeNodes:
    """A host never has all its memory free, so `select` picks hosts by size, and `rusage` reserves the need."""
    terms = [(group.count * group.cores, _simple(group, lsf)) for group in groups]
    requirement = " + ".join(f"{slots}*{{{simple}}}" for slots, simple in terms) if terms[1:] else terms[0][1]
    return WholeNodes(("bsub", "-n", str(sum(slots for slots, _ in terms)), "-R", requirement, SCRIPT))


def _simple(group: NodeGroup, lsf: LsfSite) -> str:
    size, needed = bare_amount(group.memory_mib, lsf), reserved_amount(group.needed_mib, group.cores, lsf)
    return f"select[maxmem>={size}] rusage[mem={needed}] span[ptile={group.cores}]"
