"""The options of walltime, simulate, procure and insitu."""

from __future__ import annotations

import argparse
from pathlib import Path

from jobcore.schedulers.traits import REGISTRY
from jobfit.options import values


def add_walltime(command: argparse.ArgumentParser) -> None:
    option, source = command.add_argument, command.add_mutually_exclusive_group(required=True).add_argument
    source("--samples", type=Path, metavar="FILE", help="one run time in seconds a line; + after one that timed out")
    source("--signature", help="the measured jobs of this kind, from `jobfit cache list`")
    source("--distribution", metavar="NAME[:K=V,...]", help="such as weibull:scale=20m,shape=0.5")
    option("--user", help="whose signature (for root and the jobfit account)")
    option("--fit", nargs="?", const="best", metavar="NAME", help="plan for a distribution fitted to the runs")
    option("--max", type=values.amount, metavar="S", help="allow for a run longer than any seen, up to this")
    option("--checkpoint", type=values.amount, metavar="S", help="the time to write a checkpoint, if the job can")
    option("--restart", type=values.amount, metavar="S", help="the time to read it (default: the same)")
    option("--memory", type=Path, metavar="FILE", help="the job's memory over time, as seconds,MiB")
    option(
        "--checkpoint-per-gb", type=values.amount, metavar="S", help="more time for each gigabyte that it then holds"
    )
    option("--restart-per-gb", type=values.amount, metavar="S", help="(default: the same)")
    cost = "what to reserve least of; with memory, each attempt has its own (default: time, but for mem-all-ckpt-v2)"
    option("--cost", type=str.lower, choices=("time", "memory"), help=cost)
    option("--alpha", type=values.amount, default=1.0, metavar="X", help="the cost of a second reserved (default: 1)")
    option("--beta", type=values.amount, default=0.0, metavar="X", help="of a second used (default: 0)")
    option("--gamma", type=values.amount, default=0.0, metavar="X", help="of a submission (default: 0)")
    strategies = (
        "no-checkpoint all-checkpoint discrete-ckpt dyn-prog-count all-checkpoint-periodic no-checkpoint-periodic"
    )
    strategies += " mem-all-ckpt mem-all-ckpt-v2 last-five-max last-five-mean"
    option(
        "--strategy", type=str.lower, choices=strategies.split(), help="(default: the cheapest that the job can follow)"
    )
    option("--periods", type=values.count, metavar="N", help="of a periodic strategy (default: the best up to 1000)")
    option("--points", type=values.count, metavar="N", help="how many run times to tell apart")
    option(
        "--epsilon", type=values.amount, default=0.1, metavar="X", help="the precision of dyn-prog-count (default: 0.1)"
    )
    option("--plot", type=values.OutputPath, metavar="FILE", help="draw the plan there (.png, .svg or .pdf)")


def _add_trace(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("--jobs", type=Path, metavar="FILE", help="a table of jobs, or a log as for import (default: the store)")
    option("--since", metavar="WHEN", help="only jobs submitted from this date on, or within an age such as 30d")
    option("--until", metavar="WHEN", help="up to, and not including")
    option("--dates", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2024")
    option("--skip-bad-rows", action="store_true", help="leave out the jobs that cannot be read, and go on")
    option("--load", type=values.factor, default=1.0, metavar="X", help="let the jobs arrive this many times as fast")
    option(
        "--logged-speed",
        type=values.factor,
        default=1.0,
        metavar="X",
        help="of the machines that ran them (default: 1)",
    )
    schedulers, scenarios = ("best-fit", "fcfs", "sjf", "easy"), ("asked", "predicted", "optimal")
    option("--scheduler", type=str.lower, choices=schedulers, default="best-fit", help="(default: best-fit)")
    option("--reservation", choices=scenarios, default="asked", help="what the jobs reserve (default: asked)")
    option("--assume-demand", type=values.share, metavar="SHARE", help="of the request, where the demand is unknown")
    option("--assume-hot", type=values.share, metavar="SHARE", help="of the demand, where the hot set is unknown")
    option("--profile", type=Path, metavar="FILE", help="from profile --json: the delay curve of jobs with no R_opt")
    option("--slowdown", type=values.share, default=0.1, metavar="SHARE", help="the budget for R_opt (default: 10%%)")
    option("--plot", type=values.OutputPath, metavar="FILE", help="draw the result there (.png, .svg or .pdf)")


def add_simulate(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("--nodes", type=Path, required=True, metavar="FILE", help="from sinfo, scontrol or lshosts, or a table")
    _add_trace(command)
    option("--what-if", action="store_true", help="show it as asked, at R_predict and at R_opt, side by side")
    option("--apply-policy", action="store_true", help="show it as asked and under the policy, which learns as it goes")
    option("--resize-pending", action="store_true", help="with that, decide when a job starts, as with the steward")
    plans = "planned: show it as asked and under walltime plans, by default with --scheduler easy"
    option("--walltime", type=str.lower, choices=("keep", "planned"), default="keep", help=plans)
    option(
        "--checkpoint", type=values.amount, metavar="S", help="with that, the time in which every job saves its work"
    )
    option("--restart", type=values.amount, metavar="S", help="the time to read it (default: the same)")
    command.set_defaults(scheduler=None)
    option("--csv", type=values.OutputPath, metavar="FILE", help="write each job's start, end and node")


def add_procure(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("--quotes", type=Path, required=True, metavar="FILE", help="name, category, mem_gb, cores, gpus and price")
    option("--budget", required=True, metavar="N", help="in the quotes' currency, such as 1000000 or 250k")
    option("--nodes", type=Path, metavar="FILE", help="the existing cluster, which each package joins")
    _add_trace(command)
    what = "of a category, a quote, nodes, cpus, memory_gib or gpus (default: gpu=1, if a job needs a GPU)"
    option("--at-least", action="append", default=[], metavar="NAME=N", help=what)
    option("--at-most", action="append", default=[], metavar="NAME=N", help="as for --at-least")
    charge = "count a job that fits nowhere as waiting this long (default: such packages rank behind the rest)"
    option("--unplaceable-wait", type=values.amount, metavar="S", help=charge)
    option("--simulations", type=values.count, metavar="N", help="(default: 15%% of the packages, from 500 to 20000)")
    option("--top", type=values.count, metavar="N", help="how many to rank (default: 50, of which the table shows 10)")
    option("--seed", type=values.count, default=1, metavar="N", help="of the random sample (default: 1)")
    option("--csv", type=values.OutputPath, metavar="FILE", help="write every package that was simulated, best first")
    option("--workdir", type=Path, metavar="DIR", help="for progress (default: ~/.cache/jobfit/procure, or in --state)")
    option("--restart", action="store_true", help="simulate anew, and do not carry on an earlier run")


def add_insitu(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option(
        "--spec", type=Path, required=True, metavar="FILE", help="the nodes, the simulation and its analyses, in YAML"
    )
    option("--on", type=str.lower, choices=tuple(REGISTRY), help="print only this scheduler's request")
    option("--user", help="whose signatures (for root and the jobfit account)")
    option("--plot", type=values.OutputPath, metavar="FILE", help="draw the split there (.png, .svg or .pdf)")
