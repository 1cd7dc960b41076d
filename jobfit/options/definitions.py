"""Defines the options of the larger commands."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, Optional

from jobcore.schedulers.traits import REGISTRY
from jobfit.options import values

_METAVARS: dict[object, str] = {
    Path: "FILE",
    values.OutputPath: "FILE",
    values.size: "SIZE",
    values.count: "N",
    values.amount: "S",
    values.share: "SHARE",
    values.factor: "X",
    values.node: "CPUS:MEMORY",
    values.price: "AMOUNT",
}


def _adder(command: argparse._ActionsContainer) -> Callable[..., None]:
    """Return a function that adds an option to `command`, given its name, its help and the type of its value."""

    def add(name: str, text: str, kind: Optional[Callable[[str], object]] = None, **settings: Any) -> None:
        if kind:
            settings = {"type": kind, "metavar": _METAVARS.get(kind), **settings}
        command.add_argument(name, help=text, **settings)

    return add


def _add_log(command: argparse.ArgumentParser) -> None:
    formats = ("lsb.acct", "sacct", "bjobs", "nextflow", "snakemake", "swf", "csv")
    command.add_argument("--format", choices=formats, help="(default: told from the first lines)")
    command.add_argument("--dates", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2024")


def add_import(command: argparse.ArgumentParser) -> None:
    command.add_argument("files", nargs="+", type=Path, metavar="FILE", help="plain or gzip; - for standard input")
    command.add_argument("--user", help="whose jobs they are, where the file does not say (default: yours)")
    _add_log(command)


def add_replay(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("files", "as for import (default: the store)", Path, nargs="*")
    option("--from", "ask the scheduler for its jobs, nodes and settings", dest="scheduler", choices=("slurm", "lsf"))
    option("--since", "only jobs that ended since then (default with --from: 30d)", metavar="DATE|AGE")
    option("--until", "only jobs that ended before then", metavar="DATE|AGE")
    option("--html", "write one page on the saving, for whom, and at what risk", values.OutputPath)
    option("--price", "of a node-hour, such as 1.50EUR", values.price)
    option("--resize-pending", "decide when a job starts, as with the steward", action="store_true")
    option("--node", "what node-hours are counted in (default: the scheduler's, or 64:256GiB)", values.node)
    option("--grants", "write each job's CPUs and reservation there, as CSV", values.OutputPath)
    option("--timelines", "the jobs' use over time, as CSV: job,t_s,mem_mib,cpus_used", Path)
    option("--follow", "change running jobs' reservations, as on LSF or on Slurm", choices=("both", "down"))
    option("--compare", "a second policy, to show beside the first", Path, metavar="POLICY")
    option("--request", "for jobs that made none (default: 16 GB, if none made one)", values.size)
    option("--top", "how many users and signatures to list (default: 10; 1000 in JSON)", values.count)
    _add_log(command)


def add_why(why: argparse.ArgumentParser) -> None:
    why.add_argument("job", nargs="?", default="last", metavar="JOBID", help="a job or decision id (default: last)")
    why.add_argument("--user", help="whose job (for admins and the helpdesk)")


def add_report(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--since", "a date, or an age such as 30d (default: all that is stored)", metavar="WHEN")
    option("--until", "up to, and not including", metavar="WHEN")
    option("--user", "one user's jobs, with the requests to use next time (default: your own; for admins, all)")
    option(
        "--node",
        "what node-hours are counted in, where site.yaml gives a server type no size (default: the scheduler's)",
        values.node,
    )
    option("--html", "write one page with charts; - for standard output, as with the next two", values.OutputPath)
    option("--csv", "write the accounting, by user and project", values.OutputPath)
    option("--prometheus", "write metrics for the node exporter's textfile collector", values.OutputPath)
    option("--unit-memory", "what goes with a CPU in a unit (default: 1GiB)", values.size, default=1024)
    option(
        "--top",
        "how many wasters and undersized jobs to list (default: 10). Every harmed job is listed",
        values.count,
        default=10,
    )


def add_walltime(command: argparse.ArgumentParser) -> None:
    option, source = _adder(command), _adder(command.add_mutually_exclusive_group(required=True))
    source("--samples", "one run time in seconds a line; + after one that timed out", Path)
    source("--signature", "the measured jobs of this kind, from `jobfit cache list`")
    source("--distribution", "such as weibull:scale=20m,shape=0.5", metavar="NAME[:K=V,...]")
    option("--user", "whose signature (for root and the jobfit account)")
    option("--fit", "plan for a distribution fitted to the runs", nargs="?", const="best", metavar="NAME")
    option("--max", "allow for a run longer than any seen, up to this", values.amount)
    option("--checkpoint", "the time to write a checkpoint, if the job can", values.amount)
    option("--restart", "the time to read it (default: the same)", values.amount)
    option("--memory", "the job's memory over time, as seconds,MiB", Path)
    option("--checkpoint-per-gb", "more time for each gigabyte that it then holds", values.amount)
    option("--restart-per-gb", "(default: the same)", values.amount)
    cost = "what to reserve least of; with memory, each attempt has its own (default: time, but for mem-all-ckpt-v2)"
    option("--cost", cost, str.lower, choices=("time", "memory"))
    option("--alpha", "the cost of a second reserved (default: 1)", values.amount, default=1.0, metavar="X")
    option("--beta", "of a second used (default: 0)", values.amount, default=0.0, metavar="X")
    option("--gamma", "of a submission (default: 0)", values.amount, default=0.0, metavar="X")
    strategies = (
        "no-checkpoint all-checkpoint discrete-ckpt dyn-prog-count all-checkpoint-periodic no-checkpoint-periodic"
    )
    strategies += " mem-all-ckpt mem-all-ckpt-v2 last-five-max last-five-mean"
    option("--strategy", "(default: the cheapest that the job can follow)", str.lower, choices=strategies.split())
    option("--periods", "of a periodic strategy (default: the best up to 1000)", values.count)
    option("--points", "how many run times to tell apart", values.count)
    option("--epsilon", "the precision of dyn-prog-count (default: 0.1)", values.amount, default=0.1, metavar="X")
    option("--plot", "draw the plan there (.png, .svg or .pdf)", values.OutputPath)


def _add_trace(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--jobs", "a table of jobs, or a log as for import (default: the store)", Path)
    option("--since", "only jobs submitted from this date on, or within an age such as 30d", metavar="WHEN")
    option("--until", "up to, and not including", metavar="WHEN")
    option("--dates", "how to read a date such as 01/02/2024", choices=("dmy", "mdy"))
    option("--skip-bad-rows", "leave out the jobs that cannot be read, and go on", action="store_true")
    option("--load", "let the jobs arrive this many times as fast", values.factor, default=1.0)
    option("--logged-speed", "of the machines that ran them (default: 1)", values.factor, default=1.0)
    schedulers, scenarios = ("best-fit", "fcfs", "sjf", "easy"), ("asked", "predicted", "optimal")
    option("--scheduler", "(default: best-fit)", str.lower, choices=schedulers, default="best-fit")
    option("--reservation", "what the jobs reserve (default: asked)", choices=scenarios, default="asked")
    option("--assume-demand", "of the request, where the demand is unknown", values.share)
    option("--assume-hot", "of the demand, where the hot set is unknown", values.share)
    option("--profile", "from profile --json: the delay curve of jobs with no R_opt", Path)
    option("--slowdown", "the budget for R_opt (default: 10%%)", values.share, default=0.1)
    option("--plot", "draw the result there (.png, .svg or .pdf)", values.OutputPath)


def add_simulate(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--nodes", "from sinfo, scontrol or lshosts, or a table", Path, required=True)
    _add_trace(command)
    option("--what-if", "show it as asked, at R_predict and at R_opt, side by side", action="store_true")
    option("--apply-policy", "show it as asked and under the policy, which learns as it goes", action="store_true")
    option("--resize-pending", "with that, decide when a job starts, as with the steward", action="store_true")
    plans = "planned: show it as asked and under walltime plans, by default with --scheduler easy"
    option("--walltime", plans, str.lower, choices=("keep", "planned"), default="keep")
    option("--checkpoint", "with that, the time in which every job saves its work", values.amount)
    option("--restart", "the time to read it (default: the same)", values.amount)
    command.set_defaults(scheduler=None)
    option("--csv", "write each job's start, end and node", values.OutputPath)


def add_procure(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--quotes", "name, category, mem_gb, cores, gpus and price", Path, required=True)
    option("--budget", "in the quotes' currency, such as 1000000 or 250k", required=True, metavar="N")
    option("--nodes", "the existing cluster, which each package joins", Path)
    _add_trace(command)
    what = "of a category, a quote, nodes, cpus, memory_gib or gpus (default: gpu=1, if a job needs a GPU)"
    option("--at-least", what, action="append", default=[], metavar="NAME=N")
    option("--at-most", "as for --at-least", action="append", default=[], metavar="NAME=N")
    charge = "count a job that fits nowhere as waiting this long (default: such packages rank behind the rest)"
    option("--unplaceable-wait", charge, values.amount)
    option("--simulations", "(default: 15%% of the packages, from 500 to 20000)", values.count)
    option("--top", "how many to rank (default: 50, of which the table shows 10)", values.count)
    option("--seed", "of the random sample (default: 1)", values.count, default=1)
    option("--csv", "write every package that was simulated, best first", values.OutputPath)
    option("--workdir", "for progress (default: ~/.cache/jobfit/procure, or in --state)", Path, metavar="DIR")
    option("--restart", "simulate anew, and do not carry on an earlier run", action="store_true")


def add_insitu(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--spec", "the nodes, the simulation and its analyses, in YAML", Path, required=True)
    option("--on", "print only this scheduler's request", str.lower, choices=tuple(REGISTRY))
    option("--user", "whose signatures (for root and the jobfit account)")
    option("--plot", "draw the split there (.png, .svg or .pdf)", values.OutputPath)


def _add_node(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--on", "where the jobs run (default: local)", choices=("local", *REGISTRY), default="local")
    option("--node-memory", "what a node has for jobs (default: site.yaml, or all)", values.size)
    option("--slots", "a node's CPU slots (default: site.yaml, or all)", values.count)
    option("--memory", "what a job asks for (default: a whole node's)", values.size)
    option("--cpus", "the CPUs of a job (default: 1)", values.count, default=1)
    option("--submit-options", "more for bsub or sbatch, as in --submit-options='-q long'", metavar="TEXT")


def add_tune(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--jobs", "one shell command a line", Path, required=True)
    option("--strategy", "(default: guided)", choices=("guided", "one-way", "golden", "sweep"), default="guided")
    option("--stagger", "start the first local jobs apart, so that they do not peak together", action="store_true")
    option(
        "--scheme", "cap also holds each job to its reservation", choices=("reservation", "cap"), default="reservation"
    )
    _add_node(command)
    option("--node", "where the search runs (default: the least busy)", metavar="HOST")
    option("--repeats", "batches for each parallelism of a sweep (default: 1)", values.count)
    option("--lowest", "the lowest reservation of a sweep", values.size)
    option("--reservation", "run the whole set at this, with no search", values.size)
    option("--retune", "search even if an R_opt is cached", action="store_true")
    option("--workdir", "for output and progress; nodes must see it (default: FILE.tune)", Path, metavar="DIR")
    option("--restart", "run every job anew, and do not carry on an unfinished run", action="store_true")


def add_profile(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    sizes = "such as 2GiB,1500MiB (default: from 110%% of its demand down to 30%%)"
    option("--limits", sizes, lambda text: [values.size(part) for part in text.split(",")], metavar="SIZES")
    option("--repeats", "runs under each limit (default: 3)", values.count, default=3)
    option("--plot", "draw the curves there (.png, .svg or .pdf)", values.OutputPath)
    option("--compare", "show it beside the --json of another profile", Path, action="append")
    _add_node(command)
    option("--node", "where it runs; give two to compare server types", action="append", metavar="HOST")
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def add_rotate_key(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--keep", "how long the old key goes on opening tags (default: 30d)", values.amount)
    option("--wait", "for every machine to fetch it (default: 20)", values.amount, default=20.0)
    option("--forget-absent", "stop waiting for the machines that have not fetched it", action="store_true")
