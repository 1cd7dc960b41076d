"""Finds where a job may land and which of the scheduler's limits hold for it, and checks amounts against them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Optional

from esub.request import Placement, Request
from jobcore.resources import UNLIMITED, WORDS, Resources, describe, number
from jobcore.site.accounts import Accounts, NotKnown
from jobcore.site.bounds import BILLING, Bound, HostKind, Per
from jobcore.site.cluster import Cluster, KnownQueue, Starter
from jobcore.site.model import DEFAULT_SERVER_TYPE, Site
from jobcore.units import ceil_div, round_up

_NO_QUEUE = KnownQueue("")
_PER_WORDS = {Per.HOST: " on each host", Per.CPU: " for each CPU", Per.MINUTES: " times minutes"}


class QueueBound(NamedTuple):
    """A bound, with the queue whose defaults and weights it is measured by."""

    bound: Bound
    queue: KnownQueue = _NO_QUEUE


@dataclass(frozen=True)
class JobBounds:
    """The limits of every queue in which a job may run, and the hosts on which it may land."""

    bounds: tuple[QueueBound, ...] = ()
    hosts: tuple[HostKind, ...] = ()
    unread: Optional[str] = None  # why the limits are not all known
    selects_hosts: bool = False  # whether the hook keeps a lowered job off small hosts, so that no floor has to
    queues: tuple[KnownQueue, ...] = ()  # its queues, and its application profile
    starters: frozenset[Starter] = frozenset()  # those that may start it

    @property
    def default_walltime_s(self) -> Optional[int]:
        """Return the shortest walltime that any of its queues gives a job that names none."""
        return min(filter(None, (queue.default_walltime_s for queue in self.queues)), default=None)

    def breach(self, request: Request, amounts: Resources) -> Optional[str]:
        """Return the first limit that the job would break with these amounts, as a sentence, or None."""
        for bound, queue in self.bounds:
            if text := self._breach_of(bound, queue, request, amounts):
                return text
        return None

    def _breach_of(self, bound: Bound, queue: KnownQueue, request: Request, amounts: Resources) -> Optional[str]:
        if bound.most is not None and bound.field == "walltime_s" and amounts.walltime_s is UNLIMITED:
            return f"its walltime is unlimited, and so above {bound.name}"
        amount = self._measure(bound, queue, request, amounts)
        if amount is None:
            return None
        what = f"{WORDS.get(bound.field, bound.field)}{_PER_WORDS.get(bound.per, '')}"
        field = "" if bound.per is Per.MINUTES else bound.field
        # Within the margin, the scheduler has the last word on a number that is left as it was typed.
        is_as_typed = bound.margin and amount == self._measure(bound, queue, request, request.resources)
        if bound.most is not None and amount > bound.most + (bound.margin if is_as_typed else 0):
            return f"{bound.name} allows at most {describe(field, bound.most)} as its {what}"
        if bound.least is not None and amount < bound.least:
            return f"{bound.name} takes at least {describe(field, bound.least)} as its {what}"
        if bound.sizes and amount not in bound.sizes:
            return f"{bound.name} does not list {amount} as its {what}"
        return None

    def _measure(self, bound: Bound, queue: KnownQueue, request: Request, amounts: Resources) -> Optional[int]:
        """Return the number that the scheduler compares with the bound, or None if the job gives none."""
        if bound.field == BILLING:
            total: Optional[int] = self._billing(queue, request, amounts)
        elif bound.field == "reservation_mib":
            total = self.total_mib(request, amounts)
        else:
            total = number(getattr(amounts, bound.field))
        if total is None:
            return None
        if bound.most is not None and bound.per is not Per.CPU:
            total = self._in_whole_cores(total, bound.field, request, amounts)
        if bound.per is Per.MINUTES:
            seconds = number(amounts.walltime_s) or queue.default_walltime_s
            return total * ceil_div(seconds, 60) if seconds else None
        return ceil_div(total, parts_of(bound, request, amounts))

    def total_mib(self, request: Request, amounts: Resources) -> Optional[int]:
        """Return the job's whole reservation. Where its hosts are open, that is on the fewest that hold its CPUs."""
        if on_each := number(amounts.host_reservation_mib):
            largest = max((host.cpus or 0 for host in self.hosts), default=0)
            needed = ceil_div(number(amounts.cpus) or 1, largest) if largest else 1
            return on_each * max(request.notation.least_hosts, needed)
        return number(amounts.reservation_mib)

    def _in_whole_cores(self, total: int, field: str, request: Request, amounts: Resources) -> int:
        """Return the total once the job's CPUs are rounded up to whole cores, which a maximum is checked against."""
        cpus = number(amounts.cpus)
        follows_cpus = field == "cpus" or (field == "reservation_mib" and request.notation.reservation.per == "cpus")
        if not (cpus and follows_cpus):
            return total
        threads = max((host.threads_per_core for host in self.hosts), default=1)
        return ceil_div(total * round_up(cpus, threads), cpus)

    def _billing(self, queue: KnownQueue, request: Request, amounts: Resources) -> int:
        weights, gpus = queue.billing, number(amounts.gpus) or 0
        typed = [weight for name, weight in weights.gpu_types if name in request.gpu_types or not request.gpu_types]
        on_hosts = [
            weights.cpu * (number(amounts.cpus) or 0),
            weights.mib * (self.total_mib(request, amounts) or 0),
            weights.host * least_hosts(request, amounts),
            weights.gpu * gpus,
            max(typed, default=0.0) * gpus,
        ]
        licences = dict(weights.licences)
        for_licences = sum(licences.get(name.lower(), 0.0) * count for name, count in request.placement.licences)
        return int((max(on_hosts) if weights.takes_largest else sum(on_hosts)) + for_licences)


