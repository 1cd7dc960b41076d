"""Slurm's QOSs and associations, and which of their limits hold for a job."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Optional

from jobcore.site.bounds import Bound, Per

_FALLBACK_QOS = "normal"


class NotKnown(Exception):
    """jobfit has not read the job's QOS or association. The text says which."""


@dataclass(frozen=True)
class Limit:
    """A bound, with the name of its setting. A QOS's setting overrides the same one of an association."""

    setting: str
    bound: Bound

    @property
    def is_shared(self) -> bool:
        """Whether the limit also holds for the sum of several jobs' CPUs, memory or billing."""
        return "TRES" in self.setting and not self.setting.endswith(("PerJob", "PerNode"))


@dataclass(frozen=True)
class Qos:
    """A quality of service, with its limits on one job."""

    name: str
    limits: tuple[Limit, ...] = ()
    overrides_partition: bool = False  # Flags=OverPartQOS
    is_relative: bool = False  # Flags=Relative: its limits are percentages
    limit_factor: Optional[float] = None  # multiplies the association's limits


@dataclass(frozen=True)
class Association:
    """An account, or with `user` that user's membership of it. It has the Max limits that it inherits."""

    account: str
    user: str = ""
    partition: str = ""
    parent: str = ""  # the account above an account
    default_qos: str = ""
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True)
class Accounts:
    """All the QOSs and associations of a Slurm that enforces limits. Names are in lower case."""

    qos: tuple[Qos, ...] = ()
    associations: tuple[Association, ...] = ()
    is_safe: bool = False  # AccountingStorageEnforce=safe, under which no limit ends a job that has started

    @functools.cached_property
    def _qos_by_name(self) -> dict[str, Qos]:
        return {each.name: each for each in self.qos}

    @functools.cached_property
    def _by_user(self) -> dict[str, list[Association]]:
        found: dict[str, list[Association]] = {}
        for each in self.associations:
            found.setdefault(each.user, []).append(each)
        return found

    @functools.cached_property
    def _accounts(self) -> dict[str, Association]:
        return {each.account: each for each in self._by_user.get("", ())}

    def memberships(self, user: str, account: Optional[str], partition: str) -> list[Association]:
        """Return the associations under which the job may run: with no account, one for each of the user's."""
        found: dict[str, Association] = {}
        for each in self._by_user.get(user.lower(), ()) if user else ():
            if account and each.account != account.lower():
                continue
            if each.partition == partition.lower() or (not each.partition and each.account not in found):
                found[each.account] = each
        return list(found.values())

    def bounds(
        self, membership: Optional[Association], qos: Optional[str], partition_qos: Optional[str]
    ) -> list[Bound]:
        """Return the bounds of a job under one association, for each QOS that it lists. Raises NotKnown."""
        names = qos or (membership and membership.default_qos) or _FALLBACK_QOS
        bounds: list[Bound] = []
        for name in names.split(","):
            ranked = [self._qos_named(name)]
            if partition_qos:
                ranked.insert(1 if ranked[0].overrides_partition else 0, self._qos_named(partition_qos))
            bounds += self._in_force(ranked, membership)
        return [bound for bound in bounds if not (bound.cuts_short and self.is_safe)]

    def _qos_named(self, name: str) -> Qos:
        qos = self._qos_by_name.get(name.lower())
        if qos is None:
            raise NotKnown(f"jobfit has not read the limits of QOS {name}")
        if qos.is_relative:
            raise NotKnown(f"the limits of QOS {qos.name} are relative, which jobfit cannot read")
        return qos

    def _in_force(self, ranked: list[Qos], membership: Optional[Association]) -> Iterator[Bound]:
        """Yield each limit of the first QOS that sets it, and else of the association and the accounts above it."""
        taken: set[tuple[str, str]] = set()
        for qos in ranked:
            yield from _not_overridden(qos.limits, taken)
            taken.update((each.setting, each.bound.field) for each in qos.limits)
        factor = next((qos.limit_factor for qos in ranked if qos.limit_factor), None)
        for bound in _not_overridden(self._limits_up_from(membership) if membership else (), taken):
            if factor and bound.most and bound.per is Per.JOB and bound.field != "walltime_s":
                yield replace(bound, most=int(bound.most * factor))
            else:
                yield bound

    def _limits_up_from(self, membership: Association) -> Iterator[Limit]:
        """Yield the association's own limits, and the group limits of every account above it."""
        yield from membership.limits
        name, seen = membership.account, set()
        while name and name not in seen:
            seen.add(name)
            account = self._accounts.get(name)
            if account is None:
                raise NotKnown(f"jobfit has not read the limits of account {name}")
            yield from (each for each in account.limits if each.setting.startswith("Grp"))
            name = account.parent


def _not_overridden(limits: Iterable[Limit], taken: set[tuple[str, str]]) -> list[Bound]:
    return [each.bound for each in limits if (each.setting, each.bound.field) not in taken]
