"""A real two-node Slurm in the lab's guest, with jobfit installed. The second node is a pair of namespaces."""

import contextlib
import os
import pwd
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from support.lab import CGROUPS, V2
from support.rig import Rig, as_user, wait_for

ETC, RUN = Path("/etc/slurm"), Path("/run/slurm")
POLICY = """
rules:
  - {name: learned, reservation: optimal, trials: off}
  - {name: short, match: {queue: main}, max: {walltime: 1d}, message: Use the partition long.}
  - {name: shadowed, match: {name: shadowed}, mode: shadow}
  - {name: tied, match: {name: tied}, memory_limit: reservation}
  - {name: sequences, match: {name: planned}, walltime: planned}
  - {name: narrow, match: {name: clamped}, max: {cpus: 2}, over_max: clamp}
  - {name: ratio, match: {name: balanced}, ratio: {memory_per_cpu: 100MiB}, environment: {PVM_VMID: "{decision}"}}
"""
SETTINGS = f"""
ClusterName=lab
SlurmctldHost=node1(127.0.0.1)
SlurmUser=slurm
StateSaveLocation={RUN}/state
SlurmctldPidFile={RUN}/slurmctld.pid
SlurmctldLogFile={RUN}/slurmctld.log
SlurmdSpoolDir={RUN}/spool-%n
SlurmdPidFile={RUN}/%n.pid
SlurmdLogFile={RUN}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
DefMemPerCPU=100
MessageTimeout=60
MailProg=/bin/true
MpiDefault=none
JobSubmitPlugins=lua
CliFilterPlugins=lua
TaskProlog={ETC}/jobfit-task-prolog
TaskEpilog={ETC}/jobfit-task-epilog
EpilogSlurmctld={ETC}/jobfit-epilog-slurmctld
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=16 RealMemory=8000
NodeName=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=16 RealMemory=8000
PartitionName=main Nodes=node1 Default=YES
PartitionName=long Nodes=node1
PartitionName=both Nodes=node1,node2
"""


