"""The site's ratios: CPUs for each GPU, and memory for each CPU."""

from __future__ import annotations

from typing import Optional

from esub.decision.caps import at_stake
from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from esub.policy.model import Reservation
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, number
from jobcore.units import ceil_div, format_mib, round_up


def cpus_for_gpus(draft: Rewrite, plan: MergedRules) -> None:
    """Raise the CPUs of a job that has too few for its GPUs. Its GPUs never follow its CPUs."""
    each, cpus = plan.actions.cpus_per_gpu, number(draft.now.cpus)
    if not isinstance(each, int) or draft.now.gpus is ABSENT:
        return
    rule, reason = plan.source["cpus_per_gpu"].name, f"{each} CPUs for each GPU"
    gpus = number(at_stake(draft.now, draft.request.form, "gpus"))
    if gpus is None or cpus is None:
        draft.notes.append(f'rule "{rule}" applies no ratio: the job has no single total of CPUs')
    elif cpus < gpus * each and draft.request.form.cpus_per_gpu:
        draft.record("cpus", gpus * each, rule, reason)
        draft.refit_memory(rule)
    elif cpus < gpus * each:
        draft.set("cpus", gpus * each, rule, reason)


def memory_for_cpus(draft: Rewrite, plan: MergedRules, stated_mib: Optional[int]) -> None:
    """Raise CPUs or memory, whichever is short, to the site's ratio."""
    mib_per_cpu, cpus, memory = plan.actions.memory_per_cpu_mib, number(draft.now.cpus), draft.now.memory_mib
    if not isinstance(mib_per_cpu, int):
        return
    rule, reason = plan.source["memory_per_cpu_mib"].name, f"{format_mib(mib_per_cpu)} for each CPU"
    stripped = plan.actions.reservation == Reservation.STRIP and draft.request.traits.reservation_is_optional
    if cpus is None or draft.now.reservation_mib in (UNKNOWN, UNLIMITED):
        draft.notes.append(f'rule "{rule}" applies no ratio: the job has no single total of CPUs or memory')
        return
    share, need = draft.request.form.reservation, (stated_mib if stripped else memory) or 0
    if need > share.fit(cpus * mib_per_cpu, draft.now):
        wanted = round_up(ceil_div(need, mib_per_cpu), draft.request.form.cpu_step)
        if not draft.set("cpus", wanted, rule, reason):
            return
        cpus = wanted
    if not stripped:
        draft.set("reservation_mib", cpus * mib_per_cpu, rule, reason)
