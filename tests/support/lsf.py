"""The LSF or Volclava cluster on PATH, with a jobfit of the tests' own. tests/README.md says which queue it needs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support.rig import wait_for
from support.telling import attempts

QUEUE = os.environ.get("JOBFIT_TEST_QUEUE", "jobfit_test")
PATIENCE_S = 180


class Lsf:
    def __init__(self, rig):
        assert shutil.which("bsub"), "no bsub is on PATH; source the cluster's profile"
        self.rig = rig.install().start("submit", "sidecar", "collector")
        conf = Path(os.environ["LSF_ENVDIR"], "lsf.conf").read_text()
        servers = os.environ.get("LSF_SERVERDIR") or re.search(r"^LSF_SERVERDIR=(.*)", conf, re.M)[1]
        for program in Path(servers).iterdir():  # the cluster's own directory is left as it is
            if not program.name.startswith(("esub", "elim")):
                (rig.hooks / program.name).symlink_to(program)
        wait_for(rig.places.cluster("lsf").exists, "the submit service to read LSF's limits", PATIENCE_S)
        self.submitted, self.host, self.uid = [], os.uname().nodename, os.getuid()
        self.environment = {
            **os.environ,
            **{"LSF_SERVERDIR": str(rig.hooks), "LSB_ESUB_METHOD": "jobfit", "LSB_SUB_COMMANDNAME": "Y"},
            **{"LSB_DEFAULTQUEUE": QUEUE, "JOBFIT_TEST_STARTER": str(rig.hooks / "jobstarter")},
        }

    def run(self, *command, **options):
        options = {"env": self.environment, "cwd": self.rig.directory, "timeout": PATIENCE_S, **options}
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)

    def bsub(self, *arguments, **options):
        done = self.run("bsub", "-m", self.host, "-o", "%J.out", *arguments, **options)
        match = re.fullmatch(r"Job <(\d+)> is submitted to (default )?queue <\w+>\.\n", done.stdout)
        assert (done.returncode, done.stderr, bool(match)) == (0, "", True), done
        self.submitted.append(match[1])
        return match[1]

    def show(self, job):
        return self.run("bjobs", "-UF", job).stdout

    def state(self, job):
        return re.search(r"^\d+ +\S+ +(\w+)", self.run("bjobs", "-w", job).stdout, re.M)[1]

    def run_limit(self, job):
        """Return the job's own run limit in minutes, or None."""
        shown = re.search(r"RUNLIMIT *\n *([\d.]+) min", self.run("bjobs", "-l", job).stdout)
        return shown and float(shown[1])

    def host_state(self):
        return self.run("bhosts", "-w", self.host).stdout.splitlines()[1].split()[1]

    def wait(self, job):
        wait_for(lambda: not re.search(r"\b(PEND|RUN)\b", self.run("bjobs", job).stdout), f"job {job}", PATIENCE_S)

    def finish(self, job):
        self.wait(job)
        return self.rig.job_history(job).run

    def agreed(self, job):
        """What `why` says, which must be what bjobs does of each element's present attempt."""
        told, shown = self.rig.json("why", "--json", job), []
        for entry in self.show(job).split("\nJob <")[1:]:
            status, tasks = re.search(r"Status <(\w+)>", entry)[1], re.search(r", (\d+) Task\(s\)", entry)
            mib = int(re.search(r"Requested Resources <.*?rusage\[mem=(\d+)", entry)[1])
            shown.append((status, mib, int(tasks[1]) if tasks else 1))
        assert [row for row in attempts(told, "scheduler_state") if row[0] != "requeued"] == sorted(shown)
        if code := re.search(r"exit code (\d+)", self.show(job)):
            assert int(code[1]) in [each["exit_code"] for each in (told, *told["other_attempts"])]
        return told

    def output(self, job):
        return (self.rig.directory / f"{job}.out").read_text()
