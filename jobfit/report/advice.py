"""Works out the request that a user should give each kind of job next time, and writes it in the user's terms.

Memory is the largest demand plus at least 25%, and on each node enough for the busiest. A safe request stays unless a
quarter of it can go. After a kill for memory, the advice is only a size to try. On LSF its -R stands for the memory in
the job's own `rusage`.

The rest needs three good runs. CPUs are those that `cpus: predicted` would give, for one task on one host that uses no
GPU. GPUs go if every run kept them under 1% busy. The walltime is twice the longest run, if none ran out of time and
that frees a quarter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Optional

from esub.scheduler import registry
from jobcache.learning import r_predict
from jobcache.learning.cpus import USUAL_BUDGETS
from jobcache.learning.margin import with_margin
from jobcache.learning.r_predict import Estimate
from jobcore.records import DecisionRecord, Run
from jobcore.resources import Amount, Notation, Resources, number
from jobcore.schedulers.traits import LSF, SLURM
from jobcore.site.model import Site
from jobcore.units import ceil_div, round_up
from jobfit.report.tallied import Tallied
from jobfit.report.totals import Totals, has

# A request is also a ceiling, so it gets more room than a learned reservation, which a job may pass.
_MEMORY_ROOM, _TIME_ROOM = 1.25, 2.0
_WORTH_CHANGING = 0.75
_TIME_STEP_S = 600
IDLE_GPU_PCT = 1.0


@dataclass(frozen=True)
class _Kind:
    """The runs of one signature."""

    run: Run  # the latest, with its decision
    decision: DecisionRecord
    jobs: int
    peak_mib: float  # of a run on several hosts: the busiest one's, times their number
    killed_at: float  # the end of its latest run that was killed for memory
    good_at: float  # the start of its latest run that was seen to end well
    longest_s: float
    ran_out_of_time: bool
    has_gpus: bool
    gpu_util_pct: Optional[float]  # the mean over the GPU-hours that were measured
    most_gpu_util_pct: Optional[float]  # of any run; None unless all were measured

    @property
    def need_is_unknown(self) -> bool:
        """Whether a run was killed for memory, and no later run shows how much it would have gone on to take."""
        return self.killed_at > self.good_at

    @property
    def leaves_gpus_idle(self) -> bool:
        """Whether enough runs, of which some ended well, show that it does not use the GPUs that it holds."""
        is_idle = self.most_gpu_util_pct is not None and self.most_gpu_util_pct < IDLE_GPU_PCT
        return is_idle and self.good_at > 0 and self.jobs >= r_predict.MIN_RUNS


# A run that failed, or was seen only in part, still shows that its kind can take this much.
_OF_A_KIND = {
    "jobs": "count(*)",
    "peak_mib": "max(need_mib)",
    "killed_at": f"max(ended * {has('lacked_memory')})",
    "good_at": f"max(started * {has('good')})",
    "longest_s": "max(ran_s)",
    "ran_out_of_time": f"max({has('out_of_time')})",
    "has_gpus": f"max({has('gpus')})",
    "gpu_util_pct": "100 * total(used_gpu_hours) / total(measured_gpu_hours)",
    "most_gpu_util_pct": "CASE WHEN count(gpu_util_pct) = count(*) THEN max(gpu_util_pct) END",
}


def advise(site: Site, totals: Totals, tallied: Tallied, uid: int) -> list[dict[str, Any]]:
    """Return a user's advice: first for the kinds that ask for too little, then for those that ask for most in all."""
    columns, rows = ", ".join(f"{value} AS {name}" for name, value in _OF_A_KIND.items()), []
    for found in totals.runs(f"signature, {columns}", has("advisable"), "GROUP BY 1 ORDER BY total(asked_mib_s) DESC"):
        if not (found["peak_mib"] and (found["good_at"] or found["killed_at"])):
            continue
        where = f"signature = :kind AND {has('advisable')}"
        order = f"ORDER BY ended DESC, serial LIMIT {r_predict.HISTORY}"
        latest = totals.runs("serial, need_mib", where, order, kind=found.pop("signature"))
        run, decision = tallied.history(uid, latest[0]["serial"])
        samples = tallied.samples(uid, [row["serial"] for row in latest])
        samples = [sample._replace(demand_mib=row["need_mib"]) for sample, row in zip(samples, latest)]
        estimate = r_predict.estimate_from(run.server_type, sorted(samples, key=lambda sample: sample.ended))
        if decision:
            rows.append(_advice(site, _Kind(run, decision, **found), estimate))
    return sorted(rows, key=lambda row: not row["needs_more"])


