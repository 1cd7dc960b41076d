"""Works out the request that a user should give each kind of job next time, and writes it in the user's terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Optional

from esub.decision.inputs import OPTED_OUT
from esub.scheduler import registry
from jobcache.learning import r_predict
from jobcache.learning.cpus import USUAL_BUDGETS
from jobcache.learning.margin import with_margin
from jobcache.learning.r_predict import Estimate
from jobcache.learning.samples import GOOD, KILLED, Sample, sample_of
from jobcore.records import DecisionRecord, Ending, Run
from jobcore.resources import Amount, Notation, Resources, number
from jobcore.schedulers.traits import SLURM
from jobcore.site.model import Site
from jobcore.units import ceil_div, round_up

# A request is also a ceiling, so it gets more room than a learned reservation, which a job may pass.
_MEMORY_ROOM, _TIME_ROOM = 1.25, 2.0
_WORTH_CHANGING = 0.75
_TIME_STEP_S = 600


@dataclass
class _Kind:
    """The runs of one signature."""

    run: Run  # the latest, with its decision
    decision: DecisionRecord
    samples: list[Sample] = field(default_factory=list)
    jobs: int = 0
    peak_mib: float = 0.0  # of a run on several hosts: the busiest one's, times their number
    killed_at: float = 0.0  # the end of its latest run that was killed for memory
    good_at: float = 0.0  # the start of its latest run that was seen to end well
    longest_s: float = 0.0
    asked_mib_s: float = 0.0
    ran_out_of_time: bool = False

    @property
    def need_is_unknown(self) -> bool:
        """Whether a run was killed for memory, and no later run shows how much it would have gone on to take."""
        return self.killed_at > self.good_at


class Adviser:
    """Collects one user's runs, and advises a request for each signature."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._kinds: dict[str, _Kind] = {}

    def add(self, run: Run, decision: Optional[DecisionRecord]) -> None:
        """Count a run, unless its command says too little of its needs, as a shell's does."""
        if decision is None or decision.why_no_signature not in (None, OPTED_OUT):
            return
        kind, sample = self._kinds.setdefault(decision.signature, _Kind(run, decision)), sample_of(run)
        sample = sample._replace(demand_mib=_spread_evenly_mib(run, sample))
        if run.ended > kind.run.ended:
            kind.run, kind.decision = run, decision
        kind.jobs += 1
        kind.asked_mib_s += (sample.asked_mib or 0) * sample.elapsed_s
        kind.ran_out_of_time |= run.ending is Ending.WALLTIME
        # A run that failed, or was seen only in part, still shows that its kind can take this much.
        kind.peak_mib, kind.longest_s = max(kind.peak_mib, sample.demand_mib), max(kind.longest_s, sample.elapsed_s)
        if sample.outcome == KILLED:
            kind.killed_at = max(kind.killed_at, run.ended)
        elif sample.outcome == GOOD:
            kind.good_at = max(kind.good_at, run.started)
        kind.samples.append(sample)
        if len(kind.samples) > 2 * r_predict.HISTORY:
            kind.samples = _latest(kind.samples)

    def to_json(self) -> list[dict[str, Any]]:
        """Return the advice: first for the kinds that ask for too little, then for those that ask for most in all."""
        telling = (kind for kind in self._kinds.values() if kind.peak_mib and (kind.good_at or kind.killed_at))
        kinds = sorted(telling, key=lambda kind: -kind.asked_mib_s)
        return sorted(map(self._advice, kinds), key=lambda row: not row["needs_more"])

    def _advice(self, kind: _Kind) -> dict[str, Any]:
        decision, estimate = kind.decision, r_predict.estimate_from(kind.run.server_type, _latest(kind.samples))
        asked, notation = decision.requested, decision.notation or Notation()
        wanted = replace(asked, cpus=_cpus(asked, notation, estimate), walltime_s=_walltime_s(kind, estimate))
        mib = _memory_mib(kind, estimate)
        wanted = replace(wanted, reservation_mib=notation.reservation.fit(mib, wanted))
        is_right = (wanted.cpus, mib, wanted.walltime_s) == (asked.cpus, asked.memory_mib, asked.walltime_s)
        if engine := _engine_of(decision):
            options = _engine_settings(engine, decision, wanted)
        else:
            options = " ".join(registry.get(decision.scheduler).spell_request(self._site, asked, wanted, notation))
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
        }


def _spread_evenly_mib(run: Run, sample: Sample) -> float:
    """Return what a request has to cover, given that each of a job's hosts gets the same share of it."""
    return sample.demand_mib * max(run.expected_hosts / max(len(run.hosts), 1), 1)


def _latest(samples: list[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: sample.ended)[-r_predict.HISTORY :]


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
