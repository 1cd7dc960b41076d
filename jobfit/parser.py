"""Defines the commands and their options. It needs no library, since the RPM build makes the man page from it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from jobcore.schedulers.traits import REGISTRY
from jobfit import __version__
from jobfit.options import definitions, values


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
        _add_locations(command, argparse.SUPPRESS)
        if json:
            command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object")
        return command

    parser.set_defaults(json=False)
    explain = add(commands, "explain", "show what the policy would make of a submission, and submit nothing")
    explain.add_argument("words", nargs=argparse.REMAINDER, metavar="-- bsub|sbatch|srun|salloc ...")
    run = add(commands, "run", "decide, run, measure and learn on this machine, with no scheduler", json=False)
    run.add_argument(
        "--report", type=values.OutputPath, metavar="FILE", help="write the decision and the usage there, as JSON"
    )
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="-- [bsub|sbatch ...] COMMAND")
    add(commands, "check", "lint the policy and the site, and run the policy's examples")
    schema = add(commands, "schema", "print the JSON Schema of the policy or the site file, for an editor", json=False)
    schema.add_argument("file", choices=("policy", "site"), metavar="policy|site", help="which of the two")
    definitions.add_why(add(commands, "why", "show a job's request, decision, evidence and usage, and why it ended"))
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
    limits = "limits raises Slurm's limits on lowered jobs while the sidecar does not answer"
    serve.add_argument("service", choices=("submit", "sidecar", "collector", "steward", "limits"), help=limits)
    serve.add_argument("--on", choices=tuple(REGISTRY), help="the steward's scheduler (default: the one on PATH)")
    serve.add_argument("--idle-exit", type=float, metavar="SECONDS", help="end the sidecar after this long with no job")
    add(commands, "doctor", "check the kernel, the services and the scheduler against site.yaml")
    definitions.add_tune(add(commands, "tune", "run a job set, and find its cheapest reservation on the way"))
    definitions.add_profile(add(commands, "profile", "measure a job's delays under lower and lower memory limits"))
    definitions.add_import(add(commands, "import", "learn from lsb.acct, sacct -P, Nextflow traces, SWF or CSV"))
    definitions.add_replay(
        add(commands, "replay", "show what a policy would have saved and hurt, on a log or on the store")
    )
    definitions.add_walltime(
        add(commands, "walltime", "plan the cheapest sequence of requests for a job of unknown length")
    )
    definitions.add_simulate(
        add(commands, "simulate", "replay a trace on a cluster, and show waits, utilisation and cost")
    )
    definitions.add_procure(add(commands, "procure", "rank the packages of servers that a budget can buy"))
    definitions.add_insitu(add(commands, "insitu", "split nodes and cores between a simulation and its analyses"))
    definitions.add_report(
        add(commands, "report", "sum up savings, harm and accounting, or your own jobs and what to ask for")
    )
    backup = add(commands, "backup", "copy the store and the keys to a file")
    backup.add_argument("file", type=values.OutputPath, metavar="FILE")
    add(commands, "restore", "put a backup in the store's place").add_argument("file", type=Path, metavar="FILE")
    definitions.add_rotate_key(add(commands, "rotate-key", "change the key that seals tags, with jobs in the queue"))
    off = add(commands, "off", "let every job through unchanged and unmeasured, cluster-wide, with no restart")
    off.add_argument(
        "--restore",
        nargs="?",
        const=True,
        default=False,
        metavar="JOBID",
        help="waiting jobs get their own requests back. With JOBID only that job does, and jobfit stays on;"
        " its owner may run this",
    )
    add(commands, "on", "undo `jobfit off`")
    return parser
