"""Writes a request in a workflow engine's own terms, since its users never see the scheduler's options."""

from __future__ import annotations

from typing import NamedTuple, Optional

from jobcore.notation import Notation
from jobcore.records import DecisionRecord
from jobcore.resources import Resources, number
from jobcore.schedulers.traits import SLURM
from jobcore.units import ceil_div


class _Terms(NamedTuple):
    """An engine's settings, as templates. An empty one is for what the engine has no usual setting for."""

    cpus: str
    mib: str
    minutes: str
    mib_per_cpu: str = ""
    separator: str = ", "


_TERMS = {
    "snakemake": _Terms("threads={}", "mem_mb={}", "runtime={}", "mem_mb_per_cpu={}"),
    "nextflow": _Terms("cpus = {}", "memory = '{} MB'", "time = '{}m'", separator="; "),
    "cromwell": _Terms("cpu: {}", 'memory: "{} MiB"', ""),
    "toil": _Terms("cores={}", 'memory="{}Mi"', ""),
    "submitit": _Terms("cpus_per_task={}", 'slurm_mem="{}M"', "timeout_min={}", 'slurm_mem_per_cpu="{}M"'),
}


def engine_of(decision: DecisionRecord) -> Optional[str]:
    """Return the engine that submitted the job. A step's label is its engine's name, and then its own."""
    engine, _, step = decision.label.partition(" ")
    return engine if engine in _TERMS and (step or engine == "submitit") else None


def spell(engine: str, decision: DecisionRecord, wanted: Resources) -> str:
    """Return the engine's settings that ask for `wanted`: its memory, and whatever else is to change."""
    terms, asked, form = _TERMS[engine], decision.requested, decision.notation or Notation()
    settings, mib = [], wanted.memory_mib or 0
    if wanted.cpus != asked.cpus:
        settings.append(terms.cpus.format(wanted.cpus))
    typed_per_cpu = form.reservation.per == "cpus" and "memory" in (decision.given or ())
    if typed_per_cpu and terms.mib_per_cpu and decision.scheduler == SLURM.name:
        settings.append(terms.mib_per_cpu.format(form.reservation.each(mib, wanted)))
    else:
        settings.append(terms.mib.format(ceil_div(mib, number(wanted.hosts) or 1)))
    if wanted.walltime_s != asked.walltime_s and terms.minutes and (seconds := number(wanted.walltime_s)):
        settings.append(terms.minutes.format(ceil_div(seconds, 60)))
    return terms.separator.join(settings)
