"""Reads a job's hot set with no swapping: the pages that it has touched since their referenced bits were cleared.

A huge page counts whole, and the few pages that never leave the TLB are missed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Optional

from jobcore.units import KIB, MIB
from jobstarter.kernel import procfs

MAX_WINDOWS = 10
# A window costs two walks of the page tables, and a slow first touch of every hot page. One microsecond for each
# page bounds that, so this wait holds the cost under half a percent of the job's time.
_WAIT_S_PER_PAGE = 200e-6
_WINDOW_S_PER_GIB = 2.5
_MIN_WINDOW_S, _MAX_WINDOW_S = 2.0, 60.0
_PERCENTILE = 0.8
_MAPPING = re.compile(
    rb"^[0-9a-f]+-[0-9a-f]+ ...(.) \S+ \S+ \d+ *(.*)\n(?:.*\n)*?Rss: +(\d+).*\nPss: +(\d+).*\n(?:.*\n)*?"
    rb"Referenced: +(\d+).*\nAnonymous: +(\d+)",
    re.M,
)
_SHARED_MEMORY = (b"/dev/zero", b"/dev/shm/", b"/SYSV", b"/memfd:", b"[anon_shmem")


def referenced(smaps: Iterable[bytes]) -> int:
    """Return the bytes touched, without mapped files, and with a shared page divided among its users."""
    total = 0.0
    for text in smaps:
        for sharing, path, *figures in _MAPPING.findall(text):
            resident, share, touched, anonymous = map(int, figures)
            if resident:
                shared_memory = sharing == b"s" and path.startswith(_SHARED_MEMORY)
                total += (touched if shared_memory else min(touched, anonymous)) * share / resident
    return round(total * KIB)


def read_referenced(pids: Iterable[int]) -> int:
    """Return the bytes that these processes have touched since their referenced bits were cleared."""
    return referenced(procfs.read(f"/proc/{pid}/smaps") for pid in pids)


@dataclass(frozen=True)
class Reading:
    """A hot set in bytes, and the job's age when it was read."""

    at_s: float
    hot: int


class Schedule:
    """Tells when to open a window in which a job's touched pages are counted, and keeps the readings."""

    def __init__(self, readings: Iterable[Reading] = ()) -> None:
        self.readings = list(readings)
        self._closed_s = 0.0
        self._windows = 0

    def is_due(self, age_s: float, resident: int) -> bool:
        """Return whether to open a window now.

        The waits grow with the job's age, so that a few windows cover all its phases.
        """
        wait_s = max(resident / procfs.PAGE * _WAIT_S_PER_PAGE, self._closed_s * self._windows / 4, 1.0)
        return self._windows < MAX_WINDOWS and age_s - self._closed_s >= wait_s

    @staticmethod
    def window_s(resident: int) -> float:
        """Return how long a window stays open for a job with so many resident bytes."""
        return min(max(resident / (1024 * MIB) * _WINDOW_S_PER_GIB, _MIN_WINDOW_S), _MAX_WINDOW_S)

    def close(self, age_s: float, hot: Optional[int]) -> None:
        """Record the end of a window. `hot` is its reading in bytes, or None if that cannot be trusted."""
        self._closed_s, self._windows = age_s, self._windows + 1
        if hot is not None:
            self.readings.append(Reading(age_s, hot))

    def hot(self) -> Optional[int]:
        """Return the hot set in bytes that the job stayed within for most of its time, or None with no readings.

        Each reading is weighted by the time since the one before it.
        """
        starts = [0.0, *(reading.at_s for reading in self.readings)]
        weighted = sorted((reading.hot, reading.at_s - start) for reading, start in zip(self.readings, starts))
        remaining = _PERCENTILE * starts[-1]
        for hot, weight in weighted:
            remaining -= weight
            if remaining <= 0:
                return hot
        return None
