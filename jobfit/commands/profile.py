"""`jobfit profile`: runs a command under several resident caps, and shows how much each slows it."""

from __future__ import annotations

import math
import shlex
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Optional

from esub.decision.probe import Probe
from jobcache.learning.r_predict import is_usable
from jobcore.errors import InputError, JobfitError
from jobcore.records import Run
from jobfit.context import Context
from jobfit.local.tuning.backends import Backend
from jobfit.local.tuning.dispatch import Dispatcher
from jobfit.local.tuning.jobset import Job, JobSet
from jobfit.local.tuning.opening import open_backend
from jobfit.local.tuning.profiling import DELAYS, Mean, Point, Profile, plot, read_saved, summarise
from jobfit.local.tuning.session import why_not_below_demand
from jobfit.output import views

_SHARES = (1.1, 0.9, 0.75, 0.6, 0.45, 0.3)  # of the demand
_MAX_RUNS = 10_000


def execute(context: Context, arguments: Namespace) -> int:
    if not arguments.words and not arguments.compare:
        raise InputError("profile takes a command, such as: jobfit profile -- ./solve input.dat")
    if arguments.repeats * (len(arguments.limits or _SHARES) + 1) > _MAX_RUNS:
        raise InputError(f"that is more than {_MAX_RUNS} runs; lower --repeats, or give fewer --limits")
    if arguments.plot:
        views.check_plot(arguments.plot)
    profiles = [profile for path in arguments.compare or () for profile in read_saved(path)]
    if profiles:  # so that they can be compared
        arguments.limits = arguments.limits or [point.limit_mib for point in profiles[0].points if point.limit_mib]
    for host in (arguments.node or [None]) if arguments.words else []:
        with open_backend(context, arguments, host) as backend:
            profiles.append(_profile(backend, arguments))
        arguments.limits = arguments.limits or [point.limit_mib for point in profiles[-1].points[1:]]
    if arguments.json:
        views.print_json({"profiles": [{**asdict(p), "swapping_starts_mib": p.swapping_starts_mib} for p in profiles]})
    else:
        print("\n\n".join([*map(_text, profiles), *([_side_by_side(profiles)] if len(profiles) > 1 else [])]))
    if arguments.plot:
        plot(profiles, arguments.plot)
    return 0


def _profile(backend: Backend, arguments: Namespace) -> Profile:
    count = arguments.repeats * (len(arguments.limits or _SHARES) + 1)
    home = Path(tempfile.mkdtemp(prefix="jobfit-profile-", dir=None if arguments.on == "local" else "."))
    jobset = JobSet([Job(line, shlex.join(arguments.words)) for line in range(1, count + 1)], home, arguments.on)
    if barrier := why_not_below_demand(backend, jobset.script(jobset.jobs[0])):
        shutil.rmtree(home)
        raise JobfitError(
            f"no job may go below its demand, since {barrier}. A profile needs swap, delay accounting and a cgroup: "
            "see `jobfit doctor`, or use --on lsf or --on slurm"
        )
    with views.progress(count, "run") as (advance, say):
        dispatcher = Dispatcher(jobset, backend, advance)

        def run_under(limit_mib: Optional[int]) -> Optional[Run]:
            output = jobset.file(dispatcher.waiting[0], "out")
            # With no limit it still probes, at all that it asks for, so that no learned value gets in the way.
            probe = Probe(limit_mib or backend.ask.memory_mib, "cap" if limit_mib else "fits", backend.node.server_type)
            run = next(iter(dispatcher.batch(1, probe)), None)
            if run and is_usable(run) and (run.resident_cap_mib is not None) == (limit_mib is not None):
                lifted = [action.detail for action in run.actions if action.kind == "cap-lifted"]
                say(f"{views.size(limit_mib, 'no limit')}: {lifted[0] if lifted else f'{run.usage.elapsed_s:.1f} s'}")
                return None if lifted else run
            problem = f"{'the job ' + views.ending_text(run) if run else 'the job was not measured'}; see {output}"
            if limit_mib is None:
                raise JobfitError(problem)
            say(f"{views.size(limit_mib)}: left out, since {problem}")
            return None

        runs: dict[Optional[int], list[Run]] = {None: list(filter(None, [run_under(None)]))}
        demand_mib = runs[None][0].usage.demand_mib or 0
        limits = sorted(set(arguments.limits or (math.ceil(share * demand_mib) for share in _SHARES)), reverse=True)
        for repeat in range(arguments.repeats):
            for limit_mib in [None, *limits][repeat == 0 :]:
                if run := run_under(limit_mib):
                    runs.setdefault(limit_mib, []).append(run)
                else:  # any lower limit would be worse
                    limits = [higher for higher in limits if higher > limit_mib]
                    break
    shutil.rmtree(home)
    return summarise(runs)


def _cell(value: Mean, scale: float = 1, digits: int = 2) -> str:
    error = "" if value.error is None else f" ± {value.error * scale:.{digits}f}"
    return f"{value.mean * scale:.{digits}f}{error}"


def _text(profile: Profile) -> str:
    def start(point: Point) -> str:
        return views.size(point.limit_mib, "none")

    starts, points = profile.swapping_starts_mib, profile.points
    names = [DELAYS.get(delay.name, delay.name) for delay in points[0].delays]
    savings = [
        (start(p), p.runs, f"{p.memory_saved:.0%}", _cell(p.elapsed_s), _cell(p.slowdown, 100, 1)) for p in points
    ]
    absolute = [(start(p), *(_cell(delay.absolute_s) for delay in p.delays)) for p in points]
    relative = [(start(p), *(_cell(delay.relative, 100, 1) for delay in p.delays)) for p in points]
    return "\n\n".join(
        [
            views.one_line(f"Server type {profile.server_type} ({profile.host}): ")
            + f"demand {views.size(profile.demand_mib)}, hot set {views.size(profile.hot_mib)}. "
            + (f"Swapping starts at {views.size(starts)}." if starts else "It swapped under none of these limits."),
            views.table(savings, ("limit", "runs", "memory saved", "elapsed s", "slowdown %")),
            "Delays in seconds\n" + views.table(absolute, ("limit", *names)),
            "Delays in % of the elapsed time with no limit\n" + views.table(relative, ("limit", *names)),
        ]
    )


def _side_by_side(profiles: Sequence[Profile]) -> str:
    cells = [{point.limit_mib: point for point in profile.points} for profile in profiles]
    limits = sorted({limit for points in cells for limit in points}, key=lambda limit: -(limit or math.inf))
    rows = [
        [
            views.size(limit, "none"),
            *(_cell(points[limit].slowdown, 100, 1) if limit in points else "-" for points in cells),
        ]
        for limit in limits
    ]
    headers = [f"{profile.server_type} ({profile.host})" for profile in profiles]
    return "Slowdown in %\n" + views.table(rows, ("limit", *headers))