class Slurm:
    def __init__(self, rig=None):
        if rig is None:
            site = {"directories": {"shared": "/run/lab/shared"}, "steward": {"interval": "3s"}}
            site["node"] = {"ceilings": True}  # since this Slurm holds no limits. The site guest's does
            os.makedirs("/run/lab/shared", mode=0o700)
            shutil.chown("/run/lab/shared", "jobfit", "jobfit")
            rig = Rig("/run/lab/slurm", POLICY, site, account="jobfit")
        self.rig, self.policy, self._daemons = rig, POLICY, []

    def __enter__(self):
        self.rig.install("slurm", ETC).start("submit", "sidecar", "collector")
        (ETC / "slurm.conf").write_text(SETTINGS)
        (ETC / "cgroup.conf").write_text(
            "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\n" if V2 else "CgroupPlugin=cgroup/v1\n"
        )
        if V2:  # what systemd would have done; Slurm 22.05 misreads the last controller, so that must not be memory
            (CGROUPS / "system.slice").mkdir(exist_ok=True)
            for directory in (CGROUPS, CGROUPS / "system.slice"):
                (directory / "cgroup.subtree_control").write_text("+cpuset +cpu +memory +pids")
        for directory in (RUN, RUN / "state"):
            directory.mkdir(exist_ok=True)
            shutil.chown(directory, "slurm")
        os.makedirs("/run/munge", exist_ok=True)
        with open(os.open("/run/munge/key", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as key:
            key.write(os.urandom(64))
        files = [f"--{name}-file=/run/munge/{name}" for name in ("key", "log", "seed")]
        subprocess.run(["munged", "--force", *files], check=True)
        self._daemon("slurmctld", "-D")
        self._daemon("slurmd", "-D", "-N", "node1")
        # A node of its own name and its own state directory, so with its own sidecar, on the same shared directory.
        places, sidecar = self.rig.places, " ".join(self.rig.service_command("sidecar"))
        own = "-o mode=755,uid={},gid={}".format(*pwd.getpwnam("jobfit")[2:4])
        self._daemon(
            *("unshare", "--uts", "--mount", "sh", "-c"),
            f"hostname node2; for d in {places.state} {places.run}; do mkdir -p $d; mount -t tmpfs {own} own $d; done;"
            f" {sidecar} & until chmod 666 {places.sidecar_socket}; do sleep 0.5; done; exec slurmd -D -N node2",
        )
        wait_for(lambda: self.run("sinfo", "-h", "-p", "both", "-o", "%t %D").stdout.split() == ["idle", "2"], "Slurm")
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.terminate()
        self.rig.__exit__()

    @contextlib.contextmanager
    def steward(self):
        """As root, since without slurmdbd nobody else is an operator."""
        self.rig.start("steward")
        try:
            yield
        finally:
            self.rig.stop("steward")
            assert "Traceback" not in self.rig.log("steward")

    @contextlib.contextmanager
    def constrained(self, allowed_pct=100):
        """Slurm holds limits on the first node. With swap on and no limit on that, it would not kill."""
        before = (ETC / "cgroup.conf").read_text()

        def configure(text):
            (ETC / "cgroup.conf").write_text(text)
            for number, command in enumerate((["slurmctld", "-D"], ["slurmd", "-D", "-N", "node1"])):
                self._daemons[number].terminate()
                self._daemons[number].wait()
                self._daemon(*command)
                self._daemons[number] = self._daemons.pop()
            wait_for(lambda: self.run("sinfo", "-h", "-p", "main", "-o", "%t").stdout.strip() == "idle", "Slurm")
            self.rig.stop("submit")
            self.rig.places.cluster("slurm").unlink()
            self.rig.start("submit")
            wait_for(self.rig.places.cluster("slurm").exists, "jobfit to ask Slurm for its settings")
            time.sleep(2)

        configure(f"{before}ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\nAllowedRAMSpace={allowed_pct}\n")
        try:
            yield
        finally:
            configure(before)

    @contextlib.contextmanager
    def shipped_deadlines(self):
        """The Lua hooks get ten times their default limits, which under emulation is as tight."""
        hooks = {path: path.read_text() for path in ETC.glob("*.lua")}

        def write(texts):
            for path, text in texts.items():
                path.write_text(text)
            (ETC / "job_submit.lua").touch()  # so that slurmctld loads it again

        def scaled(text):
            return re.sub(r"deadline = [\d.]+", "deadline = 4", text).replace("PATIENCE_S = 5 ", "PATIENCE_S = 50 ")

        write({path: scaled(text) for path, text in hooks.items()})
        try:
            yield
        finally:
            time.sleep(1)
            write(hooks)

    def _daemon(self, *command):
        self._daemons.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))

    def run(self, *command, user="alice", environment=None, **options):
        variables = {"PATH": os.environ["PATH"], "HOME": f"/run/home/{user}", "USER": user, **(environment or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": variables["HOME"], **options}
        return subprocess.run(
            list(map(str, command)), env=variables, text=True, timeout=400, **options, **as_user(user)
        )

    def script(self, text, directory="/run/home/alice"):
        with tempfile.NamedTemporaryFile("w", suffix=".sh", dir=directory, delete=False) as file:
            file.write(f"#!/bin/bash\n{text}\n")
        os.chmod(file.name, 0o755)
        return file.name

    def sbatch(self, *arguments, **options):
        done = self.run("sbatch", "--parsable", *arguments, **options)
        assert (done.returncode, done.stderr, done.stdout.strip().isdigit()) == (0, "", True), done
        return done.stdout.strip()

    def show(self, job_id):
        text = self.run("scontrol", "--oneliner", "show", "job", job_id).stdout
        return dict(word.partition("=")[::2] for word in text.split())

    def decision_id(self, job_id):
        return self.show(job_id).get("jobfit") or self.show(job_id)["AdminComment"].removeprefix("jobfit=")

    def finish(self, job_id):
        """Wait for a job, and return its run."""
        return self.rig.job_history(job_id).run if self.wait(job_id) else None

    def wait(self, job_id):
        return wait_for(lambda: not self.run("squeue", "-h", "-j", job_id).stdout, f"job {job_id}", 300)

    def output(self, job_id):
        return Path(f"/run/home/alice/slurm-{job_id}.out").read_text()

    def teach(self, *arguments):
        """Run a submission as often as it takes to get a learned value. Returns one of its runs."""
        job_id = self.sbatch("--array=1-3", *arguments)
        run = self.finish(job_id)
        self.rig.wait_until_learned(run.signature, 3, run.uid)
        return run
