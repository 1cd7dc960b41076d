"""Decides who may see and change whose history."""

from __future__ import annotations

import functools
import os
import pwd
import threading
from typing import Optional

from cachetools import TTLCache, cached

from esub.request import Submitter
from esub.scheduler import registry
from esub.submitters import submitter_of
from jobcore.errors import JobfitError
from jobcore.site.model import Site
from jobcore.site.paths import Places

_BELIEVED_S = 60


class Refused(JobfitError):
    """The caller may not see or change that user's history."""


class Caller:
    """The user at the other end of a query. The name service and the scheduler are asked only if it matters."""

    def __init__(self, uid: int, places: Places, site: Site) -> None:
        self.uid, self._site = uid, site
        self.is_admin = uid in (0, places.state.stat().st_uid)

    @functools.cached_property
    def sees_all_jobs(self) -> bool:
        """Return whether the caller may run `why` and `report` for every user."""
        if self.is_admin:
            return True
        user = submitter_of(self.uid)
        return _is_in(user, self._site.helpdesk_group) or _runs_a_scheduler(self._site, user)

    def require_sight_of(self, uid: int) -> None:
        if uid != self.uid and not self.sees_all_jobs:
            group = self._site.helpdesk_group
            helpdesk = f"the group {group}" if group else "a `helpdesk_group` in site.yaml"
            raise Refused(
                "another user's jobs are shown only to root, the jobfit account, the scheduler's administrators"
                f" and {helpdesk}"
            )

    def require_control_of(self, uid: int) -> None:
        if uid != self.uid and not self.is_admin:
            raise Refused("only root and the jobfit account may see or change another user's history")


def _is_in(user: Submitter, group: Optional[str]) -> bool:
    if group is None or not group.isdecimal():
        return group in user.groups
    try:
        return int(group) in os.getgrouplist(user.name, pwd.getpwuid(user.uid).pw_gid)
    except KeyError:
        return False


@cached(TTLCache(1024, _BELIEVED_S), key=lambda site, user: user, lock=threading.Lock())
def _runs_a_scheduler(site: Site, user: Submitter) -> bool:
    return any(each.is_here(site) and each.is_administrator(site, user) for each in registry.every().values())
