"""The options of why and report."""

from __future__ import annotations

import argparse

from jobfit.options import values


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
