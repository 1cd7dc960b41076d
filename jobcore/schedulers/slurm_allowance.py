"""Tells how much of Slurm's AllowedRAMSpace is the users' allowance, and how much is room for jobfit."""

from __future__ import annotations

from jobcore.site.model import Site

ROOM_FOR_STEPS_PCT = 500  # an AllowedRAMSpace of this or more is room for jobfit, and no allowance for users


def allowed_pct(site: Site, limit_pct: int) -> int:
    """Return the share of its request that a job may use, where Slurm's limit is `limit_pct` of its reservation."""
    by_default = 100 if limit_pct >= ROOM_FOR_STEPS_PCT else limit_pct
    return min(site.slurm.allowance_pct or by_default, limit_pct)
