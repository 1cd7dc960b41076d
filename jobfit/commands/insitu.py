"""`jobfit insitu`: splits nodes and cores between a simulation and its analyses, and prints the request for that."""

from __future__ import annotations

import functools
import json
import shlex
from argparse import Namespace

from esub.scheduler import registry
from esub.scheduler.client import SCRIPT
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.schedulers.traits import REGISTRY
from jobfit.client.service_client import consult, whose
from jobfit.context import Context
from jobfit.output import views
from jobfit.plan.insitu import output
from jobfit.plan.insitu.model import split_of
from jobfit.plan.insitu.search import Fitting, solve
from jobfit.plan.insitu.spec import Measured, measure_runs, read_spec


def execute(context: Context, arguments: Namespace) -> int:
    spec = read_spec(arguments.spec, functools.partial(_measure, context, whose(arguments.user)))
    solution = solve(spec)
    if solution is None:
        remedies = list(Fitting(spec).remedies())
        if arguments.json:
            views.print_json(output.remedies_json(remedies))
        raise JobfitError(output.why_nothing_fits(spec, remedies))
    groups = output.node_groups(spec, solution.split)
    offers = {name: registry.get(name).ask_for_nodes(groups, context.site) for name in REGISTRY}
    requests = {name: request for name, request in offers.items() if request and arguments.on in (None, name)}
    baselines = {"All in situ": split_of(spec, ()), "All in transit": split_of(spec, range(len(spec.analyses)))}
    if arguments.plot:
        output.plot(spec, solution.split, arguments.plot)
    if arguments.json:
        views.print_json(output.as_json(spec, solution, baselines, requests))
        return 0
    print("\n".join(output.describe(spec, solution, baselines)))
    for name, request in requests.items():
        print(f"\nOn {REGISTRY[name].title}:\n  {shlex.join(request.command)}")
        if request.script:
            print(f"with these lines in {SCRIPT}:", *request.script, sep="\n  ")
    return 0


def _measure(context: Context, owner: dict[str, str], prefix: str, iterations: int) -> Measured:
    try:
        result = consult(context, {"op": "show", "signature": prefix.lower(), **owner}, views.warn)
    except JobfitError as error:
        raise ValueError(str(error)) from None  # so that it gets the line of the spec
    (knowledge,), job_histories = json.loads(result)
    runs = (codec.decode(JobHistory, job_history).run for job_history in job_histories)
    signature = knowledge["signature"]
    return measure_runs(signature, [run for run in runs if run and run.signature == signature], iterations)
