"""Writes bsub's options and runs a user's commands, in the plain forms that IBM's LSF and Volclava share."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Optional

from esub.lsf.syntax.resreq import bare_amount, reserved_amount
from esub.scheduler.client import SCRIPT, Client, Host, NodeGroup, WholeNodes, call
from jobcore.errors import InputError, JobfitError
from jobcore.resources import ABSENT, Notation, Resources, number
from jobcore.site.model import LsfSite, Site
from jobcore.units import MIB, ceil_div, parse_mib, unit_bytes


class LsfClient(Client):
    def request(self, cpus: int, memory_mib: int, host: Optional[str]) -> list[str]:
        amount = reserved_amount(memory_mib, cpus, self._site.lsf)
        where = ["-m", host] if host else []
        return ["bsub", *self._options, "-n", str(cpus), "-R", f"rusage[mem={amount}] span[hosts=1]", *where]

    def submit(
        self, request: Sequence[str], script: str, output: str, environment: Mapping[str, str], held: bool
    ) -> str:
        reply = call([*request, "-o", output, *(["-H"] if held else [])], script, environment)
        if match := re.search(r"Job <(\d+)>", reply):
            return match[1]
        raise JobfitError(f"bsub gave no job id: {reply.strip()[-500:]}")

    def release(self, job_ids: Collection[str]) -> None:
        call(["bresume", *job_ids], fine="")

    def unfinished(self) -> set[str]:
        return set(re.findall(r"^(\d+) ", call(["bjobs", "-w"], fine="No unfinished job"), re.M))

    def host(self, name: Optional[str]) -> Host:
        rows = [row.split() for row in call(["bhosts", "-w", *filter(None, [name])]).splitlines()[1:]]
        rows = [row for row in rows if len(row) > 4 and (name or row[1] == "ok")]
        if not rows:
            raise InputError("no LSF host is open for jobs; name one from bhosts with --node")
        host, _, _, slots, *_ = min(rows, key=lambda row: int(row[4]))
        facts = dict(zip(*(row.split() for row in call(["lshosts", "-w", host]).splitlines()[:2])))
        try:
            return Host(host, parse_mib(facts["maxmem"]), int(slots if slots.isdigit() else facts["ncpus"]))
        except (KeyError, ValueError):
            raise InputError(f"LSF does not know the size of {host}; name another with --node") from None


def spell_request(site: Site, asked: Resources, wanted: Resources, notation: Notation) -> list[str]:
    """Return the bsub options that turn `asked` into `wanted`. A limit that is too high costs nothing, and stays."""
    words, unit, mib = [], site.lsf.unit, wanted.memory_mib
    if wanted.cpus != asked.cpus and (cpus := number(wanted.cpus)):
        words += ["-n", str(ceil_div(cpus, notation.cpu_step))]
    if mib:
        each, per = notation.reservation.each(mib, wanted), notation.reservation.per.replace("cpus", "task")
        is_usual = per == site.lsf.reserve_per or (per == "host" and site.lsf.reserves_on_each_host)
        scope = "" if is_usual else f"/{per}"
        words += ["-R", f'"rusage[mem={bare_amount(each, site.lsf)}{scope}]"']
    if mib and notation.limit and (limit := number(asked.limit_mib)):
        grows = limit < mib or (notation.limit.per == "cpus" and wanted.cpus != asked.cpus)
        if grows or asked.reservation_mib is ABSENT:
            words += ["-M", str(ceil_div(notation.limit.each(mib, wanted) * MIB, unit_bytes(unit[0])))]
    if wanted.walltime_s != asked.walltime_s and (seconds := number(wanted.walltime_s)):
        words += ["-W", "{}:{:02d}".format(*divmod(ceil_div(seconds, 60), 60))]
    return words


def ask_for_nodes(groups: Sequence[NodeGroup], lsf: LsfSite) -> WholeNodes:
    """Return one job with a compound requirement for these groups of whole nodes.

    A host never has all its memory free, so `select` picks hosts by size, and `rusage` reserves the need.
    """
    terms = [(group.count * group.cores, _group_requirement(group, lsf)) for group in groups]
    requirement = " + ".join(f"{slots}*{{{simple}}}" for slots, simple in terms) if len(terms) > 1 else terms[0][1]
    return WholeNodes(("bsub", "-n", str(sum(slots for slots, _ in terms)), "-R", requirement, SCRIPT))


def _group_requirement(group: NodeGroup, lsf: LsfSite) -> str:
    size, needed = bare_amount(group.memory_mib, lsf), reserved_amount(group.needed_mib, group.cores, lsf)
    return f"select[maxmem>={size}] rusage[mem={needed}] span[ptile={group.cores}]"
