"""Writes the records of the steward's changes to the shared filesystem."""

from __future__ import annotations

import functools
import logging

from cachetools import TTLCache

from jobcache.shared_fs import following, ledger
from jobcache.shared_fs.following import Followed
from jobcache.shared_fs.ledger import Ledger, OptOut
from jobcore.site.paths import Places
from jobfit.steward.changes import Record

_CLOSED_NOTICE_S = 600.0
log = logging.getLogger(__name__)


class Journal:
    """Puts each kind of record in its file, and keeps the sidecars' notices in step with those of running jobs."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._closed: TTLCache[str, Followed] = TTLCache(100_000, ttl=_CLOSED_NOTICE_S)
        self._outdated_hosts: set[str] = set()

    @functools.cached_property
    def followed(self) -> dict[str, Followed]:
        """The open records of running jobs, by key."""
        records = following.read_open(self._places)
        self._outdated_hosts.update(record.host for record in records)  # the last steward may not have told them
        return {record.key: record for record in records}

    def write(self, decision_id: str, record: Record) -> None:
        """Write a record of one of this decision's jobs."""
        if isinstance(record, Ledger):
            ledger.write(self._places, decision_id, record)
        elif isinstance(record, OptOut):
            ledger.write_opt_out(self._places, decision_id, record)
        elif isinstance(record, Followed):
            self._save(record)
        else:
            self._close(record.record)

    def catch_up(self) -> None:
        """Write the notices that a crash or a failed write has left out of date."""
        for host in list(self._outdated_hosts):
            try:
                self._notify(host)
            except OSError as error:
                log.warning("%s", error)

    def _save(self, record: Followed) -> None:
        if self.followed.get(record.key) != record:
            following.save(self._places, record)
            self.followed[record.key] = record
            self._outdated_hosts.add(record.host)
            self._notify(record.host)

    def _close(self, record: Followed) -> None:
        self._save(record)
        self._closed[record.key] = record  # its host's notice keeps it a while, since the job may still run
        following.close(self._places, record)
        del self.followed[record.key]

    def _notify(self, host: str) -> None:
        records = {**self._closed, **self.followed}.values()
        following.write_notice(self._places, host, [record for record in records if record.host == host])
        self._outdated_hosts.discard(host)
