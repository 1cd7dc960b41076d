"""What one user can learn of, or do to, another."""

import json
import os
import subprocess

import pytest

from jobcore.units import MIB
from support.lab import is_close
from support.rig import Rig, as_user


@pytest.mark.long
def test_history_is_private(rig, workload):
    job = rig.launch(workload, "hold", 5, 100, user="alice")
    run = rig.finish(job)
    assert rig.json("why", "--json", job.job_id, user="alice")["signature"] == run.signature
    assert rig.jobfit("why", job.job_id, user="bob").returncode == 1
    refused = rig.jobfit("cache", "forget", "--user", "alice", run.signature, user="bob")
    assert (refused.returncode, "only root" in refused.stderr) == (1, True)
    readable = subprocess.run(
        ["find", rig.places.state, "-type", "f", "-readable"], capture_output=True, **as_user("bob")
    )
    assert {os.path.basename(path) for path in readable.stdout.split()} <= {
        b"compiled.json",
        b"submit.lock",
        b"sidecar.lock",
    }


def test_a_copied_tag_is_not_used_for_learning(rig, workload):
    job = rig.dispatch(rig.bsub(workload, "hold", 5, 100, user="alice"), user="bob")
    assert rig.finish(job).signature is None


@pytest.mark.long
def test_without_privilege_the_loop_works_on_what_proc_gives(workload):
    home = "/run/home/alice/try"
    with Rig(home) as own:
        os.chown(home, 64003, 64003)
        script = f"{workload} share 60 1500 4; {workload} readers 2 1; exit 3"
        done = own.jobfit("run", "--report", f"{home}/report", "--", "bsub", script, user="alice")
    with open(f"{home}/report") as file:
        report = json.load(file)
    usage = report["usage"]
    assert (done.returncode, done.stderr, usage["exit_code"]) == (3, "", 3)
    assert is_close(usage["demand_mib"], 60)
    assert abs(usage["read_chars"] - 4 * MIB) < MIB / 16
    assert (usage["swapin_delay_s"], usage["tasks"]) == (None, None)
    assert "CAP_NET_ADMIN" in report["unknown"][0]
