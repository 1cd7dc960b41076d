"""Runs bsub, bjobs, bhosts and lshosts, in the plain forms that IBM's LSF and Volclava share."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Optional

from esub.scheduler.client import Client, Host, call
from jobcache.errors import InputError, JobfitError
from jobcache.units import MIB, parse_mib, unit_bytes


class LsfClient(Client):
    def request(self, cpus: int, memory_mib: int, host: Optional[str]) -> list[str]:
        lsf = self._site.lsf
        each = memory_mib / (cpus if lsf.reserve_per == "task" else 1) / max(unit_bytes(lsf.unit[0]) // MIB, 1)
        amount = f"{math.ceil(each * 1024) / 1024:.10f}".rstrip("0").rstrip(".")
        where = ["-m", host] if host else []
        return ["bsub", *self._options, "-n", str(cpus), "-R", f"rusage[mem={amount}] span[hosts=1]", *where]

    def submit(
        self, request: Sequence[str], script: str, output: str, environment: Mapping[str, str], held: bool
    ) -> str:
        reply = call([*request, "-o", output, *["-H"] * held], script, environment)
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
