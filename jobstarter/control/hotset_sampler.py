"""Opens and closes the jobs' hot-set windows. The walks of page tables happen outside the sidecar's loop."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from jobcore.service.background import BackgroundCalls
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.measure import hotset

_MAX_SWAPPING = 0.05  # of demand; a page that was touched and then pushed out would be missed


@dataclass
class _Window:
    demand: int
    swapped: int
    frozen_s: float
    closes: float = math.inf
    pids: tuple[int, ...] = ()


class HotSampler:
    """Measures the hot sets of the jobs whose tags ask for it."""

    def __init__(self, background: BackgroundCalls) -> None:
        self._background = background
        self._windows: weakref.WeakKeyDictionary[Job, _Window] = weakref.WeakKeyDictionary()

    def advance(self, job: Job) -> None:
        """Open or close the job's window if that is due. Call it after each sample of the job's memory."""
        if not (job.allocation.tag and job.allocation.tag.sample_hot) or job.capped:
            return
        window = self._windows.get(job)
        if window is None:
            if not job.frozen_since and job.hot.is_due(job.age_s, job.meter.resident):
                window = self._windows[job] = _Window(job.meter.current, job.meter.swapped, job.frozen_s)
                self._background.run(partial(clear, list(job.counters.processes)), partial(self._opened, job, window))
        elif time.monotonic() >= window.closes:
            window.closes = math.inf
            # A process that is new since the window opened has had all its pages touched within it.
            reading = partial(hotset.read_referenced, list(job.counters.processes))
            self._background.run(reading, partial(self._closed, job, window))
        else:
            job.next_sample = min(job.next_sample, window.closes)

    def _opened(self, job: Job, window: _Window, pids: list[int]) -> None:
        window.pids, window.closes = tuple(pids), time.monotonic() + job.hot.window_s(job.meter.resident)

    def _closed(self, job: Job, window: _Window, touched: int) -> None:
        del self._windows[job]
        meter = job.meter
        calm = job.frozen_s == window.frozen_s and abs(meter.swapped - window.swapped) <= _MAX_SWAPPING * meter.current
        # Memory that was only just allocated has been touched once, which does not make it hot.
        hot = max(touched - max(meter.current - window.demand, 0), 0)
        job.hot.close(job.age_s, hot if calm and window.pids and touched else None)


def clear(pids: Iterable[int]) -> list[int]:
    """Clear the referenced bits of the processes' pages, and return the pids for which that worked."""
    cleared = []
    for pid in pids:
        with contextlib.suppress(OSError):
            procfs.write(f"/proc/{pid}/clear_refs", 1)
            cleared.append(pid)
    return cleared
