"""`bsub < script`, which LSF shows to the esub on one line."""

import pytest

from esub.lsf.syntax.parm import with_line_breaks
from support.deciding import decide


@pytest.mark.parametrize(
    ("script", "label"),
    [
        ("\n    #!/bin/sh\n    ./solve\n", "solve"),
        ("./prepare\n  # the long part\nmpirun ./solve\n", "prepare, solve"),
        ("./prepare  # it's quick\n./solve\n", "prepare, solve"),
        ("./prepare\n\t# next\n./solve\n", "prepare, solve"),
        ("cat >deck <<END\ntitle of the deck\nEND\n./solve deck\n", "cat, solve"),
    ],
)
def test_a_comment_or_a_document_ends_with_its_line(script, label):
    assert decide("bsub -M 4000", stdin=script).decision.label == label


@pytest.mark.parametrize("command", ["a; b # last", "python -c 'a = 1 #x; b'; c", "a $# ${#b} c#d; e", "a # b; c\nd"])
def test_a_command_line_is_left_as_it_is(command):
    assert with_line_breaks(command) == command