def _advice(site: Site, kind: _Kind, estimate: Estimate) -> dict[str, Any]:
    decision = kind.decision
    asked, notation = decision.requested, decision.notation or Notation()
    # CPUs cost little beside the GPUs that too few of them would starve.
    cpus = asked.cpus if kind.has_gpus and not kind.leaves_gpus_idle else _cpus(asked, notation, estimate)
    wanted = replace(asked, cpus=cpus, walltime_s=_walltime_s(kind, estimate))
    mib = _memory_mib(kind, estimate)
    wanted = replace(wanted, reservation_mib=notation.reservation.fit(mib, wanted))
    is_right = (wanted.cpus, mib, wanted.walltime_s) == (asked.cpus, asked.memory_mib, asked.walltime_s)
    if engine := _engine_of(decision):
        options = _engine_settings(engine, decision, wanted)
    else:
        options = " ".join(registry.get(decision.scheduler).spell_request(site, asked, wanted, notation))
    return {
        "signature": decision.signature,
        "label": decision.label,
        "last_job": kind.run.listed_id,
        "jobs": kind.jobs,
        "demand_mib": kind.peak_mib,
        "demand_is_lower_bound": kind.need_is_unknown,
        "hosts": (number(asked.hosts) or 1) if notation.reservation.per == "host" else 1,
        "longest_s": kind.longest_s,
        "requested": asked.to_json(),
        "asked_mib": asked.memory_mib,
        "advised": (asked if is_right else wanted).to_json(),
        "options": None if is_right else options,
        "engine": engine,
        "needs_more": mib > (asked.memory_mib or math.inf),
        "gpu_util_pct": kind.gpu_util_pct,
        "leave_out": _GPU_OPTIONS.get(engine or decision.scheduler, "its GPUs") if kind.leaves_gpus_idle else None,
    }


def _memory_mib(kind: _Kind, estimate: Estimate) -> int:
    """Return the memory to ask for. That stays the same if the request has been safe and is near enough."""
    asked_mib = kind.decision.requested.memory_mib or 0
    learned = with_margin(kind.peak_mib, max(estimate.runs, 1))
    mib = math.ceil(max(learned, estimate.predict_mib or 0, estimate.needed_mib or 0, _MEMORY_ROOM * kind.peak_mib))
    if kind.need_is_unknown:
        mib = max(mib, asked_mib)
    is_safe = asked_mib >= mib or (estimate.verdict != r_predict.HIGH_RISK and asked_mib > kind.peak_mib)
    if is_safe and mib > _WORTH_CHANGING * asked_mib:
        return asked_mib
    return round_up(mib, 10 ** max(len(str(mib)) - 2, 1))


def _cpus(asked: Resources, notation: Notation, estimate: Estimate) -> Amount:
    """Return the CPUs to ask for. As with `cpus: predicted`, only one task with a stated number gets fewer."""
    cpus, need = number(asked.cpus), estimate.cpu_need
    is_free = (
        notation.cpu_step == 1
        and notation.cpus_stated
        and not notation.why_fixed("cpus")
        and number(asked.hosts) in (1, None)
    )
    if not (cpus and need and is_free) or estimate.runs < r_predict.MIN_RUNS:
        return asked.cpus
    return min(cpus, need.fewest(*USUAL_BUDGETS))


def _walltime_s(kind: _Kind, estimate: Estimate) -> Amount:
    asked_s = kind.decision.requested.walltime_s
    if (
        not isinstance(asked_s, int)
        or kind.ran_out_of_time
        or kind.need_is_unknown
        or estimate.runs < r_predict.MIN_RUNS
    ):
        return asked_s
    seconds = round_up(math.ceil(_TIME_ROOM * kind.longest_s) or 1, _TIME_STEP_S)
    return seconds if seconds < _WORTH_CHANGING * asked_s else asked_s


class _Terms(NamedTuple):
    """A workflow engine's settings, as templates. A template is empty where the engine has no usual setting."""

    cpus: str
    mib: str
    minutes: str
    mib_per_cpu: str = ""
    separator: str = ", "


_GPU_OPTIONS = {
    SLURM.name: "--gpus or --gres=gpu",
    LSF.name: "-gpu",
    "snakemake": "the resource gpu or gres",
    "nextflow": "accelerator, or the GPUs in clusterOptions",
}
_TERMS = {
    "snakemake": _Terms("threads={}", "mem_mb={}", "runtime={}", "mem_mb_per_cpu={}"),
    "nextflow": _Terms("cpus = {}", "memory = '{} MB'", "time = '{}m'", separator="; "),
    "cromwell": _Terms("cpu: {}", 'memory: "{} MiB"', ""),
    "toil": _Terms("cores={}", 'memory="{}Mi"', ""),
    "submitit": _Terms("cpus_per_task={}", 'slurm_mem="{}M"', "timeout_min={}", 'slurm_mem_per_cpu="{}M"'),
}


def _engine_of(decision: DecisionRecord) -> Optional[str]:
    """Return the workflow engine that submitted the job, or None. A step's label starts with its engine's name."""
    engine, _, step = decision.label.partition(" ")
    return engine if engine in _TERMS and (step or engine == "submitit") else None


def _engine_settings(engine: str, decision: DecisionRecord, wanted: Resources) -> str:
    """Return the engine's settings that ask for `wanted`, since its users never see the scheduler's options."""
    terms, asked, notation = _TERMS[engine], decision.requested, decision.notation or Notation()
    settings, mib = [], wanted.memory_mib or 0
    if wanted.cpus != asked.cpus:
        settings.append(terms.cpus.format(wanted.cpus))
    typed_per_cpu = notation.reservation.per == "cpus" and "memory" in (decision.given or ())
    if typed_per_cpu and terms.mib_per_cpu and decision.scheduler == SLURM.name:
        settings.append(terms.mib_per_cpu.format(notation.reservation.each(mib, wanted)))
    else:
        settings.append(terms.mib.format(ceil_div(mib, number(wanted.hosts) or 1)))
    if wanted.walltime_s != asked.walltime_s and terms.minutes and (seconds := number(wanted.walltime_s)):
        settings.append(terms.minutes.format(ceil_div(seconds, 60)))
    return terms.separator.join(settings)
