"""How Slurm's cgroup limits follow a job's reservation, and so whether a lowered job is safe from them."""

from __future__ import annotations

from typing import Optional

from esub.scheduler.interface import Allowance, MemoryLimits, Unprotected
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.records import Kept, SchedulerLimits, TypeReport
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import Site
from jobcore.tag import Keeping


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


class SlurmMemoryLimits(MemoryLimits):
    def allowance(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[Allowance]:
        config = _constraints(site, knowledge)
        if config is None:
            return None
        limit_pct = site.slurm.allowed_pct(config.limit_pct)
        keeping = Keeping.EXACT if limit_pct < config.limit_pct else Keeping.RAISE
        return Allowance(limit_pct, config.swap_pct or 0, keeping, limit_pct if config.swap_includes_limit else 0)

    def why_unprotected(
        self,
        site: Site,
        knowledge: Optional[Knowledge],
        server_type: str,
        estimate: Optional[Estimate],
        report: Optional[TypeReport],
    ) -> Optional[Unprotected]:
        config = site.slurm.config
        if config and config.forbids_lowering:
            return Unprotected(config.forbids_lowering, Kept.OTHER)
        if estimate and estimate.scheduler_limits is SchedulerLimits.FIXED:
            return Unprotected(f"the sidecar cannot raise Slurm's limits on server type {server_type}")
        # Where Slurm would kill the job, a report is not enough: only a run shows that TaskProlog calls the sidecar.
        if estimate is None and (_constraints(site, knowledge) or (config and report is None)):
            return Unprotected(f"no sidecar has measured it on server type {server_type}, so none may be there")
        return None

    def why_no_swap(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[str]:
        config = _constraints(site, knowledge)
        limits_swap = config is not None and config.swap_pct is not None
        return "Slurm limits its swap (ConstrainSwapSpace)" if limits_swap else None

    def kill_wait_s(self, site: Site) -> Optional[int]:
        return site.slurm.config.kill_wait_s if site.slurm.config else None
