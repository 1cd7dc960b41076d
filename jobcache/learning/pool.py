"""Makes one estimate from the runs of several users, such that none of them can spoil it for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Optional

from jobcache.learning import r_predict
from jobcache.learning.cpus import USUAL_BUDGETS
from jobcache.learning.r_predict import Estimate
from jobcache.learning.samples import GOOD, Sample
from jobcore.records import SchedulerLimits

MOST_USERS = 10  # those who ran it last; each counts with the latest WINDOW runs
_OUTLIER, _FEWEST_TO_JUDGE = 2.0, 3


def estimate_of(server_type: str, runs_by_user: Iterable[Sequence[Sample]]) -> Optional[Estimate]:
    """The neediest user's estimate, so that small runs, however many, lower nothing.

    Among three users or more, one who needs over twice as much as any other is left out. Failures suspend only the
    user's own signature.
    """
    good = ([sample for sample in samples if sample.outcome == GOOD] for samples in runs_by_user)
    each = [r_predict.estimate_from(server_type, samples) for samples in good if samples]
    if not each:
        return None
    memory = _neediest(each, lambda estimate: estimate.demand_mib or 0)
    cpus = _neediest(each, lambda estimate: estimate.cpu_need.fewest(*USUAL_BUDGETS) if estimate.cpu_need else 0)
    runs = sum([estimate.runs for estimate in each])
    return Estimate(
        server_type=server_type,
        runs=runs,
        demand_mib=memory.demand_mib,
        predict_mib=memory.predict_mib or memory.early_mib,
        usual_mib=max([estimate.usual_mib or 0 for estimate in each]) or None,
        cpus=max([estimate.cpus or 0 for estimate in each]) or None,
        elapsed_s=_neediest(each, lambda estimate: estimate.elapsed_s or 0).elapsed_s,
        latest=memory.latest,
        input_mib=min([estimate.input_mib for estimate in each if estimate.input_mib is not None], default=None),
        steps=max([estimate.steps for estimate in each], key=[False, None, True].index),
        scheduler_limits=max([estimate.scheduler_limits for estimate in each], key=list(SchedulerLimits).index),
        cpu_need=cpus.cpu_need and replace(cpus.cpu_need, runs=runs, starved=0.0),
    )


def _neediest(estimates: Sequence[Estimate], need: Callable[[Estimate], float]) -> Estimate:
    ranked = sorted(estimates, key=need, reverse=True)
    return ranked[len(ranked) >= _FEWEST_TO_JUDGE and need(ranked[0]) > _OUTLIER * need(ranked[1]) > 0]
