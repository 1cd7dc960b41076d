"""What one user tells jobfit changes nothing that is shown of another's job, and a node that is cut off says so."""

import json
import os
import subprocess
from dataclasses import replace

from jobcache.shared_fs import spool
from jobcore.service import wire
from support.deciding import made_up_run
from support.rig import Rig, wait_for


def tell(rig, name, uid, count):
    (rig.places.faults / name).write_text("." * count)
    os.chown(rig.places.faults / name, uid, uid)


def test_a_user_cannot_count_faults_that_only_a_service_can_see(tmp_path):
    rig = Rig(tmp_path)
    rig.places.prepare()
    for kind in ("damaged-batch", "lost-store", "clock-ahead", "internal-error"):
        tell(rig, f"{kind}.1", 61001, 9)
    os.symlink("x" * 100, rig.places.faults / "service-down.1")
    assert rig.json("report", "--json")["faults"] == {}


def test_what_a_users_hooks_count_is_shown_under_that_users_name(tmp_path):
    with Rig(tmp_path) as rig:
        rig.install()
        tell(rig, "service-down.61002", 61001, 900)  # under another's number
        tell(rig, "service-down.other", 61002, 3)
        (rig.places.faults / "junk").mkdir()
        line = "on the word of 61001 (900), 61002 (3)"
        for command in (["doctor"], ["report"], ["report", "--html", "-"]):
            assert line in rig.jobfit(*command).stdout
        rig.start("submit", "collector")
        wait_for(lambda: not any(rig.places.faults.iterdir()) and line in rig.jobfit("doctor").stdout)


def test_a_run_that_claims_anothers_job_id_does_not_hide_that_job(tmp_path):
    rig = Rig(tmp_path)
    rig.places.prepare()
    runs = [replace(made_up_run(mib, at), uid=uid, job_id="77") for uid, mib, at in ((61002, 50, 1), (61001, 9, 2))]
    spool.write_batch(rig.places.outbox, runs)
    shown = rig.json("why", "--json", 77)
    assert [(job["user"], job["usage"]["demand_mib"]) for job in (shown, *shown["other_users_jobs"])] == [
        ("61001", 9),
        ("61002", 50),
    ]
    first, second = rig.jobfit("why", 77).stdout.split("Job 77")[1:]
    assert ("61001's" in first, "61002's" in second, "50 MiB" in second) == (True, True, True)
    assert rig.json("why", "--json", "--user", 61002, 77)["other_users_jobs"] == []


def test_doctor_fails_where_only_the_sidecar_cannot_see_the_shared_directory(tmp_path, mount):
    shared = mount(tmp_path / "shared")
    with Rig(tmp_path, site={"directories": {"shared": str(shared)}}) as rig:
        rig.install()
        hidden = ["unshare", "--mount", "sh", "-c", 'umount "$0" && exec "$@"', shared]
        rig.services["sidecar"] = subprocess.Popen([*hidden, *rig.service_command("sidecar")])
        wait_for(lambda: wire.answers(rig.socket("sidecar")))
        wait_for(lambda: "trouble" in wire.call(rig.socket("sidecar"), {"op": "ping"}, 20))
        findings = json.loads(rig.jobfit("doctor", "--json").stdout)["findings"]
    problems = [finding["text"] for finding in findings if finding["level"] == "problem"]
    assert any(text.startswith("the sidecar service cannot reach the shared filesystem") for text in problems)
