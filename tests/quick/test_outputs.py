"""No output replaces an input or one of jobfit's own files, and a write that fails leaves the earlier file."""

import argparse
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobfit.options.definitions import build_parser
from jobfit.options.values import OutputPath

JOBS = "job,user,name,peak_mib,request_mib,start,end,status\n" + "".join(
    f"{n},root,a,100,1000,{1700000000 + n * 100},{1700000060 + n * 100},completed\n" for n in range(5)
)
# Each is a command line that ends in an option for an output.
WRITERS = [
    "backup",
    "report --csv",
    "report --html",
    "report --prometheus",
    "replay jobs.csv --html",
    "replay jobs.csv --grants",
    "simulate --nodes nodes --jobs jobs.csv --csv",
    "simulate --nodes nodes --jobs jobs.csv --plot",
    "procure --quotes nodes --budget 1 --jobs jobs.csv --csv",
    "procure --quotes nodes --budget 1 --jobs jobs.csv --plot",
    "walltime --samples jobs.csv --plot",
    "insitu --spec jobs.csv --plot",
    "profile --compare jobs.csv --plot",
    "run --report",
]


@pytest.fixture
def site(jobfit):
    """The command, on a site with a store, a policy with a conf.d, a site file and hooks."""
    Path("conf.d").mkdir()
    jobfit.file("conf.d/more.yaml", "notices: true\n")
    options = ["--site", jobfit.file("site.yaml", "{}"), "--policy", jobfit.file("policy.yaml", "mode: shadow\n")]
    jobfit(*options, "import", jobfit.file("jobs.csv", JOBS))
    return lambda *words, **more: jobfit(*options, *words, **more)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_every_option_that_writes_a_file_is_known_as_an_output():
    commands = next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)).choices
    options = [(name, action) for name, command in commands.items() for action in command._actions]
    outputs = {(name, *action.option_strings) for name, action in options if action.type is OutputPath}
    assert outputs == {(line.split()[0], *line.split()[1:][-1:]) for line in WRITERS}
    assert not [
        each.dest for _, each in options if each.type is Path and (each.help or "").startswith(("write", "draw"))
    ]


@pytest.mark.parametrize("writer", WRITERS)
def test_no_command_writes_onto_the_store_or_the_policy(site, writer):
    os.symlink("state/private/store.db", "store.png")
    before = contents()
    for target in ("store.png", "policy.yaml"):
        assert "would be lost" in site(*writer.split(), target, status=2).err
    assert contents() == before


def test_every_file_of_an_installation_is_safe(site):
    site("install", "slurm", "hooks")
    site("backup", "nightly.db")
    site("off")
    before = contents()
    assert len(before) > 20
    for path in {*before, "state/private/store.db-wal", "state/shared/snapshot/new"} - {Path("jobs.csv")}:
        assert "would be lost" in site("report", "--csv", path, status=2).err
    assert contents() == before


@pytest.mark.parametrize("own", ["state/shared/key", "state/private/store.db", "conf.d/more.yaml", "site.yaml"])
def test_another_name_for_an_own_file_is_no_way_round(site, own):
    os.symlink(own, "soft")
    os.link(own, "hard")
    os.symlink(Path(own).parent, "directory")
    before = contents()
    for name in ("soft", "hard", f"directory/{Path(own).name}", f"state/../{own}", Path(own).absolute()):
        assert "would be lost" in site("backup", name, status=2).err
    assert contents() == before


def test_a_store_that_is_a_link_is_safe_under_its_real_name(site):
    shutil.move("state/private/store.db", "moved.db")
    os.symlink(Path("moved.db").absolute(), "state/private/store.db")
    for name in ("moved.db", "moved.db-wal"):
        assert "one of jobfit's own files" in site("backup", name, status=2).err


@pytest.mark.parametrize("writer", [line for line in WRITERS if "jobs.csv" in line])
def test_no_command_writes_onto_its_input(site, writer):
    os.link("jobs.csv", "jobs.png")
    assert "an input" in site(*writer.split(), "jobs.png", status=2).err
    assert Path("jobs.csv").read_text() == JOBS


def test_a_report_does_not_replace_the_script_of_its_job(site):
    Path("job.sh").write_text("#!/bin/sh\n")
    assert "an input" in site("run", "--report", "job.sh", "--", "sbatch", "./job.sh", status=2).err


def test_two_outputs_cannot_share_a_file(site):
    os.symlink("out", "link")
    assert "name one file" in site("report", "--csv", "out", "--html", "link", status=2).err
    assert not Path("out").exists()
    site("report", "--csv", os.devnull, "--html", os.devnull)


def test_redirections_count_as_inputs_and_outputs(site):
    def status(redirected):
        command = f'"$0" -m jobfit --state state --policy default {redirected}'
        return subprocess.run(["sh", "-c", command, sys.executable], capture_output=True).returncode

    assert (status("replay - --html jobs.csv <jobs.csv"), status("report --csv out >out")) == (2, 2)
    assert status("report --csv /dev/stdout >>jobs.csv") == 0
    assert Path("jobs.csv").read_text().startswith(JOBS + "user,")


@pytest.mark.parametrize("writer", ["report --csv", "replay jobs.csv --html", "replay jobs.csv --grants"])
def test_a_write_that_fails_leaves_the_earlier_file(site, monkeypatch, writer):
    def full(descriptor, real=os.fsync):
        if ".earlier." in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    Path("earlier").write_text("good")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in site(*writer.split(), "earlier", status=1).err
    assert (Path("earlier").read_text(), list(Path().glob(".earlier*"))) == ("good", [])


def test_an_output_goes_through_a_link_and_keeps_the_mode_of_its_file(site):
    Path("state/page").write_text("old")
    Path("state/page").chmod(0o640)
    os.symlink("state/page", "link")
    site("report", "--html", "link")
    assert "<html" in Path("state/page").read_text()
    assert (Path("link").is_symlink(), Path("state/page").stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize("writer", ["report --csv", "replay --html", "replay --grants", "backup"])
def test_a_new_file_that_names_other_users_jobs_is_private(site, writer):
    site(*writer.split(), "new")
    assert Path("new").stat().st_mode & 0o077 == 0


def test_no_output_becomes_a_part_of_the_policy(site):
    assert "one of jobfit's own files" in site("report", "--html", "conf.d/new.yaml", status=2).err
