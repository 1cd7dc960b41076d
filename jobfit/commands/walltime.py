"""`jobfit walltime`: prints a sequence of walltime requests, and its expected cost, for a job of unknown length."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from dataclasses import replace
from typing import Optional

from jobcache.learning.walltime import sequences
from jobcache.learning.walltime.memory_time import Envelope, Timeline
from jobcache.learning.walltime.planning import Duration
from jobcache.learning.walltime.sequences import Costs, Discrete, Law
from jobcore import codec
from jobcore.errors import InputError, JobfitError
from jobcore.units import format_mib, format_seconds
from jobfit.client.service_client import consult, whose
from jobfit.context import Context
from jobfit.output import views
from jobfit.plan.walltime import output, samples
from jobfit.plan.walltime.strategies import MEMORY_PER_ATTEMPT, STRATEGIES, Footprint, Problem

_LONGER, _FAR_LONGER = 1.05, 10


def execute(context: Context, arguments: Namespace) -> int:
    runs = _runs(context, arguments)
    timelines = _timelines(arguments, runs)
    problem = _problem(arguments, runs, Footprint.of(timelines) if timelines else None)
    law = problem.law
    envelope = _envelope(arguments, timelines, law.high_s) if timelines else None
    if envelope and _is_by_memory(arguments):
        problem = replace(problem, envelope=envelope, turns_s=[*problem.turns_s, *envelope.turns_s()])
    exact = "discrete-ckpt" if isinstance(law, Discrete) else "dyn-prog-count"
    strategy = arguments.strategy or (exact if problem.can_checkpoint else "no-checkpoint")
    if not problem.can_checkpoint and not strategy.startswith(("no-", "last-")):
        raise InputError(f"{strategy} needs the time that a checkpoint takes; add --checkpoint SECONDS")
    solution = STRATEGIES[strategy](problem)
    result = output.as_json(problem, strategy, solution, len(runs), envelope)
    if solution.points:
        views.warn(
            f"coarsened to {solution.points} points: a run time is rounded up by at most "
            f"{format_seconds(solution.rounding_s or 0)}, which is the most that an attempt is longer than it need be"
        )
    if arguments.plot:
        title = f"{strategy}: {output.saving(result)}"
        output.plot(solution.steps, law, problem.costs, title, arguments.plot, envelope, result["memory_mib"])
    if arguments.json:
        views.print_json(result)
    else:
        print(output.as_text(result))
    return 0


def _runs(context: Context, arguments: Namespace) -> list[Duration]:
    if arguments.samples:
        return samples.read_samples(arguments.samples)
    if not arguments.signature:
        return []
    message = {"op": "durations", "signature": arguments.signature, **whose(arguments.user)}
    runs = [codec.decode(Duration, run) for run in json.loads(consult(context, message, views.warn))[0]]
    if not runs:
        raise JobfitError(
            f"no measured job of signature {arguments.signature} has ended well or timed out yet; imports do not count"
        )
    return runs


def _law(arguments: Namespace, runs: list[Duration]) -> Law:
    if not (arguments.distribution or arguments.fit):
        if arguments.max and arguments.max < max(run.seconds for run in runs):
            raise InputError(
                f"a run took {format_seconds(max(run.seconds for run in runs))}; raise --max to that at least"
            )
        seen = sequences.from_runs(((run.seconds, run.stopped) for run in runs), arguments.max)
        if seen.high_s > max(arguments.max or 0, *(run.seconds for run in runs)):
            end = format_seconds(seen.high_s)
            views.warn(f"the longest run timed out, so runs are taken to end by {end}; set that with --max")
        return seen
    from jobfit.plan.walltime import distributions  # SciPy is slow to import

    if arguments.distribution and arguments.fit:
        raise InputError("--fit is for past runs; give --samples or --signature instead of --distribution")
    law = distributions.fit(arguments.fit, runs) if arguments.fit else distributions.parse(arguments.distribution)
    if arguments.max and arguments.max <= law.low_s:
        raise InputError(f"no run is shorter than {format_seconds(law.low_s)}; raise --max")
    return replace(law, high_s=min(law.high_s, arguments.max)) if arguments.max else law


def _is_by_memory(arguments: Namespace) -> bool:
    return bool(arguments.cost == "memory" or (arguments.cost is None and arguments.strategy == MEMORY_PER_ATTEMPT))


def _timelines(arguments: Namespace, runs: list[Duration]) -> list[tuple[float, Timeline]]:
    """Return each run's length and memory over time, or none if no option has a use for them."""
    by_size = arguments.checkpoint_per_gb is not None or (arguments.strategy or "").startswith("mem-")
    if not (arguments.memory or by_size or _is_by_memory(arguments)):
        return []
    timelines: list[tuple[float, Timeline]] = [(run.seconds, run.timeline) for run in runs if run.timeline]
    timelines = samples.read_timelines(arguments.memory) if arguments.memory else timelines
    if not any(mib for _, timeline in timelines for _, mib in timeline):
        who = "--cost memory needs" if _is_by_memory(arguments) else "checkpoints by size need"
        raise InputError(f"{who} the job's memory over time; give --memory FILE, or use --signature")
    if arguments.checkpoint_per_gb is None and not _is_by_memory(arguments):
        raise InputError("say how long a gigabyte takes to write, as in --checkpoint-per-gb 4.8")
    return timelines


