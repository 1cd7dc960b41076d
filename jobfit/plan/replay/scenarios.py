"""The settings under which a replay runs: those that were asked for, and the further steps that its page shows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from esub.settings import Settings
from esub.slurm.cluster import NO_TASK_PROLOG
from esub.slurm.memory_limits import ADVISED_PCT
from jobcore.schedulers.slurm_allowance import ROOM_FOR_STEPS_PCT
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import Site
from jobfit.context import SHIPPED, Context


class Scenario(NamedTuple):
    """One way to run the site."""

    policy: Path
    settings: Settings
    resize_pending: bool
    step: str = ""  # what it adds to the scenario before it


def of(context: Context, site: Site, *, resize_pending: bool) -> Scenario:
    """The context's policy on this site, once jobfit's hooks are installed there."""
    site = replace(site, clusters=tuple(replace(each, for_past_jobs=True) for each in site.clusters))
    settings, config = replace(context.settings, site=site), site.slurm.config
    if config and config.forbids_lowering == NO_TASK_PROLOG:
        settings = _with_config(settings, replace(config, forbids_lowering=None))
    return Scenario(context.sources.policy, settings, resize_pending)


def further_steps(first: Scenario) -> Iterator[Scenario]:
    """What else the site could turn on, each on top of the one before."""
    settings, config = first.settings, first.settings.site.slurm.config
    steps = ["the steward, which resizes waiting jobs"] * (not first.resize_pending)
    if config and config.constrains and config.limit_pct < ROOM_FOR_STEPS_PCT:
        settings = _with_config(settings, replace(config, limit_pct=ADVISED_PCT))
        steps.append(f"AllowedRAMSpace={ADVISED_PCT}, which lets jobs with steps be lowered")
    if steps:
        yield Scenario(first.policy, settings, True, f"With {', and '.join(steps)}")
    if not any(rule.actions.sizes_cpus for rule in settings.policy.rules):
        lean = of(Context(None, SHIPPED / "policies/lean.yaml", None), settings.site, resize_pending=True)
        yield lean._replace(step="And with the policy lean, which also sizes CPUs")


def _with_config(settings: Settings, config: SlurmConfig) -> Settings:
    return replace(settings, site=replace(settings.site, slurm=replace(settings.site.slurm, config=config)))
