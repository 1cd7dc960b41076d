"""Reads the fault counts that hooks have left."""

from __future__ import annotations

import collections

from jobcore.service.faults import told_by_hooks
from jobcore.site.paths import Places


def dropped_faults(places: Places) -> collections.Counter[str]:
    """Return the counts that this machine's hooks have left, by kind."""
    counts: collections.Counter[str] = collections.Counter()
    for fault in told_by_hooks(places):
        counts[fault.kind] += fault.count
    return counts