def _envelope(arguments: Namespace, timelines: list[tuple[float, Timeline]], longest_s: float) -> Envelope:
    seen = Envelope.of(timelines)
    seen_s, envelope = seen.times[-1], seen.until(longest_s)
    lengths = f"the timelines end at {format_seconds(seen_s)}, and the longest run at {format_seconds(longest_s)}"
    if arguments.memory and seen_s > _FAR_LONGER * longest_s:
        raise InputError(f"{arguments.memory}: {lengths}; give seconds since the run's start, or a unit, as in t_ms")
    if envelope.most_mib(0, longest_s) < envelope.peak_mib:
        views.warn(f"{lengths}, so no attempt has the peak of {format_mib(math.ceil(envelope.peak_mib))}; raise --max")
    elif arguments.memory and longest_s > _LONGER * seen_s:
        views.warn(f"{lengths}; if a longer run is slower throughout, it holds its peak later than this plan allows")
    return envelope


def _problem(arguments: Namespace, runs: list[Duration], footprint: Optional[Footprint]) -> Problem:
    can_checkpoint = arguments.checkpoint is not None or arguments.checkpoint_per_gb is not None
    if arguments.restart is not None and not can_checkpoint:
        raise InputError("--restart is the time to read a checkpoint; add --checkpoint SECONDS")
    if not (arguments.alpha or arguments.beta or arguments.gamma) or not arguments.epsilon:
        raise InputError(
            "nothing would cost anything, or --epsilon is 0; give one of --alpha, --beta and --gamma above 0"
        )
    write = (arguments.checkpoint or 0, arguments.checkpoint_per_gb or 0)
    read = [
        usual if given is None else given for usual, given in zip(write, (arguments.restart, arguments.restart_per_gb))
    ]

    peak_gb = max(map(footprint.gigabytes, footprint.times)) if footprint else 0

    def gigabytes(milestone_s: float) -> float:
        if footprint and arguments.strategy == "all-checkpoint":  # the thesis's baseline knows only the peak
            return peak_gb
        return footprint.gigabytes(milestone_s) if footprint else 0

    costs = Costs(
        *(arguments.alpha, arguments.beta, arguments.gamma),
        checkpoint_s=lambda milestone_s: write[0] + write[1] * gigabytes(milestone_s),
        restart_s=lambda milestone_s: read[0] + read[1] * gigabytes(milestone_s),
    )
    return Problem(
        *(_law(arguments, runs), costs, can_checkpoint),
        recent_s=[run.seconds for run in runs if not run.stopped][-5:],
        rises_s=footprint.rises_s() if footprint else (),
        points=arguments.points,
        periods=arguments.periods,
        epsilon=arguments.epsilon,
        turns_s=footprint.turns_s() if footprint and arguments.checkpoint_per_gb and _is_by_memory(arguments) else (),
    )
