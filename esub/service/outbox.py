"""Gathers a submit service's decisions and faults, and writes them to this machine's outbox in batches."""

from __future__ import annotations

import collections

from jobcache.shared_fs import spool
from jobcore.records import DecisionRecord
from jobcore.service.faults import FaultCounter
from jobcore.site.paths import Places

MAX_UNWRITTEN = 20_000  # decisions held while the local disk refuses them


class Outbox:
    """The loop adds, and one background thread writes."""

    def __init__(self, places: Places) -> None:
        self.faults = FaultCounter(places)
        self._directory = places.outbox
        self._unwritten: collections.deque[DecisionRecord] = collections.deque()

    def add(self, record: DecisionRecord) -> None:
        if len(self._unwritten) < MAX_UNWRITTEN:
            self._unwritten.append(record)
        else:
            self.faults.count("decision-unrecorded")

    def write(self) -> None:
        """What cannot be written is kept for the next time."""
        records = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        faults = self.faults.take()
        if records or faults:
            try:
                spool.write_batch(self._directory, [*records, *faults])
            except OSError:
                self._unwritten.extendleft(reversed(records))
                for fault in faults:
                    self.faults.count(fault.kind, fault.count)
                raise
