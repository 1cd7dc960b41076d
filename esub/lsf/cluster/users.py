"""Reads how many slots each user may have, since LSF refuses a job that asks for more."""

from __future__ import annotations

from esub.lsf.cluster.listings import EVERYTHING, parse_groups, rows
from jobcore.site.bounds import Bound, Per
from jobcore.site.cluster import ANY_USER, UserBounds


def parse_users(busers: str, bugroup: str) -> tuple[UserBounds, ...]:
    """Return the lowest MAX_JOBS that holds for each user, from `busers all` and `bugroup -r -w`. Raises ValueError."""
    groups = parse_groups(bugroup)
    own: dict[str, list[Bound]] = {}
    of_groups: dict[str, list[Bound]] = {}
    for row in rows(busers, "USER/GROUP"):
        name, slots = row["USER/GROUP"].rstrip("/"), row.get("MAX", "-")
        bounds = [Bound(f"MAX_JOBS of {name}", "cpus", Per.WRITTEN, most=int(slots))] if slots.isdecimal() else []
        if name in groups:
            for member in groups[name]:
                of_groups.setdefault(member, []).extend(bounds)
        else:
            own[ANY_USER if name == "default" else name] = bounds
    of_everybody, by_default = of_groups.pop(EVERYTHING, []), own.get(ANY_USER, [])

    def lowest(user: str) -> UserBounds:
        bounds = [*own.get(user, by_default), *of_groups.get(user, []), *of_everybody]
        return UserBounds(user, tuple(sorted(bounds, key=lambda bound: bound.most or 0)[:1]))

    others = lowest(ANY_USER)
    named = (lowest(user) for user in sorted({*own, *of_groups}))
    return (others, *(each for each in named if _slots(each) != _slots(others)))


def _slots(user: UserBounds) -> list[object]:
    return [bound.most for bound in user.bounds]
