"""Lists the flags of the jobfit on sys.path and the keys of its JSON, one on each line.

    python tests/support/public_commands.py >tests/samples/COMMIT/commands.txt

A line is `COMMAND: --flag`, `COMMAND: --flag=choice` or `COMMAND: .key.key`, in which `[]` stands for a list.
"""

import argparse
import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from jobfit.cli import dispatch
from jobfit.options.definitions import build_parser

FILES = {
    "site.yaml": "node: {cgroup: off}",
    "log.csv": "job,user,name,submit,elapsed_s,req_mem_mib,peak_mib\n"
    + "".join(f"{n},root,solve.sh,2026-01-0{n} 10:00:00,600,4000,{100 + n}\n" for n in range(1, 9)),
    "nodes.csv": "name,mem_gb,cpus,gpus\nnode1,16,4,0\n",
    "quotes.csv": "name,category,mem_gb,cores,gpus,price\nsmall,cpu,16,4,0,100\nlarge,cpu,64,8,0,300\n",
    "times.txt": "100\n200\n300\n900\n",
    "jobs.txt": "true\n",
}
CALLS = (
    "import: log.csv",
    "explain: -- sbatch --mem=4000 solve.sh",
    "explain: -- bsub -M 9000 -R rusage[mem=4000] ./solve",
    "check:",
    "why: last",
    "cache list:",
    "cache show: SIGNATURE",
    "cache pin: SIGNATURE 1GiB",
    "cache forget: SIGNATURE",
    "install: lsf hooks",
    "doctor:",
    "replay: log.csv --compare teras",
    "replay:",
    "report:",
    "walltime: --samples times.txt --checkpoint 7 --fit",
    "simulate: --jobs log.csv --nodes nodes.csv",
    "simulate: --jobs log.csv --nodes nodes.csv --what-if",
    "procure: --jobs log.csv --quotes quotes.csv --budget 400",
    "tune: --jobs jobs.txt --reservation 64MiB",
    "backup: copy",
    "restore: copy",
    "off:",
    "on:",
)


def flags(parser, command="jobfit"):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(inner, f"{command} {name}")
            continue
        for name in action.option_strings or [action.dest]:
            yield f"{command}: {name}"
            yield from (f"{command}: {name}={choice}" for choice in action.choices or ())


def _paths(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")


def json_keys(directory):
    """It runs the commands in the current directory, which must be this one."""
    for name, text in FILES.items():
        Path(directory, name).write_text(text)
    options = ["--state", f"{directory}/state", "--policy", "default", "--site", f"{directory}/site.yaml"]
    job = ["run", "--report", "report.json", "--", "bsub", "-R", "rusage[mem=500]", "sleep", "0.2"]
    subprocess.run([sys.executable, "-m", "jobfit", *options, *job], check=True, capture_output=True)
    report = json.loads(Path("report.json").read_text())
    yield from (f"jobfit run: {path}" for path in _paths(report))
    for call in CALLS:
        command, _, arguments = call.replace("SIGNATURE", report["signature"]).partition(":")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            dispatch([*options, *command.split(), "--json", *shlex.split(arguments)])
        yield from (f"jobfit {command}: {path}" for path in _paths(json.loads(printed.getvalue())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        print("\n".join(sorted({*flags(build_parser()), *json_keys(name)})))
