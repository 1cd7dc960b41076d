"""The submissions in tests/cases, through the same code as the hooks."""

import itertools
import json
import re
from pathlib import Path

import pytest

from esub.lsf import adapter
from esub.lsf.syntax.parm import COMMAND, parse_parm
from esub.lsf.syntax.resreq import parse_resreq, with_memory
from esub.request import Unreadable
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Resources
from jobcore.site.model import LsfSite, Site
from jobfit.client.hook_emulation import Result
from support.deciding import counter_for, decide, knowing
from support.rig import ROOT

CASES = ROOT / "tests/cases"
CAPTURES = CASES / "lsf-captures"


def cases(name):
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, (CASES / name).read_text().splitlines())]


def decide_case(case, root, monkeypatch, **options):
    def here(text):
        return (
            text.replace("/projects/", f"{root}/projects/", 1)
            if " " not in text
            else re.sub(r"(?<![\w/])/projects/", f"{root}/projects/", text)
        )

    cwd = Path(here(case.get("cwd", "/projects/")))
    files = dict(case.get("files", {}))
    if case["scheduler"] == "slurm" and "script" in case:
        files["job.sh"] = case["script"]
    cwd.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cwd / name).write_bytes(here(text).encode())
    monkeypatch.chdir(cwd)
    site = Site(lsf=LsfSite(**case.get("site", {})))
    stdin = here(case.get("script", ""))
    return decide(list(map(here, case["argv"])), site=site, environment=case.get("env"), stdin=stdin, **options)


@pytest.mark.parametrize("case", cases("requests.jsonl"))
def test_a_request_is_read_as_its_scheduler_reads_it(case, tmp_path, monkeypatch):
    decision = decide_case(case, tmp_path, monkeypatch).decision
    assert decision.requested.to_json() == case["expect"]
    assert decision.outcome.granted == decision.requested


@pytest.mark.parametrize("case", cases("edge.jsonl"))
def test_what_cannot_be_read_or_totalled_gets_no_learned_value(case, tmp_path, monkeypatch):
    case = {"files": {"job.sh": "#!/bin/sh\n#BSUB -M 100\n./solve\n"}, **case}
    try:
        result = decide_case(case, tmp_path, monkeypatch, knowledge=knowing(50))
    except Unreadable as error:
        result = Result(passed=str(error))
    if case["outcome"] == "rejected":  # the scheduler's own error must reach the user
        assert (result.decision, result.edits) == (None, {})
    if result.decision:
        assert result.decision.requested.reservation_mib is UNKNOWN
        assert result.decision.outcome.granted == result.decision.requested
        assert set(result.edits) <= {"admin_comment", "LSB_SUB_JOB_DESCRIPTION"}
    else:
        assert result.passed


@pytest.mark.parametrize("case", cases("signatures.jsonl"))
def test_signatures(case, tmp_path, monkeypatch):
    signatures = [decide_case(job, tmp_path, monkeypatch).decision.signature for job in case["jobs"]]
    for first, second in itertools.combinations(signatures, 2):
        assert (first == second) == (case["relation"] == "same")


CAPTURED = {
    "01": Resources(),
    "02": Resources(4, 8000, 8000, 5400),
    "03": Resources(UNKNOWN, 100, hosts=UNKNOWN),
    "05": Resources(limit_mib=100),
    "06": Resources(2, ABSENT, 4000, 1800),
    "07": Resources(1, ABSENT, 100, 1800),
    "11": Resources(limit_mib=100, walltime_s=1200),
    "13": Resources(reservation_mib=4096),
    "16": Resources(limit_mib=100),
    "21": Resources(2, ABSENT, 20, hosts=UNKNOWN),
    "26": Resources(4, 1000, 900, hosts=UNKNOWN),
    **dict.fromkeys(("08", "09", "10", "14", "15", "17", "22", "23"), Resources()),
    **dict.fromkeys(("18", "19", "20", "25")),  # bmod and brestart
}


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*.parm")), ids=lambda path: path.stem)
def test_what_a_real_bsub_handed_an_esub(path):
    expected, parm = CAPTURED[path.name[:2]], parse_parm(path.read_text())
    reply = counter_for("teras")({"op": "lsf", "parm": path.read_text(), "cwd": "/"})
    if expected is None:
        assert reply == {"status": "ok"}
        return
    assert adapter.read_job(parm, Site(), "/", {}).request.resources == expected
    # Every form that a real LSF was seen to drop from a modify file is absent.
    for line in reply["modify"].splitlines():
        assert re.fullmatch(r'LSB_SUB_(RLIMIT_R\w+|\w*NUM_PROCESSORS)=([1-9]\d*|SUB_RESET)|LSB_SUB_\w+="[^"]*"', line)
    assert re.fullmatch(r'(\w+="[^"]*"\n)+', reply["environment"])


def test_a_command_keeps_its_quotes_and_line_breaks():
    assert parse_parm((CAPTURES / "22-newline-arg.parm").read_text())[COMMAND] == 'sh -c "echo a\necho b"'
    assert parse_parm((CAPTURES / "09-quotes.parm").read_text())["LSB_SUB_JOB_NAME"] == 'a "b" $c \\d'


def test_a_parameter_inside_a_command_is_not_a_parameter():
    parm = parse_parm('LSB_SUB_COMMAND_LINE="cat <<E\nLSB_SUB_RLIMIT_RSS=1\nE"\nLSB_SUB_RLIMIT_RSS=900\n')
    assert parm == {COMMAND: "cat <<E\nLSB_SUB_RLIMIT_RSS=1\nE", "LSB_SUB_RLIMIT_RSS": "900"}


def test_a_script_on_stdin_has_the_signature_that_explain_gives_it(monkeypatch):
    monkeypatch.chdir("/")
    reply = counter_for("default")({"op": "lsf", "parm": (CAPTURES / "06-spooled-script.parm").read_text(), "cwd": "/"})
    explained = decide("bsub -H", stdin=(CAPTURES / "06-07-08-input-script.txt").read_text())
    assert json.loads(reply["record"])["signature"] == explained.decision.signature


@pytest.mark.parametrize("line", (CAPTURES / "resreq-accepted.txt").read_text().splitlines())
def test_a_rewrite_adds_no_syntax_to_a_requirement(line):
    text, _, verdict = line.partition(" => ")
    resreq = parse_resreq(text, 1)
    if resreq.no_total:
        assert "Bad" in verdict
        return
    rewritten = with_memory(resreq, 77, {})
    assert parse_resreq(rewritten, 1).memory.mib == 77
    assert set(re.findall(r"[,/|{]|MB", rewritten)) <= set(re.findall(r"[,/|{]|MB", text))
    assert rewritten.count("rusage") == 1


def test_absent_unlimited_and_unknown_are_kept_apart():
    memory = [
        decide(f"sbatch {option} --wrap x").decision.requested.reservation_mib
        for option in ("", "--mem=0", "-n4 --mem=1G")
    ]
    assert memory == [ABSENT, UNLIMITED, UNKNOWN]
