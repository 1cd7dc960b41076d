"""The options of the commands that look at past jobs: import, replay, why and report."""

from __future__ import annotations

import argparse
from pathlib import Path

from jobfit.options import values


def _add_log(command: argparse.ArgumentParser) -> None:
    formats = ("lsb.acct", "sacct", "bjobs", "nextflow", "snakemake", "swf", "csv")
    command.add_argument("--format", choices=formats, help="(default: told from the first lines)")
    command.add_argument("--dates", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2024")


def add_import(command: argparse.ArgumentParser) -> None:
    command.add_argument("files", nargs="+", type=Path, metavar="FILE", help="plain or gzip; - for standard input")
    command.add_argument("--user", help="whose jobs they are, where the file does not say (default: yours)")
    _add_log(command)


def add_replay(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("files", nargs="*", type=Path, metavar="FILE", help="as for import (default: the store)")
    option(
        "--from", dest="scheduler", choices=("slurm", "lsf"), help="ask the scheduler for its jobs, nodes and settings"
    )
    option("--since", metavar="DATE|AGE", help="only jobs that ended since then (default with --from: 30d)")
    option("--until", metavar="DATE|AGE", help="only jobs that ended before then")
    option(
        "--html",
        type=values.OutputPath,
        metavar="FILE",
        help="write one page on the saving, for whom, and at what risk",
    )
    option("--price", type=values.price, metavar="AMOUNT", help="of a node-hour, such as 1.50EUR")
    option("--resize-pending", action="store_true", help="decide when a job starts, as with the steward")
    option(
        "--node",
        type=values.node,
        metavar="CPUS:MEMORY",
        help="what node-hours are counted in (default: the scheduler's, or 64:256GiB)",
    )
    option(
        "--grants", type=values.OutputPath, metavar="FILE", help="write each job's CPUs and reservation there, as CSV"
    )
    option("--timelines", type=Path, metavar="FILE", help="the jobs' use over time, as CSV: job,t_s,mem_mib,cpus_used")
    option("--follow", choices=("both", "down"), help="change running jobs' reservations, as on LSF or on Slurm")
    option("--compare", type=Path, metavar="POLICY", help="a second policy, to show beside the first")
    option(
        "--request", type=values.size, metavar="SIZE", help="for jobs that made none (default: 16 GB, if none made one)"
    )
    option(
        "--top",
        type=values.count,
        metavar="N",
        help="how many users and signatures to list (default: 10; 1000 in JSON)",
    )
    _add_log(command)


def add_why(why: argparse.ArgumentParser) -> None:
    why.add_argument("job", nargs="?", default="last", metavar="JOBID", help="a job or decision id (default: last)")
    why.add_argument("--user", help="whose job (for admins and the helpdesk)")


def add_report(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("--since", metavar="WHEN", help="a date, or an age such as 30d (default: all that is stored)")
    option("--until", metavar="WHEN", help="up to, and not including")
    option("--user", help="one user's jobs, with the requests to use next time (default: your own; for admins, all)")
    option(
        "--node",
        type=values.node,
        metavar="CPUS:MEMORY",
        help="what node-hours are counted in, where site.yaml gives a server type no size (default: the scheduler's)",
    )
    option(
        "--html",
        type=values.OutputPath,
        metavar="FILE",
        help="write one page with charts; - for standard output, as with the next two",
    )
    option("--csv", type=values.OutputPath, metavar="FILE", help="write the accounting, by user and project")
    option(
        "--prometheus",
        type=values.OutputPath,
        metavar="FILE",
        help="write metrics for the node exporter's textfile collector",
    )
    option(
        "--unit-memory",
        type=values.size,
        default=1024,
        metavar="SIZE",
        help="what goes with a CPU in a unit (default: 1GiB)",
    )
    option(
        "--top",
        type=values.count,
        default=10,
        metavar="N",
        help="how many wasters and undersized jobs to list (default: 10). Every harmed job is listed",
    )