NO_BOUNDS = JobBounds()


def least_hosts(request: Request, amounts: Resources) -> int:
    """Return the job's number of hosts, or the fewest that it allows where that is open."""
    return number(amounts.hosts) or request.notation.least_hosts


def parts_of(bound: Bound, request: Request, amounts: Resources) -> int:
    """Return the number by which a job's total is divided before it is compared with the bound."""
    if bound.per is Per.HOST:
        return least_hosts(request, amounts)
    if bound.per is Per.CPU:
        return number(amounts.cpus) or 1
    if bound.per is Per.WRITTEN and bound.field == "cpus":
        return request.notation.cpu_step
    if bound.per is Per.WRITTEN:
        basis = request.notation.reservation if bound.field == "reservation_mib" else request.notation.limit
        if basis:
            return basis.parts(amounts) or 1
    return 1


def bounds_of(request: Request, site: Site) -> JobBounds:
    """Return the limits that hold for the job: the ranges in site.yaml, and all that its scheduler has told."""
    cluster = site.cluster(request.scheduler)
    if cluster is None and not site.queues:
        return NO_BOUNDS
    stated = tuple(_stated_ranges(request, site))
    if cluster is None:
        return JobBounds(stated)
    if cluster.unread and not cluster.for_past_jobs:
        return JobBounds(stated, unread=cluster.unread.reason)
    try:
        queues = _named_queues(request.placement.queues, cluster)
        profiles = _profiles(request, cluster)
        told = tuple(_told_bounds(request, queues, profiles, cluster))
    except NotKnown as error:
        return JobBounds(stated, unread=str(error))
    return JobBounds(
        stated + told,
        _possible_hosts(request, queues),
        selects_hosts=cluster.selects_hosts,
        queues=(*queues, *profiles),
        starters=frozenset() if cluster.for_past_jobs else _starters(queues, profiles),
    )


def _starters(queues: list[KnownQueue], profiles: list[KnownQueue]) -> frozenset[Starter]:
    """Return the starter of each of the job's queues, or its profile's, which takes their place."""
    own = [profile for profile in profiles if profile.starter is not Starter.NONE]
    return frozenset(each.starter for each in own or queues if each.starter)


