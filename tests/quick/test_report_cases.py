"""The file cases of cases/reports.jsonl and cases/logs.jsonl, each written after a public bug report or file."""

import json
import time

import pytest

from jobfit import cli
from support.rig import ROOT

FILES = [ROOT / "tests/cases" / name for name in ("reports.jsonl", "logs.jsonl")]
CASES = [json.loads(line) for path in FILES for line in path.read_text().splitlines()]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def in_its_folder(case):
        for name, text in case["files"].items():
            (tmp_path / name).write_text(text)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("TZ", case.get("env", {}).get("TZ", "UTC"))
        time.tzset()
        return cli.dispatch(["--state", str(tmp_path / "state"), *case["argv"]]), capsys.readouterr()

    yield in_its_folder
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_reported_file_is_read_right_or_named(run, case):
    (status, printed), expected = run(case), dict(case["expect"])
    if case.get("or_exit_0") and status == 0:
        assert "jobs" in json.loads(printed.out)
        return
    assert status == expected.pop("exit", 2 if case.get("or_exit_0") else 0), printed.err
    assert expected.pop("stderr", {"contains": ""})["contains"] in printed.err
    for key, value in expected.items():
        assert json.loads(printed.out)[key] == (pytest.approx(value, rel=0.02) if isinstance(value, float) else value)
