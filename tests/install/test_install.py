"""The loop on a real simulator, from an installation outside the checkout. These need the package index."""

import json
import shutil
import subprocess
import sys

import pytest

from support.rig import ROOT


def call(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the files as they are now, committed or not."""
    copy = tmp_path / "clone"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        call("git", *words.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_jobfit_sizes_a_simulation(clone, tmp_path, source):
    package = f"git+{clone.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
        (package,) = (tmp_path / "dist").glob("*.whl")
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", "--quiet", package)
    shutil.copy(clone / "examples/ladder.cir", tmp_path)
    shutil.rmtree(clone)

    def jobfit(*arguments):
        return call(tmp_path / "venv/bin/jobfit", "--state", "state", *arguments, cwd=tmp_path)

    request = ("bsub", "-M", "4000", "-R", "rusage[mem=4000]")
    for _ in range(4):
        assert "delay " in jobfit("run", "--report", "report", "--", *request, "ngspice", "-b", "ladder.cir")
    report = json.loads((tmp_path / "report").read_text())
    demand = report["usage"]["demand_mib"]
    assert demand <= report["granted"]["mem_reserve_mib"] <= 1.5 * demand + 64
    assert report["granted"]["mem_limit_mib"] == 4000
    assert "R_predict" in jobfit("why")
    assert json.loads(jobfit("explain", "--json", "--", *request, "sort", "ladder.cir"))["changes"] == []
    assert ": ok" in jobfit("--policy", "teras", "check")
    assert "JOB_STARTER" in jobfit("install", "lsf", "hooks")


def test_the_readmes_first_command_works_in_a_fresh_clone(clone):
    output = call(clone / "examples/demo")
    assert output.count("\ndelay") >= 4
    assert "R_predict" in output
