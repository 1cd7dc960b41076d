"""Idle GPU jobs on real Slurm, with a stand-in for NVML and a real SMTP server."""

import email
import email.policy
import json
import shutil
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller

from support import gpus, site
from support.rig import wait_for

LIBRARY, SITE_FILE = Path("/run/nvml"), Path("/etc/jobfit/site.yaml")
POLICY = """
rules:
  - {name: idle-gpus, match: {gpus: {min: 1}}, idle: {of: gpus, after: 20s, then: mail}}
  - {name: strict, match: {name: "strict*"}, idle: {of: gpus, after: 20s, then: cancel}}
"""


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"

    def about(self, job):
        return [mail["Subject"].partition(":")[0] for _, mail in self if f"job {job} " in mail.get_content()]


@pytest.fixture
def inbox():
    """The steward has no `mail` in site.yaml, so it hands mail to this machine's port 25."""
    inbox, before = Inbox(), SITE_FILE.read_text()
    server = Controller(inbox, hostname="127.0.0.1", port=25, ready_timeout=60)
    server.start()
    gpus.stand_in(LIBRARY, 4)
    (LIBRARY / "gpu3/mig").touch()
    path_file = Path(site.root("python3 -c 'import site; print(site.getsitepackages()[0])'").strip(), "nvml.pth")
    path_file.parent.mkdir(parents=True, exist_ok=True)
    path_file.write_text(f"{LIBRARY}\n")
    SITE_FILE.write_text(before + "node: {report_interval: 5s}\n")
    try:
        with site.policy(POLICY):
            site.root("systemctl restart jobfit-sidecar jobfit-steward")
            yield inbox
    finally:
        SITE_FILE.write_text(before)
        path_file.unlink()
        site.root("scancel --user=alice; systemctl stop jobfit-steward; systemctl restart jobfit-sidecar")
        shutil.rmtree(LIBRARY)
        server.stop()


def start(name, gpu, percent):
    script = site.script(site.HOME / f"{name}.sh", f"{gpus.using(LIBRARY, gpu, 900, percent)}; sleep 900")
    return site.sbatch(f"-J {name} --gpus=1 --mem=100 -t 20", script)


@pytest.mark.long
def test_an_idle_gpu_job_is_shown_mailed_of_and_cancelled_only_by_a_rule_that_says_so(inbox):
    idle, strict, busy, unknown = map(start, ("idle", "strict", "strict-busy", "strict-mig"), range(4), (0, 0, 90, 0))
    wait_for(lambda: inbox.about(strict) == ["Idle", "Cancelled"], "the second mail", 300)
    wait_for(lambda: site.show(strict)["JobState"] == "CANCELLED", "the cancel")
    assert [site.show(job)["JobState"] for job in (idle, busy, unknown)] == ["RUNNING"] * 3
    assert [inbox.about(job) for job in (idle, busy, unknown)] == [["Idle"], [], []]
    assert {address.partition("@")[0] for recipients, _ in inbox for address in recipients} == {"alice"}

    shown = {job["job_id"]: job for job in json.loads(site.alice("jobfit", "top", "--idle", "--json").stdout)["jobs"]}
    assert (shown.keys() - {strict}, shown[idle]["gpu_mem_mib"]) == ({idle}, 900)
    assert idle not in site.root("as-user bob jobfit top")
    why = site.alice("jobfit", "why", busy).stdout
    assert ("1, 90% busy" in why, "at most 90%" in why) == (True, True), why
    assert 'it was cancelled, by rule "strict"' in site.alice("jobfit", "why", strict).stdout
    print(site.root("jobfit top"), why, inbox[0][1])
