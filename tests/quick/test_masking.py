"""Text from a user or a file stays text on its way to a terminal or a log."""

import io
import logging
import sys

import pytest

from jobcore import masking
from jobcore.errors import InputError
from jobfit import cli
from jobfit.output import views

HOSTILE = "a\nb\rc\x1b[2Jd\x9be\u202ef\u2066g\u200bh\u2028i\x85j\tk\U000e0041l"
SHOWN = "a b?c?[2Jd?e?f?g?h?i?j?k?l"


def test_breaks_escapes_and_format_characters_are_masked():
    assert masking.one_line(HOSTILE) == SHOWN


def test_the_letters_of_any_script_are_kept():
    assert masking.one_line("möller 設計 مرحبا €") == "möller 設計 مرحبا €"


def test_a_byte_that_is_not_utf8_is_shown_by_its_number():
    assert masking.one_line(b"m\xf6ller".decode(errors="surrogateescape")) == r"m\xf6ller"


def test_a_cell_and_a_title_keep_to_their_row():
    table = views.table([(HOSTILE, 1)], (HOSTILE, "n"))
    assert [line.split("  ")[0] for line in table.split("\n")] == [SHOWN, SHOWN]
    assert masking.lines([HOSTILE, table]) == f"{SHOWN}\n{table}"


def test_an_error_has_one_line_for_each_of_its_parts():
    assert str(InputError(HOSTILE, "Mend it")) == f"{SHOWN}\nMend it"


def test_output_that_no_command_has_masked_is_masked():
    text = io.StringIO(newline="")
    print("a\x1b[2J\u202e\rb\nrow\r\n", end="", file=masking.MaskedOutput(text))
    assert text.getvalue() == "a?[2J??b\nrow\r\n"


def test_a_log_message_cannot_forge_another_even_in_a_traceback():
    try:
        raise ValueError("x\njobfit steward: all is well\x1b")
    except ValueError:
        record = logging.LogRecord("n", logging.ERROR, "", 1, "job %s", (HOSTILE,), sys.exc_info())
    first, *rest = masking.LogFormatter("jobfit steward: %(message)s").format(record).split("\n")
    assert first == f"jobfit steward: job {SHOWN}"
    assert rest[-1] == "    jobfit steward: all is well?"


def test_replay_keeps_a_name_with_a_line_break_in_its_cell(tmp_path, capsys):
    log = tmp_path / "sacct.txt"
    log.write_text(
        "JobID|User|JobName|State|Elapsed|NCPUS|ReqMem|MaxRSS\n"
        "1|bob|x\nsaved: 9999\u202e|COMPLETED|01:00:00|1|8G|\n1.batch||batch|COMPLETED|01:00:00|1||1000000K\n"
    )
    assert cli.dispatch(["--state", str(tmp_path / "state"), "replay", str(log)]) == 0
    assert "x saved: 9999?" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["replay"], ["walltime", "--samples"], ["insitu", "--spec"]])
def test_the_name_of_a_missing_file_is_masked(command, tmp_path, capsys):
    assert cli.dispatch(["--state", str(tmp_path), *command, HOSTILE]) == 2
    assert f"jobfit: {SHOWN}: " in capsys.readouterr().err
