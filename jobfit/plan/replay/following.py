"""Takes past jobs through the steward's rounds while they run, with only what had been measured by each round."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Optional

from esub.decision.running import Bounds, Held, next_reservation
from jobcache.learning.phases import after_peak_mib, use_of
from jobcache.learning.samples import Sample
from jobfit.plan.replay.deciding import Basis, Decider
from jobfit.plan.replay.rows import Row, Shape
from jobfit.plan.replay.score import Piece
from jobfit.plan.replay.timelines import Span
from jobstarter.measure.demand import Timeline

Reservations = list[tuple[float, int]]  # (seconds into the run, MiB), from 0 on
BoundsAt = Callable[[float], Bounds]  # by the clock of the log
_REPORT_AGE = 0.5  # in rounds: the most that a sidecar's report has aged when the steward reads it


def with_timeline(sample: Sample, spans: Sequence[Span], changes: Sequence[tuple[float, int]]) -> Sample:
    """Return the sample with what a sidecar would have recorded of the run's memory over time."""
    timeline = Timeline()
    for span in spans:
        timeline.add(span.start_s, math.ceil(span.mib))
    lowered = any(mib < (sample.asked_mib or 0) for _, mib in changes)
    after_mib = after_peak_mib(timeline.steps, spans[-1].end_s)
    return sample._replace(after_peak_mib=after_mib, given_less=sample.given_less or lowered)


def rounds(
    spans: Sequence[Span], started: float, held: Reservations, bounds_at: BoundsAt, round_s: float
) -> Iterator[float]:
    """Follow one job and add each change to `held`, yielding the time of each round before acting on it.

    A sample is the highest use in its span, so it is known only once the span is over.
    """
    timeline, unseen, announced = Timeline(), list(reversed(spans)), None
    for age_s in (number * round_s for number in range(1, math.ceil(spans[-1].end_s / round_s))):
        while unseen[-1].end_s <= age_s - _REPORT_AGE * round_s:
            span = unseen.pop()
            timeline.add(span.start_s, math.ceil(span.mib))
        if not timeline.steps:
            continue
        yield started + age_s
        bounds, seen_s = bounds_at(started + age_s), unseen[-1].start_s
        use = use_of(timeline.steps, seen_s, seen_s - spans[0].start_s, round_s)
        wish = next_reservation(use, Held([mib for _, mib in held], age_s - held[-1][0]), bounds, round_s)
        if wish and not bounds.both_ways:  # the sidecar has to hear of it a round ahead
            wish, announced = (announced, None) if announced and wish.mib <= announced.mib else (None, wish)
        else:
            announced = None
        if wish:
            held.append((age_s, wish.mib))
    yield started + spans[-1].end_s


def bounds_over_time(decider: Decider, row: Row, shape: Shape, *, both_ways: bool) -> BoundsAt:
    """Return a function that gives a job's bounds at a time, and works them out again only when history changes."""
    last: Optional[tuple[Bounds, Basis]] = None

    def bounds_at(now: float) -> Bounds:
        nonlocal last
        if last is None or not last[1].holds(now):
            last = decider.bounds(row, shape, now, both_ways=both_ways)
        return last[0]

    return bounds_at


def pieces(spans: Sequence[Span], held: Reservations, stretch: float) -> Iterator[Piece]:
    """Yield the parts of a run between changes of its use or its reservation, each lengthened by `stretch`."""
    position, at_s = 0, 0.0
    for span in spans:
        while at_s < span.end_s:
            while position + 1 < len(held) and held[position + 1][0] <= at_s:
                position += 1
            end_s = min(span.end_s, held[position + 1][0]) if position + 1 < len(held) else span.end_s
            yield Piece(stretch * (end_s - at_s), held[position][1], span.mib)
            at_s = end_s
