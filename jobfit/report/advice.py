"""The request that a user should give each kind of job next time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Optional

from esub.decision.eligibility import OPTED_OUT
from esub.scheduler import registry
from jobcache.learning import r_predict
from jobcache.learning.cpus import USUAL_BUDGETS
from jobcache.learning.r_predict import Estimate
from jobcache.learning.samples import GOOD, KILLED, Sample, sample_of
from jobcore.notation import Notation
from jobcore.records import DecisionRecord, Ending, Run
from jobcore.resources import Amount, Resources, number
from jobcore.site.model import Site
from jobcore.units import round_up
from jobfit.report import engines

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
    good_at: float = 0.0  # and the start of its latest that was seen to end well
    longest_s: float = 0.0
    asked_mib_s: float = 0.0
    ran_out_of_time: bool = False

    @property
    def need_is_unknown(self) -> bool:
        """Whether it was killed for memory, and no later run shows how much it would have gone on to take."""
        return self.killed_at > self.good_at


class Adviser:
    """Give it one user's runs with `add`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._kinds: dict[str, _Kind] = {}

    def add(self, run: Run, decision: Optional[DecisionRecord]) -> None:
        """A job whose command says too little of its needs, such as a shell, gets no advice."""
        if decision is None or decision.barrier not in (None, OPTED_OUT):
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
        """First the kinds that ask for too little, and then those that ask for most in all."""
        telling = (kind for kind in self._kinds.values() if kind.peak_mib and (kind.good_at or kind.killed_at))
        kinds = sorted(telling, key=lambda kind: -kind.asked_mib_s)
        return sorted(map(self._advice, kinds), key=lambda row: not row["needs_more"])

    def _advice(self, kind: _Kind) -> dict[str, Any]:
        decision, estimate = kind.decision, r_predict.estimate_from(kind.run.server_type, _latest(kind.samples))
        asked, form = decision.requested, decision.notation or Notation()
        wanted = replace(asked, cpus=_cpus(asked, form, estimate), walltime_s=_walltime_s(kind, estimate))
        mib = _memory_mib(kind, estimate)
        wanted = replace(wanted, reservation_mib=form.reservation.fit(mib, wanted))
        is_right = (wanted.cpus, mib, wanted.walltime_s) == (asked.cpus, asked.memory_mib, asked.walltime_s)
        if engine := engines.engine_of(decision):
            options = engines.spell(engine, decision, wanted)
        else:
            options = " ".join(registry.get(decision.scheduler).spell_request(self._site, asked, wanted, form))
        return {
            "signature": decision.signature,
            "label": decision.label,
            "last_job": kind.run.listed_id,
            "jobs": kind.jobs,
            "demand_mib": kind.peak_mib,
            "demand_is_lower_bound": kind.need_is_unknown,
            "hosts": (number(asked.hosts) or 1) if form.reservation.per == "host" else 1,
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
    """What it asked for, if that is near enough and has been safe."""
    asked_mib = kind.decision.requested.memory_mib or 0
    learned = r_predict.with_margin(kind.peak_mib, max(estimate.runs, 1))
    mib = math.ceil(max(learned, estimate.predict_mib or 0, estimate.needed_mib or 0, _MEMORY_ROOM * kind.peak_mib))
    if kind.need_is_unknown:
        mib = max(mib, asked_mib)
    is_safe = asked_mib >= mib or (estimate.verdict != r_predict.HIGH_RISK and asked_mib > kind.peak_mib)
    if is_safe and mib > _WORTH_CHANGING * asked_mib:
        return asked_mib
    return round_up(mib, 10 ** max(len(str(mib)) - 2, 1))


def _cpus(asked: Resources, notation: Notation, estimate: Estimate) -> Amount:
    """Fewer only for one task on one host, whose number the user chose, as under `cpus: predicted`."""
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
