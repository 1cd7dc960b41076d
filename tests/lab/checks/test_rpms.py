"""From `rpm -i` of the last release, through an upgrade, to `rpm -e`. A two-node Slurm uses the installed files."""

import json
import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path

from support.installed import ETC, RPMS, Installed, rpm
from support.rig import ROOT, wait_for
from support.slurm import ETC as SLURM
from support.slurm import Slurm

SITE = """
deadlines: {submit: 30s, start: 60s}
server_types:
  small: {hosts: node1}
  large: {hosts: node2}
"""
POLICY = "rules: [{name: edited, reservation: predicted}]\n"


def test_install_learn_upgrade_and_remove(tmp_path, workload, figure):
    for file in map(Path, ("/etc/passwd", "/etc/group")):
        file.write_text(re.sub(r"(?m)^jobfit:.*\n", "", file.read_text()))
    subprocess.run(["sysctl", "-qw", "kernel.task_delayacct=0"], check=True)
    SLURM.mkdir(exist_ok=True)
    before = sorted(SLURM.iterdir())
    rpm("-i", RPMS / "system.rpm", *(RPMS / "1").iterdir())
    assert os.stat("/var/lib/jobfit").st_uid == os.stat("/run/jobfit").st_uid == pwd.getpwnam("jobfit").pw_uid
    assert (sorted(SLURM.iterdir()), "mode: shadow" in (ETC / "policy.yaml").read_text()) == (before, True)
    assert Path("/proc/sys/kernel/task_delayacct").read_text() == "1\n"

    os.mkdir("/run/shared", 0o700)
    shutil.chown("/run/shared", "jobfit", "jobfit")
    (ETC / "site.yaml").write_text(
        (ETC / "site.yaml").read_text().replace("# shared: /shared/jobfit", "shared: /run/shared") + SITE
    )
    (ETC / "policy.yaml").write_text(POLICY)
    with Slurm(Installed(tmp_path)) as slurm:
        assert not [hook.name for hook in SLURM.iterdir() if hook.is_file() and str(ROOT) in hook.read_text()]
        script = slurm.script(
            f"#SBATCH --mem=1000 -p both\n{workload} hold $((${{SLURMD_NODENAME#node}} * 60 - 30)) 500"
        )

        def granted():
            jobs = (slurm.sbatch("--hold", "-w", node, script) for node in ("node1", "node2"))
            return [int(slurm.show(job)["MinMemoryNode"].rstrip("M")) for job in jobs]

        runs = [
            slurm.finish(job)
            for job in [slurm.sbatch("--array=1-3", "-w", node, script) for node in ("node1", "node2")]
        ]
        assert [(run.server_type, run.usage.swapin_delay_s, run.unknown) for run in runs] == [
            ("small", 0, ()),
            ("large", 0, ()),
        ]
        small, large = wait_for(lambda: (sizes := granted()) and max(sizes) < 1000 and sizes, "both values")
        figure(f"{small} MiB on the small type and {large} MiB on the large")
        assert 30 < small < 90 < large < 200
        own, others = (
            json.loads(slurm.run("jobfit", "cache", "list", "--json", user=user).stdout) for user in ("alice", "bob")
        )
        assert (len(own["signatures"][0]["estimates"]), others["signatures"]) == (2, [])

        queued = slurm.sbatch("--hold", "-w", "node1", script)
        rpm("-U", *(RPMS / "2").iterdir())
        for service in ("collector", "sidecar", "submit"):
            slurm.rig.stop(service)
            slurm.rig.start(service)
        wait_for(lambda: granted() == [small, large], "the same values through the old hooks")
        assert (ETC / "policy.yaml").read_text() == POLICY
        slurm.run("scontrol", "release", queued)
        run = slurm.finish(queued)
        assert (run.usage.exit_code, run.requested.memory_mib, run.granted.memory_mib) == (0, 1000, small)
        assert rpm("-qa", "jobfit-*", "--qf", "%{RELEASE}") == "22222"

        assert "Traceback" not in "".join(map(slurm.rig.log, slurm.rig.services))
        slurm.rig.__exit__()
        rpm("-e", *(f"jobfit-{part}" for part in ("common", "submit", "node", "collector", "plan")))
        assert not any(map(os.path.exists, ("/usr/lib/jobfit", "/usr/bin/jobfit")))
        assert ((ETC / "policy.yaml.rpmsave").read_text(), os.path.exists("/var/lib/jobfit/private/store.db")) == (
            POLICY,
            True,
        )
        subprocess.run([SLURM / "jobfit-health-check"], check=True)
        job = slurm.sbatch("--mem=1000", "--wrap", "echo $SLURM_MEM_PER_NODE")
        slurm.wait(job)
        assert slurm.output(job) == "1000\n"
