"""`jobfit insitu`: splits nodes and cores between a simulation and its analyses, and prints the request for that."""

from __future__ import annotations

import functools
import json
import shlex
from argparse import Namespace
from typing import NoReturn, Optional

from esub.scheduler import registry
from esub.scheduler.whole_nodes import SCRIPT, WholeNodes
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.schedulers.traits import REGISTRY
from jobfit.client.service_client import consult, whose
from jobfit.context import Context
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.plan.insitu import text
from jobfit.plan.insitu.fitting import Fitting
from jobfit.plan.insitu.measured import Measured, measure
from jobfit.plan.insitu.model import Spec, Split, split_of
from jobfit.plan.insitu.node_groups import node_groups
from jobfit.plan.insitu.plotting import plot
from jobfit.plan.insitu.search import Solution, solve
from jobfit.plan.insitu.spec import read_spec


def execute(context: Context, arguments: Namespace) -> int:
    if arguments.plot:
        views.check_plot(arguments.plot)
    spec = read_spec(arguments.spec, functools.partial(_measure, context, whose(arguments.user)))
    solution = solve(spec)
    if solution is None:
        _refuse(spec, arguments.json)
    groups = node_groups(spec, solution.split)
    offers = {name: registry.get(name).ask_for_nodes(groups, context.site) for name in REGISTRY}
    requests = {name: request for name, request in offers.items() if request and arguments.on in (None, name)}
    baselines = {"All in situ": split_of(spec, ()), "All in transit": split_of(spec, range(len(spec.analyses)))}
    if arguments.plot:
        plot(spec, solution.split, arguments.plot)
    if arguments.json:
        views.print_json(_json(spec, solution, baselines, requests))
        return 0
    print("\n".join(text.describe(spec, solution, baselines)))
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
    (known,), job_histories = json.loads(result)
    runs = (codec.decode(JobHistory, job_history).run for job_history in job_histories)
    signature = known["signature"]
    return measure(signature, [run for run in runs if run and run.signature == signature], iterations)


def _refuse(spec: Spec, as_json: bool) -> NoReturn:
    remedies = list(Fitting(spec).remedies())
    if as_json:
        plan = dict.fromkeys(("period_s", "in_transit", "transit_nodes", "helper_cores"))
        keys = {field: key + "_mib" * field.endswith("_mib") for field, key in text.SPEC_KEYS.items()}
        views.print_json({**plan, "fits_with": {keys[each.field]: each.value for each in remedies}})
    raise JobfitError(text.why_nothing_fits(spec, remedies))


def _json(
    spec: Spec, solution: Solution, baselines: dict[str, Optional[Split]], requests: dict[str, WholeNodes]
) -> Json:
    split = solution.split
    return {
        "period_s": split.period_s,
        **vars(split),
        "in_situ": [task.name for task in split.in_situ],
        "in_transit": [task.name for task in split.in_transit],
        "exact": solution.is_exact,
        "bound_s": solution.bound_s,
        "makespan_s": spec.iterations and split.makespan_s(spec.iterations),
        **{f"{name.lower().replace(' ', '_')}_s": each and each.period_s for name, each in baselines.items()},
        "simulation": vars(spec.simulation),
        "analyses": [vars(task) for task in spec.analyses],
        "requests": {name: vars(request) for name, request in requests.items()},
    }
