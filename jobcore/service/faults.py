"""Counts the times that jobfit let a job through unchanged or unmeasured.

A hook runs as the user and may have no service to tell, so it appends one byte to `faults/KIND.UID`. The count is
the file's size: the services never open a user's file. Such a count is only that user's word, so it is kept under the
user's name, and only for the kinds that a hook can know of.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from jobcore.records import Fault
from jobcore.site.paths import Places

MEANINGS = {
    "service-down": "the submit service was dead or hung: jobs got no learned value, and on Slurm no policy",
    "service-busy": "a hook waited its longest for a busy submit service; raise submit_workers in site.yaml",
    "costly-script": "jobs got the policy and no learned value, since their scripts took too much work to read",
    "invalid-hint": "jobs came with a JOBFIT_HINT that is out of bounds, which was ignored",
    "decision-unrecorded": "the local disk refused so many decisions that further ones were not recorded",
    "hook-failed": "a hook failed or passed its deadline, so jobs went through unchanged",
    "not-understood": "jobs went through with their CPUs and memory untouched; see `jobfit explain`",
    "broken-policy": "policy or site could not be read, so the last good ones were used; run `jobfit check`",
    "broken-snapshot": "a machine's mirror of what is learned could not be read, and was filled again",
    "not-slurm-user": "job_submit spoke as another user than slurm.user in site.yaml",
    "internal-error": "a bug in jobfit; the service's log has the details",
    "unmeasured": "the sidecar did not answer, so jobs ran unmeasured and with no ceiling of jobfit's",
    "not-raised": "no service raised Slurm's limits, so lowered jobs could not start; enable jobfit-limits.socket",
    "long-wait": "jobs were held for long on a node that was short of memory; the sidecar's log names them",
    "not-credited": "the scheduler refused to add lost time to jobs; run `jobfit doctor` on that node",
    "invalid-tag": "jobs came with a tag of another user, site or key, and were not used for learning",
    "damaged-batch": "the collector set spool files or bad records aside, in the shared directory under damaged/",
    "not-learned": "a signature's runs could not be learned from; the collector's log has the details",
    "clock-ahead": "records came from a machine whose clock is ahead of the collector's, and got the collector's time",
    "kill-unheard": "one user had so many jobs killed within an hour that the steward was not told of them all",
    "lost-store": "the store was empty or gone, and was rebuilt from the snapshot; `jobfit restore` has the rest",
    "damaged-page": "a page of a user's history was damaged, and was published again",
    "damaged-snapshot": "a part of the snapshot was set aside under damaged/, and all of it published again",
}
KINDS_OF_HOOKS = frozenset(
    {"service-down", "service-busy", "hook-failed", "unmeasured", "not-raised"}
    | {"broken-policy", "not-understood", "invalid-hint", "costly-script"}  # of an esub that decides alone
)
_USER = "uid "  # with a number, it stands in place of the host in what a user's hooks have counted
_NAMED_USERS = 5
_MOST_FILES = 10_000  # in one look, since any user can fill the directory
_NAME = re.compile(r"([a-z-]{1,40})\.\w{1,20}", re.A)
log = logging.getLogger(__name__)


def by_teller(faults: Iterable[Fault], name_of: Callable[[int], str]) -> dict[str, dict[str, int]]:
    """Return for each kind of fault how many each user's hooks have counted, the most first."""
    told: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for fault in faults:
        if fault.host.startswith(_USER):
            told[fault.kind][name_of(int(fault.host.removeprefix(_USER)))] += fault.count
    return {kind: dict(counts.most_common()) for kind, counts in told.items()}


def describe(kind: str, tellers: Mapping[str, Mapping[str, int]]) -> str:
    """Say what a kind of fault means, and on whose word it was counted. `tellers` is what `by_teller` returns."""
    meaning = MEANINGS.get(kind, "unknown")
    users = [f"{name} ({count})" for name, count in tellers.get(kind, {}).items()]
    if not users:
        return meaning
    more = " and others" if len(users) > _NAMED_USERS else ""
    return f"{meaning}; on the word of {', '.join(users[:_NAMED_USERS])}{more}"


def told_by_hooks(places: Places, *, remove: bool = False) -> list[Fault]:
    """Return the counts that this machine's hooks have left, by user and kind."""
    counts: collections.Counter[tuple[int, str]] = collections.Counter()
    with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(places.faults) as entries:
        for entry in itertools.islice(entries, _MOST_FILES):
            with contextlib.suppress(OSError):
                status, name = entry.stat(follow_symlinks=False), _NAME.fullmatch(entry.name)
                if remove:  # all else too, which would stand in the way of other users' counts
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(entry.path)
                if name and name[1] in KINDS_OF_HOOKS and _is_a_count(status):
                    counts[status.st_uid, name[1]] += status.st_size
    return [Fault(time.time(), f"{_USER}{uid}", kind, count) for (uid, kind), count in counts.items() if count]


def _is_a_count(status: os.stat_result) -> bool:
    """Return whether a hook can have written the file: byte by byte, so with no holes, and under one name."""
    most_bytes = min(512 * status.st_blocks + 4096, 1 << 24)
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_size <= most_bytes


class FaultCounter:
    """Counts a service's own faults, and gathers the counts that this machine's hooks have left."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def count(self, kind: str, times: int = 1) -> None:
        with self._lock:
            self._counts[kind] += times

    def take(self) -> list[Fault]:
        """Return and log the faults that have been counted since the last call."""
        with self._lock:
            counts, self._counts = self._counts, collections.Counter()
        faults = [Fault.here(kind, count) for kind, count in counts.items()]
        faults += told_by_hooks(self._places, remove=True)
        for fault in faults:
            meaning = MEANINGS.get(fault.kind, "unknown")
            log.warning("fault %s, %d times, says %s: %s", fault.kind, fault.count, fault.host, meaning)
        return faults
