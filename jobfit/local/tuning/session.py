"""The two stages of `tune`: batches on one node until R_opt is known, and then the rest of the set at R_opt."""

from __future__ import annotations

import collections
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.job_variables import Probe
from esub.decision.sizing import below_demand
from jobcache.learning.margin import with_margin
from jobcache.learning.r_opt import outgrew_its_pool
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.records import ZRAM, Run, Source, Tuned
from jobfit.client.service_client import consult
from jobfit.local.tuning.backends import Backend
from jobfit.local.tuning.cost import Batch, measure
from jobfit.local.tuning.jobset import LOST, Job, JobSet
from jobfit.local.tuning.strategies import Search, Step, golden, guided, one_way, sweep
from jobfit.output import views

STRATEGIES: dict[str, Callable[[Search], Step]] = {
    "guided": guided,
    "one-way": one_way,
    "golden": golden,
    "sweep": sweep,
}
_MAX_PILOTS = 3


class Dispatcher:
    """Tracks which jobs wait and which run, including jobs that a stopped `tune` left running."""

    def __init__(self, jobset: JobSet, backend: Backend, advance: Callable[[int], object]) -> None:
        """Find the set's waiting and running jobs. `advance` is told how many more jobs have ended."""
        self._jobset, self._backend, self._advance = jobset, backend, advance
        handles = jobset.handles()
        earlier = {handles[job.line]: job for job in jobset.jobs if job.line in handles and jobset.status(job) is None}
        self._running = {handle: earlier[handle] for handle in backend.unfinished(earlier)} if earlier else {}
        backend.adopt(self._running)
        busy = set(self._running.values())
        self.waiting = collections.deque(job for job in jobset.jobs if job not in busy and not jobset.has_started(job))
        advance(len(jobset.jobs) - len(self.waiting) - len(busy))

    def batch(self, count: int, probe: Probe) -> list[Run]:
        """Run the next `count` jobs together, once all earlier ones have ended, and return their runs."""
        self._drain()
        started = self._backend.start(self._jobset, self._take(count), probe, together=True)
        self._running = dict(started)
        self._drain()
        return self._backend.runs(started)

    def rest(self, probe: Probe, spacing_s: float = 0.0) -> None:
        """Run all remaining jobs with this probe, and wait for them. The first jobs start `spacing_s` apart."""
        most, start = self._backend.room(probe.mib), time.monotonic()
        while self.waiting:
            room = min(most, 1 + int((time.monotonic() - start) / spacing_s)) if spacing_s else most
            if jobs := self._take(room - len(self._running)):
                self._running.update(self._backend.start(self._jobset, jobs, probe, together=False))
            self._reap()
        self._drain()

    def failures(self) -> list[tuple[Job, int]]:
        """Return each job that did not exit with 0, with its status, or with LOST if it left none."""
        statuses = ((job, self._jobset.status(job)) for job in self._jobset.jobs)
        return [(job, LOST if status is None else status) for job, status in statuses if status != 0]

    def _take(self, count: int) -> list[Job]:
        return [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]

    def _drain(self) -> None:
        while self._running:
            self._reap()

    def _reap(self) -> None:
        self._backend.pause()
        unfinished = self._backend.unfinished(self._running)
        self._advance(len(self._running) - len(unfinished))
        self._running = {handle: self._running[handle] for handle in unfinished}


@dataclass(frozen=True)
class Method:
    """How `tune` chooses the reservation, from its options."""

    strategy: str = "guided"
    capped: bool = False  # the scheme with a resident cap at the reservation
    repeats: int = 1
    lowest_mib: Optional[int] = None
    fixed_mib: Optional[int] = None
    retune: bool = False
    stagger: bool = False


