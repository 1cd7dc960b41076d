"""What the node has lent to a job, and what the job has lost by it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Optional

_STILL_S = 5.0  # longer than the kernel makes a braked or fenced job pause between two pages


@dataclass
class Loan:
    """A job's state under the modules of `lending`. Its journal entry holds this, so a field is never renamed."""

    started: bool = True  # its first command may run
    grant: int = 0  # the bytes that the holding rule lets it take for now
    fence: Optional[int] = None  # the memory.high that backs that up
    is_firm: bool = False  # time cannot be added to it, so it must never wait
    waiting_since: Optional[float] = None  # by the monotonic clock
    waited_s: float = 0.0  # the length of its waits that are over
    highest: int = 0  # its bytes during the present hold
    grew_at: float = 0.0  # when that last rose, by the monotonic clock
    signal_limit: int = 0  # the bytes up to which it may run during this hold, to act on a signal
    braked: bool = False
    is_told: bool = False  # of a wait
    is_reported: bool = False  # the present wait is, as a long one
    was_sent_back: bool = False  # or that was tried
    own_cpus: tuple[int, ...] = ()  # where its scheduler binds it
    borrowed_cpus: tuple[int, ...] = ()
    shared_s: float = 0.0  # lost to sharing CPUs
    credited_s: float = 0.0

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for memory, before its first command or after."""
        return self.waiting_since is not None

    @property
    def is_held(self) -> bool:
        """Whether it was stopped after its first command had started."""
        return self.started and self.is_waiting

    @property
    def has_stopped(self) -> bool:
        """Whether it is held and has not grown for a while. A job in one long system call grows on at first."""
        return self.is_held and time.monotonic() - self.grew_at > _STILL_S

    @property
    def wait_s(self) -> float:
        """The length of the present wait."""
        return 0.0 if self.waiting_since is None else time.monotonic() - self.waiting_since

    @property
    def held_s(self) -> float:
        """The length of all its waits."""
        return self.waited_s + self.wait_s

    def begin_wait(self, use: int) -> None:
        self.waiting_since = self.grew_at = time.monotonic()
        self.highest, self.signal_limit = use, 0

    def notice_use(self, use: int) -> None:
        """Take in the bytes that a held job has now."""
        if use > self.highest:
            self.highest, self.grew_at = use, time.monotonic()

    def end_wait(self) -> float:
        """End the present wait, and return its length."""
        wait_s = self.wait_s
        self.waited_s += wait_s
        self.waiting_since, self.braked, self.is_reported = None, False, False
        return wait_s
