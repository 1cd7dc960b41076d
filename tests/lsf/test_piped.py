"""Scripts that are piped to a real bsub."""

import pytest


@pytest.mark.parametrize(
    ("script", "label"),
    [
        ("\n    #!/bin/sh\n    sleep 1\n", "sleep"),
        ("sort /dev/null  # it's quick\n\n  # the long part\nsleep 1\n", "sort, sleep"),
        ("cat <<END\nsecret words\nEND\nsleep 1\n", "cat, sleep"),
    ],
)
def test_a_piped_script_is_read_past_a_comment_or_a_document(lsf, script, label):
    job = lsf.bsub(input=script)
    lsf.finish(job)
    assert lsf.rig.job_history(job).decision.label == label