def why_not_below_demand(backend: Backend, script: str) -> Optional[str]:
    """Return why the decision would not let this script go below its demand, or None if it would.

    Raise JobfitError if the decision would accept no probe at all.
    """
    mib, server_type = max(backend.ask.memory_mib // 2, 1), backend.node.server_type
    outcome = backend.foresee(script, Probe(mib, "fits", server_type)).outcome
    if not any(change.source is Source.PROBED for change in outcome.changes):
        notes = "".join(f" ({note})" for note in outcome.notes[:1])
        raise JobfitError(
            f"the policy does not let these jobs be resized{notes}; it needs `reservation: optimal`, in enforce mode"
        )
    return backend.foresee(script, Probe(mib, "swap", server_type)).outcome.not_below_demand


class Session:
    """Chooses the reservation for a job set, and runs the set with it."""

    def __init__(self, jobset: JobSet, backend: Backend, method: Method, say: Callable[[str], None]) -> None:
        self._jobset, self._backend, self._method, self._say = jobset, backend, method, say
        self._node, script = backend.node, jobset.script(jobset.jobs[0])
        self._barrier = why_not_below_demand(backend, script)
        self.signature = backend.foresee(script, None).signature
        self._estimate: Optional[Estimate] = None
        self._compresses_to_mib = math.inf  # the least that a job has been seen to fit, with its part of zram
        self.cached: Optional[Tuned] = None

    def choose(self, dispatcher: Dispatcher) -> None:
        """Choose the reservation: from --reservation, from an earlier search or by a new search."""
        self._estimate = self._look_up()
        if self._jobset.state.chosen_mib:
            return
        fixed_mib = self._method.fixed_mib
        self.cached = None if self._method.retune or self._barrier or fixed_mib else _still_good(self._estimate)
        if fixed_mib:
            if self._barrier and (search := self.search()) and fixed_mib < search.demand_mib:
                raise JobfitError(
                    f"these jobs need {views.size(search.demand_mib)}, and may not go below that, "
                    f"since {self._barrier}; raise --reservation"
                )
            self._jobset.update(chosen_mib=fixed_mib, reason="--reservation says so")
        elif self.cached:
            self._jobset.update(chosen_mib=self.cached.reservation_mib, reason="an earlier search found it")
        else:
            reservation_mib, reason = self._search(dispatcher)
            self._jobset.update(chosen_mib=reservation_mib, reason=reason)

    def finish(self, dispatcher: Dispatcher) -> None:
        """Run the remaining jobs at the chosen reservation."""
        probe = self._probe(self._jobset.state.chosen_mib or self._backend.ask.memory_mib)
        spacing_s = self._spacing_s(self._node.parallelism(probe.mib)) if self._method.stagger else 0.0
        dispatcher.rest(probe, spacing_s)

    def _spacing_s(self, parallelism: int) -> float:
        """Return the time between the first starts that spreads them over one job's run time.

        Growing jobs that start together also peak together. Spreading them leaves slots idle at both ends of the set,
        so it pays only for long sets of jobs that grow throughout.
        """
        times_s = self.job_times_s(parallelism)
        job_s: Optional[float] = self._estimate.elapsed_s if self._estimate else None
        if times_s:
            job_s = times_s[1]
        if not job_s:
            self._say("the starts are not staggered, since no job of this kind has been timed yet")
            return 0.0
        if parallelism > 1:
            self._say(f"the first jobs start {job_s / parallelism:.1f} s apart")
        return job_s / parallelism

    def search(self, remaining: int = 0) -> Optional[Search]:
        """Return the state of the search so far, or None until some job's demand is known."""
        state, estimate = self._jobset.state, self._estimate or Estimate("", 0)
        demand_mib = max([estimate.demand_mib or 0, *(batch.demand_mib for batch in state.batches)])
        if not demand_mib:
            return None
        upper_mib = state.upper_mib or estimate.predict_mib or with_margin(demand_mib, self._runs_seen())
        upper_mib = max(min(upper_mib, self._backend.ask.memory_mib), math.ceil(demand_mib))
        method = self._method
        search = Search(
            self._node, upper_mib, demand_mib, None, remaining, state.batches, method.repeats, method.lowest_mib
        )
        # Under pressure a page can be touched and pushed out again unseen, so only roomy batches count.
        hot = [batch.hot_mib for batch in state.batches if batch.parallelism <= search.fitting]
        hot_mib = max(filter(None, [estimate.hot_mib, *hot]), default=None)
        return replace(search, hot_mib=hot_mib, swap_s_per_mib=estimate.swap_s_per_mib)

    def _swap_tier(self) -> Optional[str]:
        batches = self._jobset.state.batches
        if batches:
            return batches[-1].swap_tier
        return self._estimate.swap_tier if self._estimate else None

    def _runs_seen(self) -> int:
        earlier = self._estimate.runs if self._estimate else 0
        return max(earlier + sum(batch.parallelism for batch in self._jobset.state.batches), 1)

    def _search(self, dispatcher: Dispatcher) -> tuple[int, str]:
        asked_mib = self._backend.ask.memory_mib
        while (search := self.search(len(dispatcher.waiting))) is None:
            if not dispatcher.waiting or len(self._jobset.state.batches) >= _MAX_PILOTS:
                return asked_mib, "none of the first jobs ended well"
            if not self._run(dispatcher, min(self._node.parallelism(asked_mib), len(dispatcher.waiting)), asked_mib):
                return asked_mib, "the first jobs were not measured; see `jobfit doctor`"
        self._jobset.update(upper_mib=search.upper_mib)
        if self._barrier:
            return search.upper_mib, f"no job may go below its demand, since {self._barrier}"
        while dispatcher.waiting and not (step := STRATEGIES[self._method.strategy](search)).final:
            mib = self._reservation_mib(search, step.parallelism)
            if step.parallelism > search.fitting and self._swap_tier() == ZRAM and mib < self._compresses_to_mib:
                self._try_compression(dispatcher, step.parallelism, mib)
            elif not self._run(dispatcher, step.parallelism, mib):
                return search.upper_mib, "a batch was not measured; see `jobfit doctor`"
            search = self.search(len(dispatcher.waiting)) or search
        if not search.batches:
            return search.upper_mib, "no job was left to search with"
        step = STRATEGIES[self._method.strategy](search)
        self._remember(search, step.parallelism)
        at_limit = step.parallelism == self._node.slots < self._backend.node.slots
        reason = "their memory does not compress enough for more" if at_limit else step.reason
        return self._reservation_mib(search, step.parallelism), reason

    def _try_compression(self, dispatcher: Dispatcher, parallelism: int, mib: int) -> None:
        """Run one job capped at `mib`, with its compressed memory, and rule out the parallelism if it does not fit.

        With no disk behind zram, a whole batch that did not compress would fill the node, and a job would be killed.
        """
        runs = dispatcher.batch(1, Probe(mib, "cap", self._node.server_type))
        fits = bool(runs) and runs[0].resident_cap_mib is not None and not outgrew_its_pool(runs[0])
        self._say(f"one job under a cap of {views.size(mib)}: compressed, it {'fits' if fits else 'does not fit'}")
        if fits:
            self._compresses_to_mib = mib
        else:
            self._node = replace(self._node, slots=parallelism - 1)

    def _reservation_mib(self, search: Search, parallelism: int) -> int:
        return min(self._node.reservation_mib(parallelism), search.upper_mib)

    def _probe(self, mib: int) -> Probe:
        search = self.search()
        fits = mib >= (search.demand_mib if search else self._backend.ask.memory_mib)
        capped = self.cached.capped if self.cached else self._method.capped
        if fits or self._barrier:
            return Probe(mib, "fits", self._node.server_type)
        return Probe(mib, "cap" if capped else "swap", self._node.server_type)

    def _run(self, dispatcher: Dispatcher, parallelism: int, reservation_mib: int) -> Optional[Batch]:
        runs = dispatcher.batch(parallelism, self._probe(reservation_mib))
        if not runs:
            return None
        batch, state = measure(runs, parallelism, self._node.cores), self._jobset.state
        signatures = dict.fromkeys([*state.signatures, *filter(None, (run.signature for run in runs))])
        self._jobset.update(batches=(*state.batches, batch), signatures=tuple(signatures))
        marks = [word for word, is_so in (("frozen", batch.frozen), ("disturbed", batch.disturbed)) if is_so]
        self._say(
            f"{parallelism} at once, at {views.size(reservation_mib)}: {batch.elapsed_s:.1f} s, "
            f"{batch.cost_s:.2f} s of the node for each{''.join(f', {mark}' for mark in marks)}"
        )
        return batch

    def _look_up(self) -> Optional[Estimate]:
        try:
            found = json.loads(consult(self._backend.context, {"op": "show", "signature": self.signature}, views.warn))
        except JobfitError:
            return None
        return codec.decode(Knowledge, found[0][0]).on(self._node.server_type)

    def _remember(self, search: Search, parallelism: int) -> None:
        """Store the result for later sets of this signature.

        A set that was too small to try anything stores none, since that would keep a larger one from searching.
        """
        tried = any(batch.parallelism > search.fitting for batch in search.batches)
        if not tried and not guided(replace(search, remaining=10**9)).final:
            return
        times = [batch.cpu_s for batch in search.batches if batch.cpu_s is not None]
        tuned = Tuned(
            *(time.time(), 0, "", self._node.server_type, self._reservation_mib(search, parallelism), parallelism),
            demand_mib=search.demand_mib,
            slowdown=round(max(search.job_s(parallelism) / search.unslowed_s() - 1, 0), 3),
            capped=self._method.capped and parallelism > search.fitting,
            hot_mib=search.hot_mib,
            cpu_s=statistics.median(times) if times else None,
            elapsed_s=round(search.unslowed_s(), 3),
            swap_tier=self._swap_tier(),
        )
        signatures = " ".join(dict.fromkeys([self.signature, *self._jobset.state.signatures]))
        try:
            consult(
                self._backend.context,
                {"op": "tuned", "tuned": codec.dumps(tuned), "signatures": signatures},
                views.warn,
            )
        except JobfitError as error:
            views.warn(f"{error}; the result is not cached")

    def job_times_s(self, parallelism: int) -> Optional[tuple[float, float]]:
        """Return a job's time with all its memory and its time at this parallelism, or None if they are unknown."""
        search = self.search()
        if search and search.batches:
            return search.unslowed_s(), search.job_s(parallelism)
        if self.cached and self.cached.elapsed_s:
            return self.cached.elapsed_s, self.cached.elapsed_s * (1 + self.cached.slowdown)
        return None


def _still_good(estimate: Optional[Estimate]) -> Optional[Tuned]:
    """Return the result of an earlier search, if the runs since then still bear it out."""
    if not (estimate and estimate.predict_mib and estimate.evidence and estimate.evidence.tuned):
        return None
    tuned, found = estimate.evidence.tuned, below_demand.optimum(estimate, 0)
    return tuned if tuned.reservation_mib >= estimate.predict_mib or (found and found.tuned) else None
