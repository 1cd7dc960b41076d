"""Names and groups of the users who submit."""

from __future__ import annotations

import contextlib
import functools
import grp
import os
import pwd

from esub.request import Submitter


def submitter_of(uid: int) -> Submitter:
    """Ask the name service, which may be slow. A uid with no account is named by its number."""
    try:
        account = pwd.getpwuid(uid)
    except (KeyError, OverflowError):
        return Submitter(uid, str(uid))
    groups = []
    for gid in os.getgrouplist(account.pw_name, account.pw_gid):
        with contextlib.suppress(KeyError):
            groups.append(grp.getgrgid(gid).gr_name)
    return Submitter(uid, account.pw_name, tuple(groups))


@functools.lru_cache(maxsize=4096)
def name_of(uid: int) -> str:
    """Return the user's name, which is remembered."""
    return submitter_of(uid).name
