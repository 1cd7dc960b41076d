"""`jobfit profile`: runs a command under several resident caps, and shows how much each slows it."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

from jobcore.errors import InputError
from jobfit.context import Context
from jobfit.local.tuning import tune
from jobfit.local.tuning.opening import open_backend
from jobfit.local.tuning.profiling import as_text, plot, read_saved
from jobfit.output import views

_MAX_RUNS = 10_000


def execute(context: Context, arguments: Namespace) -> int:
    _check(arguments)
    profiles = [profile for path in arguments.compare or () for profile in read_saved(path)]
    if profiles:  # the same limits make the profiles comparable
        arguments.limits = arguments.limits or [point.limit_mib for point in profiles[0].points if point.limit_mib]
    for host in (arguments.node or [None]) if arguments.words else []:
        with open_backend(context, arguments, host) as backend:
            profiles.append(tune.profile(backend, arguments))
        arguments.limits = arguments.limits or [point.limit_mib for point in profiles[-1].points[1:]]
    if arguments.json:
        views.print_json({"profiles": [{**asdict(p), "swapping_starts_mib": p.swapping_starts_mib} for p in profiles]})
    else:
        print(as_text(profiles))
    if arguments.plot:
        plot(profiles, arguments.plot)
    return 0


def _check(arguments: Namespace) -> None:
    if not arguments.words and not arguments.compare:
        raise InputError("profile takes a command, such as: jobfit profile -- ./solve input.dat")
    if arguments.repeats * (len(arguments.limits or tune.SHARES) + 1) > _MAX_RUNS:
        raise InputError(f"that is more than {_MAX_RUNS} runs; lower --repeats, or give fewer --limits")
    if arguments.plot:
        views.check_plot(arguments.plot)
