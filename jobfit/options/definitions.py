"""Defines the commands and their options. It needs no library, since the RPM build makes the man page from it."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, Optional

from jobcore.schedulers.traits import REGISTRY
from jobfit import __version__
from jobfit.options.epilogs import EPILOGS
from jobfit.options.values import OutputPath, amount, count, factor, hours, node, price, share, size

_METAVARS: dict[object, str] = {
    Path: "FILE",
    OutputPath: "FILE",
    size: "SIZE",
    count: "N",
    amount: "S",
    share: "SHARE",
    factor: "X",
    node: "CPUS:MEMORY[:GPUS]",
    price: "AMOUNT",
}


def _add_locations(parser: argparse.ArgumentParser, default: Any) -> None:
    for name, metavar, text in (
        ("--site", "FILE", "facts about the cluster (default: /etc/jobfit/site.yaml, if it exists)"),
        (
            "--policy",
            "FILE",
            "a file, or default, lean, observe, teras, swap, university, eda or national "
            "(default: /etc/jobfit/policy.yaml or default)",
        ),
        ("--state", "DIR", "where jobfit keeps its files (default: from site.yaml, or ~/.local/state/jobfit)"),
    ):
        parser.add_argument(name, type=Path, metavar=metavar, default=default, help=text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jobfit", description="Sizes LSF and Slurm jobs from site policy and from what their earlier runs needed."
    )
    parser.add_argument("--version", action="version", version=f"jobfit {__version__}")
    _add_locations(parser, None)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(group: Any, name: str, text: str, *, json: bool = True) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = group.add_parser(name, help=text, description=text)
        if name in EPILOGS:
            command.epilog, command.formatter_class = EPILOGS[name], argparse.RawDescriptionHelpFormatter
        _add_locations(command, argparse.SUPPRESS)
        if json:
            command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object")
        return command

    parser.set_defaults(json=False)
    explain = add(commands, "explain", "show what the policy would make of a submission, and submit nothing")
    explain.add_argument("words", nargs=argparse.REMAINDER, metavar="-- bsub|sbatch|srun|salloc ...")
    run = add(commands, "run", "decide, run, measure and learn on this machine, with no scheduler", json=False)
    run.add_argument(
        "--report",
        type=OutputPath,
        metavar="FILE",
        help="write the decision and the usage there, as JSON",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="-- [bsub|sbatch ...] COMMAND")
    add(commands, "check", "lint the policy and the site, and run the policy's examples")
    schema = add(commands, "schema", "print the JSON Schema of the policy or the site file, for an editor", json=False)
    schema.add_argument("file", choices=("policy", "site"), metavar="policy|site", help="which of the two")
    _add_why(add(commands, "why", "show a job's request, decision, evidence and usage, and why it ended"))
    _add_top(add(commands, "top", "show the running jobs and their nodes now: asked, reserved, used and idle"))
    cache = add(commands, "cache", "show or change what has been learned").add_subparsers(dest="action", required=True)
    for name, text in (
        ("list", "list the signatures"),
        ("show", "show one signature and its latest runs"),
        ("pin", "give a signature a fixed reservation"),
        ("forget", "drop a signature's pin, and learn it anew from the next run on"),
    ):
        action = add(cache, name, text)
        action.add_argument("--user", help="whose history (for root and the jobfit account)")
        if name != "list":
            action.add_argument("signature", metavar="SIGNATURE", help="its first four or more digits")
        if name == "pin":
            action.add_argument("size", metavar="SIZE", help="such as 2GiB, or off")
    install = add(commands, "install", "write the scheduler's hooks, and print the lines that turn them on")
    install.add_argument("scheduler", choices=tuple(REGISTRY))
    install.add_argument("directory", type=Path, metavar="DIR")
    serve = add(commands, "serve", "run a service in the foreground", json=False)
    limits = "limits keeps lowered jobs' limits, and starts stand-in while the sidecar is down"
    serve.add_argument(
        "service", choices=("submit", "sidecar", "collector", "steward", "limits", "stand-in"), help=limits
    )
    serve.add_argument("--on", choices=tuple(REGISTRY), help="the steward's scheduler (default: the one on PATH)")
    serve.add_argument("--idle-exit", type=float, metavar="SECONDS", help="end the sidecar after this long with no job")
    add(commands, "doctor", "check the kernel, the services and the scheduler against site.yaml")
    _add_tune(add(commands, "tune", "run a job set, and find its cheapest reservation on the way"))
    _add_profile(add(commands, "profile", "measure a job's delays under lower and lower memory limits"))
    _add_import(add(commands, "import", "learn from the accounting of LSF, Slurm, PBS or Grid Engine, or from a table"))
    _add_replay(add(commands, "replay", "show what a policy would have saved and hurt, on a log or on the store"))
    _add_walltime(add(commands, "walltime", "plan the cheapest sequence of requests for a job of unknown length"))
    _add_simulate(add(commands, "simulate", "replay a trace on a cluster, and show waits, utilisation and cost"))
    _add_procure(add(commands, "procure", "rank the packages of servers that a budget can buy"))
    _add_insitu(add(commands, "insitu", "split nodes and cores between a simulation and its analyses"))
    _add_report(add(commands, "report", "sum up savings, waste and harm, or your own jobs and what to ask for"))
    backup = add(commands, "backup", "copy the store and the keys to a file")
    backup.add_argument("file", type=OutputPath, metavar="FILE")
    add(commands, "restore", "put a backup in the store's place").add_argument("file", type=Path, metavar="FILE")
    _add_rotate_key(add(commands, "rotate-key", "change the key that seals tags, with jobs in the queue"))
    off = add(commands, "off", "let every job through unchanged and unmeasured, cluster-wide, with no restart")
    off.add_argument(
        "--restore",
        nargs="?",
        const=True,
        default=False,
        metavar="JOBID",
        help="waiting jobs get their own requests back. With JOBID only that job does, and jobfit stays on;"
        " its owner may run this. JOBID may be an array, or an element such as 4711_3 or '4711[3]'. The job is not"
        " lowered again. If it exits with 1, it is safe to run again",
    )
    add(commands, "on", "undo `jobfit off`")
    return parser


def _adder(command: argparse._ActionsContainer) -> Callable[..., None]:
    """Return a function that adds an option to `command`, given its name, its help and the type of its value."""

    def add(name: str, text: str, kind: Optional[Callable[[str], object]] = None, **settings: Any) -> None:
        if kind:
            settings = {"type": kind, "metavar": _METAVARS.get(kind), **settings}
        command.add_argument(name, help=text, **settings)

    return add


def _add_log(command: argparse.ArgumentParser) -> None:
    formats = ("lsb.acct", "sacct", "bjobs", "pbs", "sge", "nextflow", "snakemake", "swf", "csv")
    command.add_argument("--format", choices=formats, help="(default: told from the first lines)")
    command.add_argument("--dates", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2024")


def _add_import(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="plain, gzip, xz or bzip2; - for standard input"
    )
    command.add_argument("--user", help="whose jobs they are, where the file does not say (default: yours)")
    _add_log(command)


def _add_replay(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("files", "as for import (default: the store)", Path, nargs="*")
    option("--from", "ask the scheduler for its jobs, nodes and settings", dest="scheduler", choices=("slurm", "lsf"))
    option("--since", "only jobs that ended since then (default with --from: 30d)", metavar="DATE|AGE")
    option("--until", "only jobs that ended before then", metavar="DATE|AGE")
    option("--html", "write one page on the saving, for whom, and at what risk", OutputPath)
    option("--price", "of a node-hour, such as 1.50EUR", price)
    option("--resize-pending", "decide when a job starts, as with the steward", action="store_true")
    option("--no-swap", "the nodes have none, so large jobs keep a wider margin", action="store_true")
    option("--node", "what node-hours are counted in (default: the scheduler's, or 64:256GiB)", node)
    option("--grants", "write each job's CPUs and reservation there, as CSV", OutputPath)
    option("--timelines", "the jobs' use over time, as CSV: job,t_s,mem_mib,cpus_used", Path)
    option("--follow", "change running jobs' reservations, as on LSF or on Slurm", choices=("both", "down"))
    option("--compare", "a second policy, to show beside the first", Path, metavar="POLICY")
    option("--request", "for jobs that made none (default: 16 GB, if none made one)", size)
    option("--top", "how many users and signatures to list (default: 10; 1000 in JSON)", count)
    _add_log(command)


def _add_why(why: argparse.ArgumentParser) -> None:
    why.add_argument("job", nargs="?", default="last", metavar="JOBID", help="a job or decision id (default: last)")
    why.add_argument("--user", help="whose job (for admins and the helpdesk)")


def _add_top(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--user", "one user's jobs (default: your own; for admins and the helpdesk, all)")
    option("--idle", "only the jobs whose GPUs or CPUs do nothing", action="store_true")
    option("--once", "print all of it once, also at a terminal", action="store_true")


def _add_report(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--since", "a date, or an age such as 30d (default: all that is stored)", metavar="WHEN")
    option("--until", "up to, and not including", metavar="WHEN")
    option("--user", "one user's jobs, with the requests to use next time (default: your own; for admins, all)")
    option(
        "--node",
        "what node-hours are counted in, where site.yaml gives a server type no size (default: the scheduler's)",
        node,
    )
    option("--html", "write one page with charts; - for standard output, as with the next two", OutputPath)
    option("--csv", "write the accounting, by user and project", OutputPath)
    option("--prometheus", "write metrics for the node exporter's textfile collector", OutputPath)
    option("--unit-memory", "what goes with a CPU in a unit (default: 1GiB)", size, default=1024)
    option(
        "--top",
        "how many users, programs and jobs each list has (default: 10). Every harmed job is listed",
        count,
        default=10,
    )
    option(
        "--mail",
        "mail each user a digest of their jobs since the last one (default period: 30d)",
        action="store_true",
    )
    option("--dry-run", "print the digests, and mail nothing", action="store_true")
    option(
        "--threshold",
        "mail only users with so many unused node-hours, or idle GPU-hours (default: 10)",
        hours,
        metavar="HOURS",
    )


def _add_walltime(command: argparse.ArgumentParser) -> None:
    option, source = _adder(command), _adder(command.add_mutually_exclusive_group(required=True))
    source("--samples", "one run time in seconds a line; + after one that timed out", Path)
    source("--signature", "the measured jobs of this kind, from `jobfit cache list`")
    source("--distribution", "such as weibull:scale=20m,shape=0.5", metavar="NAME[:K=V,...]")
    option("--user", "whose signature (for root and the jobfit account)")
    option("--fit", "plan for a distribution fitted to the runs", nargs="?", const="best", metavar="NAME")
    option("--max", "allow for a run longer than any seen, up to this", amount)
    option("--checkpoint", "the time to write a checkpoint, if the job can", amount)
    option("--restart", "the time to read it (default: the same)", amount)
    option("--memory", "the job's memory over time, as seconds,MiB", Path)
    option("--checkpoint-per-gb", "more time for each gigabyte that it then holds", amount)
    option("--restart-per-gb", "(default: the same)", amount)
    cost = "what to reserve least of; with memory, each attempt has its own (default: time, but for mem-all-ckpt-v2)"
    option("--cost", cost, str.lower, choices=("time", "memory"))
    option("--alpha", "the cost of a second reserved (default: 1)", amount, default=1.0, metavar="X")
    option("--beta", "of a second used (default: 0)", amount, default=0.0, metavar="X")
    option("--gamma", "of a submission (default: 0)", amount, default=0.0, metavar="X")
    strategies = (
        "no-checkpoint all-checkpoint discrete-ckpt dyn-prog-count all-checkpoint-periodic no-checkpoint-periodic"
    )
    strategies += " mem-all-ckpt mem-all-ckpt-v2 last-five-max last-five-mean"
    option("--strategy", "(default: the cheapest that the job can follow)", str.lower, choices=strategies.split())
    option("--periods", "of a periodic strategy (default: the best up to 1000)", count)
    option("--points", "how many run times to tell apart", count)
    option("--epsilon", "the precision of dyn-prog-count (default: 0.1)", amount, default=0.1, metavar="X")
    option("--plot", "draw the plan there (.png, .svg or .pdf)", OutputPath)


def _add_trace(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--jobs", "a table of jobs, or a log as for import (default: the store)", Path)
    option("--since", "only jobs submitted from this date on, or within an age such as 30d", metavar="WHEN")
    option("--until", "up to, and not including", metavar="WHEN")
    option("--dates", "how to read a date such as 01/02/2024", choices=("dmy", "mdy"))
    option("--skip-bad-rows", "leave out the jobs that cannot be read, and go on", action="store_true")
    option("--load", "let the jobs arrive this many times as fast", factor, default=1.0)
    option("--logged-speed", "of the machines that ran them (default: 1)", factor, default=1.0)
    schedulers, scenarios = ("best-fit", "fcfs", "sjf", "easy"), ("asked", "predicted", "optimal")
    option("--scheduler", "(default: best-fit)", str.lower, choices=schedulers, default="best-fit")
    option("--reservation", "what the jobs reserve (default: asked)", choices=scenarios, default="asked")
    option("--assume-demand", "of the request, where the demand is unknown", share)
    option("--assume-hot", "of the demand, where the hot set is unknown", share)
    option("--profile", "from profile --json: the delay curve of jobs with no R_opt", Path)
    option("--slowdown", "the budget for R_opt (default: 10%%)", share, default=0.1)
    option("--plot", "draw the result there (.png, .svg or .pdf)", OutputPath)


def _add_simulate(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--nodes", "from sinfo, scontrol or lshosts, or a table", Path, required=True)
    _add_trace(command)
    option("--what-if", "show it as asked, at R_predict and at R_opt, side by side", action="store_true")
    option("--apply-policy", "show it as asked and under the policy, which learns as it goes", action="store_true")
    option("--resize-pending", "with that, decide when a job starts, as with the steward", action="store_true")
    option("--swap", "with that, each node has this share of its memory as swap, such as 100%%", share)
    option("--bursts", "with that, jobs use their CPUs in bursts", action="store_true")
    plans = "planned: show it as asked and under walltime plans, by default with --scheduler easy"
    option("--walltime", plans, str.lower, choices=("keep", "planned"), default="keep")
    option("--checkpoint", "with that, the time in which every job saves its work", amount)
    option("--restart", "the time to read it (default: the same)", amount)
    command.set_defaults(scheduler=None)
    option("--csv", "write each job's start, end and node", OutputPath)


def _add_procure(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--quotes", "name, category, mem_gb, cores, gpus and price", Path, required=True)
    option("--budget", "in the quotes' currency, such as 1000000 or 250k", required=True, metavar="N")
    option("--nodes", "the existing cluster, which each package joins", Path)
    _add_trace(command)
    what = "of a category, a quote, nodes, cpus, memory_gib or gpus (default: gpu=1, if a job needs a GPU)"
    option("--at-least", what, action="append", default=[], metavar="NAME=N")
    option("--at-most", "as for --at-least", action="append", default=[], metavar="NAME=N")
    charge = "count a job that fits nowhere as waiting this long (default: such packages rank behind the rest)"
    option("--unplaceable-wait", charge, amount)
    option("--simulations", "(default: 15%% of the packages, from 500 to 20000)", count)
    option("--top", "how many to rank (default: 50, of which the table shows 10)", count)
    option("--seed", "of the random sample (default: 1)", count, default=1)
    option("--csv", "write every package that was simulated, best first", OutputPath)
    option("--workdir", "for progress (default: ~/.cache/jobfit/procure, or in --state)", Path, metavar="DIR")
    option("--restart", "simulate anew, and do not carry on an earlier run", action="store_true")


def _add_insitu(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--spec", "the nodes, the simulation and its analyses, in YAML", Path, required=True)
    option("--on", "print only this scheduler's request", str.lower, choices=tuple(REGISTRY))
    option("--user", "whose signatures (for root and the jobfit account)")
    option("--plot", "draw the split there (.png, .svg or .pdf)", OutputPath)


def _add_node(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--on", "where the jobs run (default: local)", choices=("local", *REGISTRY), default="local")
    option("--node-memory", "what a node has for jobs (default: site.yaml, or all)", size)
    option("--slots", "a node's CPU slots (default: site.yaml, or all)", count)
    option("--memory", "what a job asks for (default: a whole node's)", size)
    option("--cpus", "the CPUs of a job (default: 1)", count, default=1)
    option("--submit-options", "more for bsub or sbatch, as in --submit-options='-q long'", metavar="TEXT")


def _add_tune(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--jobs", "one shell command a line", Path, required=True)
    option("--strategy", "(default: guided)", choices=("guided", "one-way", "golden", "sweep"), default="guided")
    option("--stagger", "start the first local jobs apart, so that they do not peak together", action="store_true")
    option(
        "--scheme", "cap also holds each job to its reservation", choices=("reservation", "cap"), default="reservation"
    )
    _add_node(command)
    option("--node", "where the search runs (default: the least busy)", metavar="HOST")
    option("--repeats", "batches for each parallelism of a sweep (default: 1)", count)
    option("--lowest", "the lowest reservation of a sweep", size)
    option("--reservation", "run the whole set at this, with no search", size)
    option("--retune", "search even if an R_opt is cached", action="store_true")
    option("--workdir", "for output and progress; nodes must see it (default: FILE.tune)", Path, metavar="DIR")
    option("--restart", "run every job anew, and do not carry on an unfinished run", action="store_true")


def _add_profile(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    sizes = "such as 2GiB,1500MiB (default: from 110%% of its demand down to 30%%)"
    option("--limits", sizes, lambda text: [size(part) for part in text.split(",")], metavar="SIZES")
    option("--repeats", "runs under each limit (default: 3)", count, default=3)
    option("--plot", "draw the curves there (.png, .svg or .pdf)", OutputPath)
    option("--compare", "show it beside the --json of another profile", Path, action="append")
    _add_node(command)
    option("--node", "where it runs; give two to compare server types", action="append", metavar="HOST")
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _add_rotate_key(command: argparse.ArgumentParser) -> None:
    option = _adder(command)
    option("--keep", "how long the old key goes on opening tags (default: 30d)", amount)
    option("--wait", "for every machine to fetch it (default: 20)", amount, default=20.0)
    option("--forget-absent", "stop waiting for the machines that have not fetched it", action="store_true")
