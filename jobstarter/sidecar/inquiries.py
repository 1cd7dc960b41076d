"""Asks the scheduler how a job ended, where the kernel has not told the sidecar."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jobcore.records import Ending, Run
from jobcore.schedulers.traits import LOCAL
from jobcore.service.background import BackgroundCalls
from jobcore.site.model import Site
from jobstarter.allocation import Allocation
from jobstarter.schedulers import interface

_PAUSES_S = (0.5, 1, 2, 4, 8, 16, 32)  # the scheduler hears of the end only after its own clean-up
_MOST_OPEN = 256


class Inquiries:
    """Holds back each run whose ending is unknown, for about a minute at most. Its journal entry stays meanwhile."""

    def __init__(self, site: Site, background: BackgroundCalls) -> None:
        self._site, self._background = site, background
        self._open: dict[str, tuple[Run, Callable[[Run], None]]] = {}

    def settle(self, allocation: Allocation, run: Run, report: Callable[[Run], None]) -> None:
        """Call `report` with the run: at once if its ending is known, and else when the scheduler has answered."""
        can_ask = allocation.leads and allocation.traits is not LOCAL and len(self._open) < _MOST_OPEN
        if run.ending is not Ending.UNKNOWN or not can_ask:
            report(run)
            return
        self._open[run.part] = run, report
        self._background.run(partial(self._ask, allocation), partial(self._answered, run.part))

    def give_up(self) -> None:
        """Report the waiting runs as they are."""
        for part in list(self._open):
            self._answered(part, Ending.UNKNOWN)

    def _ask(self, allocation: Allocation) -> Ending:
        scheduler = interface.get(allocation.scheduler)
        ending = scheduler.ask_ending(allocation, self._site)
        for pause_s in _PAUSES_S:
            if ending is None:
                time.sleep(pause_s)
                ending = scheduler.ask_ending(allocation, self._site)
        return ending or Ending.UNKNOWN

    def _answered(self, part: str, ending: Ending) -> None:
        if part in self._open:
            run, report = self._open.pop(part)
            usage = replace(run.usage, exit_code=0) if ending is Ending.COMPLETED else run.usage
            report(replace(run, ending=ending, usage=usage))
