"""Decides in whose name the steward updates a Slurm job, so that QOS and association limits stay in force.

Slurm marks a memory or time limit that an operator sets as ADMIN_SET_LIMIT, and no longer checks it against those
limits (`_update_job` in job_mgr.c, 22.05 to 26.05). `scontrol --uid` makes the update the owner's, which leaves no
mark, but only root, SlurmUser and an account with AdminLevel=Administrator may use it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from esub.slurm.cluster import enforces_limits, parse_settings
from jobcore.errors import JobfitError


@dataclass(frozen=True)
class Authority:
    """What Slurm lets the account `uid` do. Its administrators are among its operators."""

    uid: int
    limits_enforced: bool
    administrators: frozenset[int]
    operators: frozenset[int]

    @property
    def can_act_as_owner(self) -> bool:
        return self.uid in self.administrators

    def lifts_limits(self, uid: int) -> bool:
        """Return whether an update in this user's name would free a job from limits that the site enforces."""
        return self.limits_enforced and uid in self.operators

    def require(self) -> None:
        """Raise unless this account can update jobs without lifting their limits."""
        if not self.can_act_as_owner and self.lifts_limits(self.uid):
            raise JobfitError(
                f"uid {self.uid} is only a Slurm operator, so its updates would free jobs from their QOS and"
                " association limits. Use root, or run: sacctmgr modify user jobfit set adminlevel=administrator"
            )


def parse_authority(uid: int, configuration: str, users: str) -> Authority:
    """Parse the output of `scontrol show config` and of `scontrol show assoc_mgr flags=users`."""
    slurm_user = re.findall(r"^SlurmUser *= .*\((\d+)\)", configuration, re.M)
    levels = re.findall(r"^UserName=\S*\((\d+)\) .* AdminLevel=(Operator|Administrator)$", users, re.M)
    administrators = {0, *map(int, slurm_user), *(int(who) for who, level in levels if level == "Administrator")}
    return Authority(
        uid=uid,
        limits_enforced=enforces_limits(parse_settings(configuration)),
        administrators=frozenset(administrators),
        operators=frozenset({*administrators, *(int(who) for who, _ in levels)}),
    )


def ask_authority(uid: int, scontrol: Callable[..., str]) -> Authority:
    """Ask slurmctld what `uid` may do. It knows the admin levels even while slurmdbd is down."""
    configuration = scontrol("show", "config")
    has_database = "accounting_storage/slurmdbd" in configuration
    users = scontrol("show", "assoc_mgr", "flags=users") if has_database else ""
    return parse_authority(uid, configuration, users)
