"""The options of tune and profile."""

from __future__ import annotations

import argparse
from pathlib import Path

from jobcore.schedulers.traits import REGISTRY
from jobfit.options import values


def _add_node(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("--on", choices=("local", *REGISTRY), default="local", help="where the jobs run (default: local)")
    option(
        "--node-memory", type=values.size, metavar="SIZE", help="what a node has for jobs (default: site.yaml, or all)"
    )
    option("--slots", type=values.count, metavar="N", help="a node's CPU slots (default: site.yaml, or all)")
    option("--memory", type=values.size, metavar="SIZE", help="what a job asks for (default: a whole node's)")
    option("--cpus", type=values.count, default=1, metavar="N", help="the CPUs of a job (default: 1)")
    option("--submit-options", metavar="TEXT", help="more for bsub or sbatch, as in --submit-options='-q long'")


def add_tune(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("--jobs", type=Path, required=True, metavar="FILE", help="one shell command a line")
    option("--strategy", choices=("guided", "one-way", "golden", "sweep"), default="guided", help="(default: guided)")
    option("--stagger", action="store_true", help="start the first local jobs apart, so that they do not peak together")
    option(
        "--scheme",
        choices=("reservation", "cap"),
        default="reservation",
        help="cap also holds each job to its reservation",
    )
    _add_node(command)
    option("--node", metavar="HOST", help="where the search runs (default: the least busy)")
    option("--repeats", type=values.count, metavar="N", help="batches for each parallelism of a sweep (default: 1)")
    option("--lowest", type=values.size, metavar="SIZE", help="the lowest reservation of a sweep")
    option("--reservation", type=values.size, metavar="SIZE", help="run the whole set at this, with no search")
    option("--retune", action="store_true", help="search even if an R_opt is cached")
    option(
        "--workdir", type=Path, metavar="DIR", help="for output and progress; nodes must see it (default: FILE.tune)"
    )
    option("--restart", action="store_true", help="run every job anew, and do not carry on an unfinished run")


def add_profile(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    sizes = "such as 2GiB,1500MiB (default: from 110%% of its demand down to 30%%)"
    option("--limits", type=lambda text: [values.size(part) for part in text.split(",")], metavar="SIZES", help=sizes)
    option("--repeats", type=values.count, default=3, metavar="N", help="runs under each limit (default: 3)")
    option("--plot", type=values.OutputPath, metavar="FILE", help="draw the curves there (.png, .svg or .pdf)")
    option("--compare", type=Path, action="append", metavar="FILE", help="show it beside the --json of another profile")
    _add_node(command)
    option("--node", action="append", metavar="HOST", help="where it runs; give two to compare server types")
    option("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")
