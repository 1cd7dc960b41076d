"""Counts the times that jobfit let a job through unchanged or unmeasured.

A hook runs as the user and may have no service to tell, so it appends one byte to `faults/KIND.UID`. The count is
the file's size: the services never open a user's file.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import re
import threading
import time

from jobcache.records import Fault
from jobcache.site.paths import Places

MEANINGS = {
    "service-down": "the submit service did not answer in time, so jobs got no learned value",
    "hook-failed": "a hook failed or passed its deadline, so jobs went through unchanged",
    "not-understood": "jobs went through with their CPUs and memory untouched; see `jobfit explain`",
    "broken-policy": "policy or site could not be read, so the last good ones were used; run `jobfit check`",
    "broken-snapshot": "the local copy of what is learned could not be read, and is being rebuilt",
    "not-slurm-user": "job_submit spoke as another user than slurm.user in site.yaml",
    "internal-error": "a bug in jobfit; the service's log has the details",
    "unmeasured": "the sidecar did not answer, so jobs ran unmeasured and with no ceiling of jobfit's",
    "not-raised": "no service raised Slurm's limits, so lowered jobs ran under them; enable jobfit-limits.socket",
    "invalid-tag": "jobs came with a tag of another user, site or key, and were not used for learning",
    "damaged-batch": "the collector set a spool file aside, in the shared directory under damaged/",
    "damaged-snapshot": "a part of the snapshot was set aside under damaged/, and all of it published again",
}
_NAME = re.compile(r"([a-z-]{1,40})\.\w{1,20}", re.A)
log = logging.getLogger(__name__)


def dropped_faults(places: Places, *, remove: bool = False) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(places.faults) as entries:
        for entry in entries:
            if match := _NAME.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    size = entry.stat(follow_symlinks=False).st_size
                    if remove:
                        os.unlink(entry.path)
                    counts[match[1]] += min(size, 1 << 30)
    return counts


class FaultCounter:
    """A service's own faults, and those dropped by this machine's hooks."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def count(self, kind: str) -> None:
        with self._lock:
            self._counts[kind] += 1

    def take(self) -> list[Fault]:
        with self._lock:
            counts, self._counts = self._counts, collections.Counter()
        counts += dropped_faults(self._places, remove=True)
        for kind, count in counts.items():
            log.warning("fault %s, %d times: %s", kind, count, MEANINGS.get(kind, "unknown"))
        return [Fault(time.time(), os.uname().nodename, kind, count) for kind, count in counts.items()]
