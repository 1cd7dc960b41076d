"""A log that is not UTF-8 gives the same figures as one that is."""

import json

import pytest

from jobcore.site.model import Site
from jobfit.cli import dispatch
from jobfit.logs.log import Log


def sacct(whose):
    text = "JobID;User;Account;Partition;JobName;WorkDir;State;Submit;Start;End;Elapsed;NCPUS;NTasks;ReqMem;MaxRSS\r\n"
    for day, (user, name) in enumerate([whose[0]] * 5 + [whose[1]], 1):
        times = f"COMPLETED;2025-03-0{day}T08:00:00;2025-03-0{day}T08:00:00;2025-03-0{day}T09:00:00;01:00:00"
        text += f"{day};{user};thé;groß;{name};/é;{times};4;;32G;\r\n"
        text += f"{day}.batch;;;;batch;;{times};4;1;;{'20G' if day == 6 else '300M'}\r\n"
    return text


@pytest.mark.parametrize(
    ("whose", "users"), [([("möller", "fit"), ("müller", "fit")], 2), ([("ann", "cé.sh"), ("ann", "cè.sh")], 1)]
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_names_that_differ_by_an_accent_stay_apart(tmp_path, capsys, whose, users, encoding):
    (tmp_path / "log").write_bytes(sacct(whose).encode(encoding))
    assert dispatch(["--state", str(tmp_path), "replay", "--json", str(tmp_path / "log")]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (len(answer["by_user"]), answer["signatures"], answer["newly_undersized"]) == (users, 2, 0)


def test_such_names_can_be_stored_and_shown(tmp_path, capsys):
    log, page, grants = (tmp_path / name for name in ("log", "page.html", "grants.csv"))
    log.write_bytes(sacct([("möller", "cé.sh"), ("müller", "cè.sh")]).encode("cp1252"))
    state = ["--state", str(tmp_path / "state")]
    assert dispatch([*state, "replay", str(log), "--html", str(page), "--grants", str(grants)]) == 0
    assert r"m\xf6ller" in page.read_text()
    assert dispatch([*state, "import", str(log)]) == 0
    capsys.readouterr()
    assert dispatch([*state, "replay"]) == 0
    assert r"m\xfcller" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("pads", ["bytes", "characters"])
def test_accents_do_not_shift_columns_of_a_fixed_width(tmp_path, encoding, pads):
    def line(job, name, *rest):
        width = 12 - (len(name.encode(encoding)) - len(name)) * (pads == "bytes")
        return f"{job:<10} {name:>{width}} " + " ".join(f"{cell:>10}" for cell in rest) + " \n"

    text = line("JobID", "JobName", "MaxRSS", "State", "Elapsed") + line("-" * 10, "-" * 12, *["-" * 10] * 3)
    text += line("1", "éééé", "123456789K", "COMPLETED", "1-01:00:00")
    (tmp_path / "log").write_bytes(text.encode(encoding))
    assert [(job.peak_mib * 1024, job.elapsed_s) for job in Log(tmp_path / "log", Site())] == [(123456789, 90000)]


def test_half_a_character_in_json_does_not_cost_the_job(tmp_path):
    (tmp_path / "log").write_text(r'[{"name": "a\ud83d", "peak_mib": 1, "elapsed_s": 1}]')
    assert [job.name for job in Log(tmp_path / "log", Site())] == ["a?"]


@pytest.mark.parametrize(
    "text",
    [
        "job,name,peak_mib,elapsed_s\n7,a b,1,1\n7,a\u00a0b,1,1\n",
        json.dumps(
            [
                {"job": job, "name": f"a{gap}b", "peak_mib": 1, "elapsed_s": 1}
                for job, gap in ((7, " "), (7.0, "\u00a0"))
            ]
        ),
    ],
)
def test_a_no_break_space_or_a_needless_point_changes_nothing(tmp_path, text):
    (tmp_path / "log").write_text(text)
    plain, pasted = Log(tmp_path / "log", Site())
    assert plain == pasted
