"""Looks up the names, uids and groups of users."""

from __future__ import annotations

import contextlib
import functools
import grp
import os
import pwd
from typing import Optional

from esub.request import Submitter


def submitter_of(uid: int) -> Submitter:
    """Return a user's name and groups from the name service, which may be slow. An unknown uid is its own name."""
    try:
        account = pwd.getpwuid(uid)
    except (KeyError, OverflowError):
        return Submitter(uid, str(uid))
    groups = []
    for gid in os.getgrouplist(account.pw_name, account.pw_gid):
        with contextlib.suppress(KeyError):
            groups.append(grp.getgrgid(gid).gr_name)
    return Submitter(uid, account.pw_name, tuple(groups))


@functools.lru_cache(maxsize=100_000)
def name_of(uid: int) -> str:
    """Return the user's name, asking the name service only the first time."""
    return submitter_of(uid).name


def uid_of(name: str) -> Optional[int]:
    """Return the uid of the account with this name, or None if there is none."""
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
        return None
