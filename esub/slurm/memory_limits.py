"""How Slurm's cgroup limits follow a job's reservation, and so how far that can be lowered."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Optional

from esub.scheduler.interface import Allowance, Floor, MemoryLimits
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.records import Kept, SchedulerLimits
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import Site
from jobcore.tag import Keeping
from jobcore.units import ceil_div

ADVISED_PCT = 1000


def _constraints(site: Site, knowledge: Optional[Knowledge]) -> Optional[SlurmConfig]:
    """Return Slurm's settings if it limits memory, else None.

    slurmctld shows only its own cgroup.conf, which the nodes need not share. So limits that a sidecar has seen count
    whatever it says.
    """
    config = site.slurm.config
    if config and config.constrains:
        return config
    estimates = knowledge.estimates if knowledge else ()
    seen = any(estimate.scheduler_limits is not SchedulerLimits.NONE for estimate in estimates)
    return SlurmConfig() if seen or (site.slurm.constrain_ram and not config) else None


def _floor_until_measured(
    site: Site, estimates: Mapping[str, Optional[Estimate]], own_mib: int, *, starts_steps: bool
) -> Optional[Floor]:
    """Keep a job with steps at its request until a sidecar has shown whether the nodes limit its memory."""
    config = site.slurm.config
    if starts_steps and config and config.nodes_may_constrain and None in estimates.values():
        reason = "it starts steps, and no sidecar has measured it to show whether the nodes limit memory"
        return Floor(own_mib, reason, Kept.NO_SIDECAR)
    return None


class SlurmMemoryLimits(MemoryLimits):
    def allowance(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[Allowance]:
        config = _constraints(site, knowledge)
        if config is None:
            return None
        limit_pct = site.slurm.allowed_pct(config.limit_pct)
        keeping = Keeping.EXACT if limit_pct < config.limit_pct else Keeping.RAISE
        return Allowance(limit_pct, config.swap_pct or 0, keeping, limit_pct if config.swap_includes_limit else 0)

    def floor(
        self,
        site: Site,
        knowledge: Optional[Knowledge],
        estimates: Mapping[str, Optional[Estimate]],
        own_mib: int,
        *,
        starts_steps: bool,
    ) -> Optional[Floor]:
        if site.slurm.config and site.slurm.config.forbids_lowering:
            return Floor(own_mib, site.slurm.config.forbids_lowering)
        config = _constraints(site, knowledge)
        if config is None:
            return _floor_until_measured(site, estimates, own_mib, starts_steps=starts_steps)
        steps = "it starts steps" if starts_steps else None
        for name, estimate in estimates.items():
            if estimate is None:
                reason = f"no sidecar has measured it on server type {name}, so none may be there to raise its limits"
                return Floor(own_mib, reason, Kept.NO_SIDECAR)
            if estimate.scheduler_limits is SchedulerLimits.FIXED:
                return Floor(own_mib, f"the sidecar cannot raise Slurm's limits on server type {name}", Kept.NO_SIDECAR)
            if estimate.steps is not False:
                steps = steps or ("its earlier runs started steps" if estimate.steps else "it may start steps")
        if steps is None:
            return None
        # At each new step Slurm sets the job's limit from its reservation again, and what lies above that is killed.
        swap_pct = config.swap_pct or 0
        mib = ceil_div(own_mib * (site.slurm.allowed_pct(config.limit_pct) + swap_pct), config.limit_pct + swap_pct)
        reason = f"{steps}, and at each Slurm limits it to {config.limit_pct}% of its reservation (AllowedRAMSpace)"
        return Floor(mib, reason, Kept.STEPS)

    def why_no_swap(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[str]:
        config = _constraints(site, knowledge)
        limits_swap = config is not None and config.swap_pct is not None
        return "Slurm limits its swap (ConstrainSwapSpace)" if limits_swap else None

    def kill_wait_s(self, site: Site) -> Optional[int]:
        return site.slurm.config.kill_wait_s if site.slurm.config else None
