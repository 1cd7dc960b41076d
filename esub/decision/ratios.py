"""The site's ratios: CPUs for each GPU, and memory for each CPU."""

from __future__ import annotations

from typing import Optional

from esub.decision.caps import at_stake
from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from esub.policy.model import Reservation
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, number
from jobcore.units import ceil_div, format_mib, round_up


def cpus_for_gpus(rewrite: Rewrite, rules: MergedRules) -> None:
    """Raise the CPUs of a job that has too few for its GPUs. Its GPUs never follow its CPUs."""
    each, cpus = rules.actions.cpus_per_gpu, number(rewrite.now.cpus)
    if not isinstance(each, int) or rewrite.now.gpus is ABSENT:
        return
    rule, reason = rules.source["cpus_per_gpu"].name, f"{each} CPUs for each GPU"
    gpus = number(at_stake(rewrite.now, rewrite.request.notation, "gpus"))
    if gpus is None or cpus is None:
        rewrite.notes.append(f'rule "{rule}" applies no ratio: the job has no single total of CPUs')
    elif cpus < gpus * each and rewrite.request.notation.cpus_per_gpu:
        rewrite.record("cpus", gpus * each, rule, reason)
        rewrite.refit_memory(rule)
    elif cpus < gpus * each:
        rewrite.set("cpus", gpus * each, rule, reason)


def memory_for_cpus(rewrite: Rewrite, rules: MergedRules, stated_mib: Optional[int]) -> None:
    """Raise CPUs or memory, whichever is short, to the site's ratio."""
    mib_per_cpu, cpus, memory = rules.actions.memory_per_cpu_mib, number(rewrite.now.cpus), rewrite.now.memory_mib
    if not isinstance(mib_per_cpu, int):
        return
    rule, reason = rules.source["memory_per_cpu_mib"].name, f"{format_mib(mib_per_cpu)} for each CPU"
    stripped = rules.actions.reservation == Reservation.STRIP and rewrite.request.traits.reservation_is_optional
    if cpus is None or rewrite.now.reservation_mib in (UNKNOWN, UNLIMITED):
        rewrite.notes.append(f'rule "{rule}" applies no ratio: the job has no single total of CPUs or memory')
        return
    basis, need = rewrite.request.notation.reservation, (stated_mib if stripped else memory) or 0
    if need > basis.fit(cpus * mib_per_cpu, rewrite.now):
        wanted = round_up(ceil_div(need, mib_per_cpu), rewrite.request.notation.cpu_step)
        if not rewrite.set("cpus", wanted, rule, reason):
            return
        cpus = wanted
    if not stripped:
        rewrite.set("reservation_mib", cpus * mib_per_cpu, rule, reason)
