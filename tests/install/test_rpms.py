"""The RPMs as files. The lab installs them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from jobfit.options.definitions import build_parser
from support.rig import ROOT


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def rpms(tmp_path_factory):
    return call(ROOT / "packaging/build-rpms", tmp_path_factory.mktemp("rpms")).split()


@pytest.fixture(scope="module")
def root(rpms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("root")
    for rpm in rpms:
        call("sh", "-c", 'rpm2cpio "$0" | cpio -id', rpm, cwd=directory)
    return directory


def test_rpmlint_finds_only_what_has_a_reason(rpms):
    assert len(rpms) == 5
    assert "0 errors, 0 warnings" in call("rpmlint", "--rpmlintrc", ROOT / "packaging/rpmlintrc", *rpms)


def test_insitu_comes_with_the_planning_tools(rpms):
    owners = [Path(rpm).name.split("-")[1] for rpm in rpms if "/jobfit/plan/insitu/" in call("rpm", "-qlp", rpm)]
    assert owners == ["plan"]


def test_the_rpms_for_rhel_8_need_only_what_its_python39_has(tmp_path):
    common = next(rpm for rpm in call(ROOT / "packaging/build-rpms", "--el8", tmp_path).split() if "common" in rpm)
    needs = {line.split()[0] for line in call("rpm", "--query", "--requires", common).splitlines() if "python" in line}
    assert needs == {"python39", "python39-pyyaml", "python39-psutil"}
    call("sh", "-c", 'rpm2cpio "$0" | cpio -id', common, cwd=tmp_path)
    assert (tmp_path / "usr/bin/jobfit").read_text().startswith("#!/usr/bin/python3.9 -I\n")
    home = tmp_path / "usr/lib/jobfit"
    assert not list(home.rglob("*.so"))
    for module in (yaml, psutil):
        (home / module.__name__).symlink_to(Path(module.__file__).parent)
    jobfit = [sys.executable, "-S", "-m", "jobfit", "--state", tmp_path / "state"]
    assert "Wrote" in call(*jobfit, "install", "slurm", tmp_path / "hooks", cwd=home)
    assert "4000 MiB" in call(*jobfit, "explain", "--", "sbatch", "--mem=4000", "--wrap", "true", cwd=home)


def test_systemd_accepts_the_units_and_rates_them_as_confined(root, tmp_path):
    for unit in (root / "usr/lib/systemd/system").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("=/usr/bin/jobfit", f"={root}/usr/bin/jobfit"))
    units = sorted(tmp_path.iterdir())
    assert call("systemd-analyze", "verify", *units, env={"MANPATH": f"{root}/usr/share/man", "PATH": "/usr/bin"}) == ""
    call(
        "systemd-analyze", "security", "--offline=true", "--threshold=50", *(u for u in units if u.suffix == ".service")
    )


def test_the_man_pages_are_well_formed_and_name_every_command_and_key(root):
    pages = {page.name: call("man", "--warnings", "-l", page) for page in root.glob("usr/share/man/*/*")}
    assert not [name for name, text in pages.items() if "troff:" in text]
    commands = re.findall(r"^    (\w+)", build_parser().format_help(), re.M)
    assert len(commands) > 10
    assert [command for command in commands if f"jobfit {command}" not in pages["jobfit.1.gz"]] == []
    assert ("raise_risky" in pages["jobfit-policy.5.gz"], "retention" in pages["jobfit-site.5.gz"]) == (True, True)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("ca", "cache"),
        ("--state why cache p", "pin"),
        ("serve ste", "steward"),
        ("tune --strategy g", "guided golden"),
        ("report --ht", "--html"),
        ("insitu --sp", "--spec"),
    ],
)
def test_completion(root, line, offers):
    script = f'. "$0"; COMP_WORDS=(jobfit {line}); '
    script += 'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _jobfit; echo "${COMPREPLY[*]}"'
    assert (
        call(shutil.which("bash"), "-c", script, root / "usr/share/bash-completion/completions/jobfit").strip()
        == offers
    )
