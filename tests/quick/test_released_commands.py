"""The flags and JSON keys of each release keep working. The lists in tests/samples/COMMIT/ are never changed."""

from jobfit.options.definitions import build_parser
from support import public_commands
from support.rig import ROOT


def test_every_released_flag_and_json_key_is_still_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = {line for path in ROOT.glob("tests/samples/*/commands.txt") for line in path.read_text().splitlines()}
    present = {*public_commands.flags(build_parser()), *public_commands.json_keys(tmp_path)}
    assert len(released) > 1000
    assert sorted(released - present) == []
