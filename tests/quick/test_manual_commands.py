"""The jobfit commands in the manual's sh blocks: each parses, and those that need no cluster and no root are run."""

import argparse
import os
import re
import shlex
import shutil
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest

from jobcache.shared_fs import spool
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.options.definitions import build_parser
from jobfit.options.epilogs import EPILOGS
from support.jobs import hour_of
from support.public_commands import FILES
from support.rig import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INPUTS = {
    "job.sh": "#!/bin/sh\n#SBATCH --mem=4G\n./solve\n",
    "jobs.txt": FILES["log.csv"],
    "use.csv": "job,t_s,mem_mib\n" + "".join(f"{job},0,100\n{job},60,20\n" for job in range(1, 9)),
    "nodes.csv": FILES["nodes.csv"],
    "quotes.csv": "name,category,mem_gb,cores,price\nsmall,cpu,16,4,60000\nlarge,cpu,64,8,100000\n",
    "runs.txt": "3000\n3300\n3500\n3600\n14000\n",
}
# What a command must print for these inputs and the three stored jobs. The first key that its words hold counts.
PRINTS = {
    "--mail": r"Would mail 1 user",
    "--until": r"No measured job|3 jobs",  # the manual's dates are fixed, and the jobs' are not
    "report": r"of the 60 that were asked for\.\n3 jobs",
    "why": r"4711(?s:.*)reservation +64 GiB",
    "cache": r"solve +4711",
    "top": r"0 jobs: 0 idle",
    "explain": r"reservation +4 GiB",
    "check": r": ok ",
    "replay": r"8 jobs ran(?s:.*)freed GB-hours +[1-9]",
    "import": r"8 of them new; 0 bad rows",
    "simulate": r"completed +8",
    "procure": r"4 small +240,000",
    "walltime": r"54.3% less than asking for 3h53m20s",
    "insitu": r"sbatch",
    "install": r"JobSubmitPlugins|LSB_ESUB_METHOD",
    "backup": r"Wrote 3 runs",
    "restore": r"Restored 3 runs",
}
# How the file of each of these options must start.
WRITES = {
    "--html": rb"(?i)<!doctype html",
    "--plot": rb"\x89PNG",
    "--prometheus": rb"# HELP jobfit_",
    "--csv": rb"\w+,",
}


def commands_in(text):
    """Yield the arguments of each jobfit command in the sh blocks, less comments, redirections and other commands."""
    for block in re.findall(r"^ *```sh\n(.*?)^ *```", text, re.M | re.S):
        for line in textwrap.dedent(block).replace("\\\n", " ").splitlines():
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split, words = True, []
            for word in [*lexer, ";"]:
                if word.strip(";&|<>") or not word:
                    words.append(word)
                    continue
                while words and re.fullmatch(r"sudo|\w+=.*", words[0]):
                    del words[0]
                if words and Path(words[0]).name == "jobfit":
                    yield tuple(words[1:])
                words = []


def parse(words):
    """Parse with the real parser, but take no abbreviation for a flag."""
    parsers = [top := build_parser()]
    for parser in parsers:
        parser.allow_abbrev = False
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
    return top.parse_args(words)


def needs_cluster_or_root(words):
    return bool({"--from", "--on", "--restore", "profile", "serve", "doctor"} & set(words))


COMMANDS = sorted({words for page in PAGES for words in commands_in(page.read_text())})


@pytest.fixture
def machine(jobfit, tmp_path, monkeypatch):
    """Make the inputs and three finished jobs. Return the options that keep a command away from any real cluster."""
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, text in INPUTS.items():
        jobfit.file(name, text)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    records = []
    for number in range(3):
        run, decision = hour_of(number, "sbatch -c 64 --mem=64G --wrap ./solve", uid=os.getuid())
        ended = time.time() - 60 * (3 - number)
        records += [replace(run, job_id=str(4709 + number), started=ended - 20 * 3600, ended=ended)]
        records += [replace(decision, time=ended - 20 * 3600)]
    spool.write_batch(Places.of(Site(), tmp_path / "state").spool, records)
    return "--site", jobfit.file("site.yaml", f"slurm: {{directory: {tmp_path}}}")


def localised(word, directory):
    """Put an absolute path under the directory, and this user in the place of the manual's."""
    if not word.startswith("/"):
        return str(os.getuid()) if word == "alice" else word
    path = directory / word.lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def test_commands_are_found_in_any_place_of_a_block():
    page = """
1. A step:

   ```sh
   jobfit why '4711[3]'  # jobfit top
   sacct -P | sudo A=b jobfit import \\
       - >log && .venv/bin/jobfit check
   install -o jobfit /shared/jobfit
   ```

```
jobfit says this
```
"""
    assert list(commands_in(page)) == [("why", "4711[3]"), ("import", "-"), ("check",)]
    assert len(COMMANDS) > 25


@pytest.mark.parametrize("line", ["reprot", "report --sinc 1d", "cache drop", "replay --from pbs", "simulate"])
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(SystemExit):
        parse(line.split())


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_parser_takes(words):
    assert parse(words).command in words


@pytest.mark.parametrize("words", [words for words in COMMANDS if not needs_cluster_or_root(words)], ids=" ".join)
def test_it_runs_as_written(words, jobfit, machine, tmp_path):
    expected = next((pattern for word, pattern in PRINTS.items() if word in words), None)
    assert expected is not None, "say in PRINTS what it prints, or name it in needs_cluster_or_root"
    words = [localised(word, tmp_path) for word in words]
    if "restore" in words:
        jobfit(*machine, "backup", words[-1])
    printed = jobfit(*machine, *words).out
    assert re.search(expected, printed), printed
    for option, name in zip(words, words[1:]):
        if option in WRITES:
            assert re.match(WRITES[option], Path(name).read_bytes())


def test_the_help_of_report_names_every_column_of_its_csv(jobfit, machine):
    columns = jobfit(*machine, "report", "--csv", "-").out.splitlines()[0].split(",")
    assert len(columns) > 10
    assert set(columns) - set(re.findall(r"\w+", EPILOGS["report"])) == set()