def _stated_ranges(request: Request, site: Site) -> Iterator[QueueBound]:
    for queue in site.queues:
        if queue.name in request.placement.queues:
            least, most = queue.min_reservation_mib or None, queue.max_reservation_mib or None
            yield QueueBound(Bound(f"the range of {queue.name}", "reservation_mib", least=least, most=most))


def _named_queues(names: Iterable[str], cluster: Cluster) -> list[KnownQueue]:
    """Return the queues of these names. Raises NotKnown if one is missing."""
    known = cluster.queues_by_name
    missing = [name for name in names if name not in known]
    if missing and not cluster.for_past_jobs:
        raise NotKnown(f"jobfit has not read the limits of queue {missing[0]}")
    return [known[name] for name in names if name in known]


def _profiles(request: Request, cluster: Cluster) -> list[KnownQueue]:
    """Return the job's application profile, if it has one. Raises NotKnown if that is missing."""
    name = dict(request.placement.options).get("app")
    profile = cluster.application(name)
    if name and not profile and not cluster.for_past_jobs:
        raise NotKnown(f"jobfit has not read the limits of application {name}")
    return [profile] if profile else []


def _told_bounds(
    request: Request, queues: list[KnownQueue], profiles: list[KnownQueue], cluster: Cluster
) -> Iterator[QueueBound]:
    if not queues and not cluster.for_past_jobs:
        raise NotKnown("jobfit does not know in which queue it lands")
    for queue in (*queues, *profiles):
        if queue.unread:
            raise NotKnown(queue.unread.reason)
        yield from (QueueBound(bound, queue) for bound in queue.bounds)
    if request.user:
        yield from map(QueueBound, cluster.bounds_of_user(request.user))
    if cluster.accounts is None:
        return
    for queue in queues:
        try:
            yield from [QueueBound(bound, queue) for bound in _account_bounds(request, queue, cluster.accounts)]
        except NotKnown:
            if not cluster.for_past_jobs:
                raise


def _account_bounds(request: Request, queue: KnownQueue, accounts: Accounts) -> Iterator[Bound]:
    memberships = accounts.memberships(request.user, request.project or request.default_project, queue.name)
    if request.user and not memberships:
        raise NotKnown("jobfit has not read the limits of its association")
    if not memberships:  # a past job, whose user is left out
        yield from accounts.bounds(None, request.placement.qos, queue.qos)
    for membership in memberships:
        yield from accounts.bounds(membership, request.placement.qos, queue.qos)


def _possible_hosts(request: Request, queues: list[KnownQueue]) -> tuple[HostKind, ...]:
    """Return the queues' hosts, without any that lack a feature or the GPUs that the job needs."""
    hosts = [host for queue in queues for host in queue.hosts]
    features, needs_gpus = set(request.placement.features), bool(number(request.resources.gpus))
    suitable = [host for host in hosts if features.issubset(host.features) and (host.has_gpus or not needs_gpus)]
    return tuple(suitable or hosts)


def possible_server_types(site: Site, placement: Placement) -> tuple[str, ...]:
    """Return the server types that the job's queues, hosts and features allow. There is always at least one."""
    if not site.server_types:
        return (DEFAULT_SERVER_TYPE,)
    named = {site.server_type_of(host) for host in placement.hosts}
    if DEFAULT_SERVER_TYPE in named:  # perhaps a host group, which could hold anything
        named.clear()
    wanted = {name for name in placement.features if any(name in kind.features for kind in site.server_types)}
    possible = tuple(
        kind.name
        for kind in site.server_types
        if (not named or kind.name in named)
        and wanted.issubset(kind.features)
        and (not kind.queues or not placement.queues or any(queue in kind.queues for queue in placement.queues))
    )
    return possible or (next((kind.name for kind in site.server_types if not kind.hosts), DEFAULT_SERVER_TYPE),)
