"""Writes the results of a replay as an HTML page."""

from __future__ import annotations

import collections
import heapq
import math
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from jobcore import masking
from jobfit import __version__
from jobfit.logs.asking.cluster import Cluster
from jobfit.output import views
from jobfit.plan.replay.output import described
from jobfit.plan.replay.result import Kind, Result
from jobfit.plan.replay.scenarios import Scenario
from jobfit.plan.replay.score import Price, Share, largest_first
from jobfit.report.forms import page_environment

_LISTED, _BARS, _NAMED_FILES, _MOST_WARNINGS = 6, 48, 3, 12
_NAME_CHARS = 40
_BAR_HOURS = {1: "an hour", 2: "2 hours", 6: "6 hours", 24: "a day", 168: "a week"}
_DATED_FROM_HOUR = 262_968  # the year 2000. Earlier times count from the start of some log


class Bar(NamedTuple):
    """The jobs that ended in one stretch of time."""

    start: str
    share: Share


def as_html(cluster: Cluster, runs: Sequence[tuple[Scenario, Result]], price: Price, warnings: Sequence[str]) -> str:
    """Return the page for the first of `runs`, with the others beside it. It has no script and fetches nothing."""
    environment = page_environment()
    environment.finalize = lambda value: masking.printable(value) if type(value) is str else value
    environment.filters.update(amount=amount, count="{:,}".format, node=described, time=_duration, money=price.of)
    environment.globals.update(percent=percent, counted=views.counted)
    scenario, result = runs[0]
    shares, logs = result.shares, cluster.logs
    of_logs = [f"{log.path.name}: {warning}" for log in logs for warning in log.warnings()]
    skipped = sum(
        (log.skipped for log in logs), collections.Counter({"could not be read": sum(log.bad for log in logs)})
    )
    bar_span, bars = _over_time(shares.hours)
    hurt = heapq.nlargest(3, result.kinds, key=lambda kind: kind.score.newly_undersized)
    names = [log.path.name for log in logs]
    more_files = f" and {len(names) - _NAMED_FILES} more" if len(names) > _NAMED_FILES else ""
    return environment.get_template("replay.html.j2").render(
        cluster=cluster,
        source=", ".join(names[:_NAMED_FILES]) + more_files or "jobfit's store",
        runs=runs,
        scenario=scenario,
        shares=shares,
        total=result.every,
        waits=result.waits,
        no_swap=result.no_swap,
        price=price,
        days=[_day(hour) for hour in (min(shares.hours), max(shares.hours))] if bars else None,
        bar_span=bar_span,
        bars=bars,
        users=_savers(shares.users),
        projects=_savers(shares.projects),
        kinds=[(_named(kind), kind.every) for kind in result.savers[:_LISTED] if kind.every.saved_node_hours > 0],
        hurt=[(_named(kind), kind.score.newly_undersized) for kind in hurt if kind.score.newly_undersized],
        kept=largest_first(shares.kept),
        left_out=largest_first(shares.left_out),
        skipped=(+skipped).most_common(),
        warnings=[*warnings, *of_logs[:_MOST_WARNINGS]],
        more_warnings=max(len(of_logs) - _MOST_WARNINGS, 0),
        version=__version__,
    )


def amount(value: float) -> str:
    """Format a number with three significant digits or all of its whole digits, and never an exponent."""
    decimals = min(max(2 - math.floor(math.log10(abs(value))), 0), 6) if value else 0
    return f"{value:,.{decimals}f}"


def percent(part: float, whole: float) -> str:
    """Format a share as a percentage, with enough decimals that only zero shows as 0%."""
    share = part / whole if whole else 0
    if 0 < share < 0.0001:
        return "under 0.01%"
    if 0 < abs(share) < 0.01:
        return f"{share:.2%}"
    return f"{share:.1%}" if 0 < abs(share) < 0.1 else f"{share:.0%}"


def _savers(shares: dict[str, Share]) -> list[tuple[str, Share]]:
    """Return the groups that save most, and all the others as one. Return none if the log names no group."""
    saving = (name for name, share in shares.items() if share.saved_node_hours > 0)
    leading = heapq.nlargest(_LISTED, saving, key=lambda name: (shares[name].saved_node_hours, name))
    if not (leading and any(shares)):
        return []
    others, rest = shares.keys() - leading, Share()
    for share in map(shares.__getitem__, others):
        rest.add(share.requested_node_hours, share.node_hours, share.jobs)
    named = [(name or "(none)", shares[name]) for name in leading]
    return [*named, (f"{len(others):,} more", rest)] if others else named


def _named(kind: Kind) -> str:
    """Return a signature's name cut to its end, where steps of a workflow and jobs in directories differ."""
    name = kind.name.rpartition(":")[2] if re.fullmatch(r"\w+(?::\w+)+", kind.name) else kind.name
    name = name if len(name) <= _NAME_CHARS else f"…{name[-_NAME_CHARS:]}"
    return f"{name} ({kind.user})" if kind.user else name


def _duration(seconds: float) -> str:
    """Format a mean wait in minutes or hours."""
    return f"{amount(seconds / 3600)} hours" if seconds >= 7200 else f"{seconds / 60:.0f} minutes"


def _day(hour: int) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(hour * 3600))


def _over_time(hours: dict[int, Share]) -> tuple[str, list[Bar]]:
    """Return the time that a bar stands for, and the bars. There are no bars if the jobs have no dates."""
    if not hours or min(hours) < _DATED_FROM_HOUR:
        return "", []
    first, span = min(hours), max(hours) - min(hours) + 1
    weeks = math.ceil(span / _BARS / 168)
    width = next((width for width in _BAR_HOURS if span <= width * _BARS), weeks * 168)
    bars = [
        Bar(views.when(hour * 3600)[: 16 if width < 24 else 10], Share()) for hour in range(first, first + span, width)
    ]
    for hour, share in hours.items():
        bars[(hour - first) // width].share.add(share.requested_node_hours, share.node_hours, share.jobs)
    return _BAR_HOURS.get(width, f"{weeks} weeks"), bars
