"""`jobfit install lsf` lets the packaged services run LSF's commands."""

import os
from argparse import Namespace

import pytest

from jobfit.admin import install
from jobfit.commands.install import execute
from jobfit.context import Context
from support.rig import ROOT

# These only make mounts. By systemd.exec(5), the others imply NoNewPrivileges or take root's capabilities away.
ALLOW_SETUID = {"ProtectSystem", "ProtectHome", "PrivateTmp", "ProtectControlGroups"}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("{}")
    (tmp_path / "jobfit.conf").touch()
    monkeypatch.setattr(install, "ETC", tmp_path)
    monkeypatch.setattr(install, "TMPFILES", tmp_path / "jobfit.conf")
    monkeypatch.setattr(install, "UNITS", tmp_path / "system")

    def run(scheduler="lsf"):
        context = Context(tmp_path / "site.yaml", None, tmp_path / "state")
        assert execute(context, Namespace(scheduler=scheduler, directory=tmp_path / "hooks", json=False)) == 0
        return {path.parent.name: path.read_text() for path in tmp_path.glob("system/*/lsf.conf")}

    return run


@pytest.fixture
def top(tmp_path, monkeypatch):
    top = tmp_path / "lsf 100%"
    top.mkdir()
    (top / "lsf.conf").write_text(f"LSF_SERVERDIR={top}\n")
    for program in ("bqueues", "eauth"):
        (top / program).touch(0o755)
    monkeypatch.setenv("LSF_ENVDIR", str(top))
    monkeypatch.setenv("PATH", f"{top}:{os.environ['PATH']}")
    return top


def settings_of(text):
    return dict(line.partition("=")[::2] for line in text.splitlines() if "=" in line and not line.startswith("#"))


def test_the_services_get_lsfs_variables_and_keep_their_sandbox(installed, top):
    drop_ins, escaped = installed(), str(top).replace("%", "%%")
    assert set(drop_ins) == {f"jobfit-{name}.service.d" for name in ("submit", "steward", "sidecar", "limits")}
    for text in drop_ins.values():
        assert f'Environment="LSF_ENVDIR={escaped}"\n' in text
        assert f'Environment="PATH=/usr/local/bin:/usr/bin:/bin:{escaped}"\n' in text
        assert "NoNewPrivileges" not in text


@pytest.mark.parametrize("service", ["submit", "steward"])
def test_every_setting_that_forbids_a_setuid_eauth_is_lifted(installed, top, service):
    (top / "eauth").chmod(0o4755)
    unit = (ROOT / f"etc/systemd/jobfit-{service}.service").read_text()
    sandbox = settings_of(unit.partition("User=jobfit\n")[2].partition("[Install]")[0])
    lifted = settings_of(installed()[f"jobfit-{service}.service.d"])
    assert {name for name in sandbox if lifted.get(name) not in ("no", "", "~")} == ALLOW_SETUID


def test_with_no_lsf_in_the_environment_the_admin_is_told(installed, capsys):
    assert installed() == {}
    assert "will lower nothing. Source the cluster's profile" in capsys.readouterr().err
