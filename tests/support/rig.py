"""An installed jobfit in a directory of its own: real hooks and real services, with only bsub's part played here."""

import itertools
import json
import os
import pwd
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from esub.lsf.syntax.bsub import read_bsub
from esub.lsf.syntax.parm import format_parm, parse_parm
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.service import wire
from jobcore.site.loader import load_site
from jobcore.site.paths import Places

ROOT = Path(__file__).resolve().parents[2]
IN_GUEST = "jobfit_lab=" in Path("/proc/cmdline").read_text()
PATIENCE_S = 120 if IN_GUEST else 20
ABORT = 97
_job_ids = itertools.count(100)


def wait_for(condition, what="the condition", patience_s=PATIENCE_S):
    end = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.3 if IN_GUEST else 0.02)
    return result


def as_user(name):
    """Keyword arguments for subprocess."""
    if name is None:
        return {}
    account = pwd.getpwnam(name)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


@dataclass
class Submitted:
    status: int
    stdout: bytes
    stderr: bytes
    modify: dict
    environment: dict
    argv: tuple = ()


class Rig:
    def __init__(self, directory, policy="default", site=None, account=None):
        self.directory, self.account = Path(directory), account
        self.hooks, self.policy_file = self.directory / "hooks", self.directory / "policy.yaml"
        self.directory.mkdir(exist_ok=True)
        site = {"deadlines": {"submit": "30s", "start": "60s"}, **(site or {})}
        # Outside the guest, no test may touch the machine's cgroups.
        site["node"] = {**site.get("node", {}), **({} if IN_GUEST else {"cgroup": "off"})}
        (self.directory / "site.yaml").write_text(yaml.safe_dump(site))
        self.write_policy(policy)
        self.places = Places.of(load_site(self.directory / "site.yaml"), self.directory / "state")
        if account:
            self.places.state.mkdir()
            os.chown(self.places.state, *pwd.getpwnam(account)[2:4])
        self.options = ["--site", f"{directory}/site.yaml", "--policy", str(self.policy_file)]
        self.options += ["--state", str(self.places.state)]
        self.services, self._jobs = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end_jobs()
        for name in list(self.services):
            self.stop(name)

    def write_policy(self, policy):
        shipped = ROOT / "policies" / f"{policy}.yaml"
        fresh = self.policy_file.with_suffix(".new")
        fresh.write_text(shipped.read_text() if policy.isalpha() else policy)
        fresh.replace(self.policy_file)

    def command(self, *arguments):
        return [sys.executable, "-m", "jobfit", *self.options, *map(str, arguments)]

    def service_command(self, name):
        return self.command("serve", name)

    def jobfit(self, *arguments, user=None, **options):
        options = {"cwd": self.directory, **as_user(user), **options}
        return subprocess.run(self.command(*arguments), capture_output=True, text=True, check=False, **options)

    def json(self, *arguments, **options):
        done = self.jobfit(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def install(self, scheduler="lsf", directory=None):
        done = self.jobfit("install", scheduler, directory or self.hooks)
        assert done.returncode == 0, done.stderr
        return self

    def socket(self, service):
        return self.places.run / f"{service}.sock"

    def start(self, *names):
        for name in names:
            with open(self.directory / f"{name}.log", "ab") as log:
                user = as_user(None if name in ("sidecar", "steward", "limits") else self.account)
                self.services[name] = subprocess.Popen(self.service_command(name), stderr=log, cwd="/", **user)
        for name in set(names) - {"collector"}:
            wait_for(lambda name=name: self._is_up(name), f"the {name} service")
        return self

    def _is_up(self, name):
        assert self.services[name].poll() is None, self.log(name)
        return wire.answers(self.socket(name))

    def stop(self, name, how=signal.SIGTERM):
        service = self.services.pop(name)
        service.send_signal(how)
        service.send_signal(signal.SIGCONT)
        service.wait(PATIENCE_S)

    def log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def esub(self, parm, environment=None, user=None, **options):
        with tempfile.TemporaryDirectory() as name:
            os.chmod(name, 0o777)
            files = {key: Path(name, key) for key in ("PARM_FILE", "MODIFY_FILE", "MODIFY_ENVFILE")}
            files["PARM_FILE"].write_bytes(os.fsencode(parm))
            variables = {f"LSB_SUB_{key}": str(path) for key, path in files.items()}
            variables.update(environment or {}, LSB_SUB_ABORT_VALUE=str(ABORT))
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.directory, **options}
            done = subprocess.run([self.hooks / "esub.jobfit", "-r"], env=variables, **options, **as_user(user))
            modify, added = (os.fsdecode(f.read_bytes()) if f.exists() else "" for f in list(files.values())[1:])
        added = {name: value[1:-1] for name, _, value in (line.partition("=") for line in added.splitlines())}
        return Submitted(done.returncode, done.stdout, done.stderr, parse_parm(modify), added)

    def bsub(self, *arguments, **options):
        bsub = read_bsub(list(map(str, arguments)), str, lambda path: None, False)
        submitted = self.esub(format_parm(bsub.parm), **options)
        submitted.argv = bsub.argv
        return submitted

    def dispatch(self, submitted, environment=None, user=None, **options):
        """Start a job as LSF does, in a session of its own. The process gains `job_id`."""
        job_id = str(next(_job_ids))
        variables = {
            "PATH": os.defpath,
            "HOME": str(self.directory),
            **submitted.environment,
            "LSB_JOBID": job_id,
            **(environment or {}),
        }
        options = {"stdout": subprocess.PIPE, "text": True, "cwd": self.directory, **as_user(user), **options}
        starter = [self.hooks / "jobstarter", "--", *submitted.argv]
        process = subprocess.Popen(starter, env=variables, start_new_session=True, **options)
        process.job_id = job_id
        self._jobs.append(process)
        return process

    def end_jobs(self):
        """Kill what a failed test has left running."""
        for process in self._jobs:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        self._jobs.clear()

    def launch(self, *arguments, **options):
        return self.dispatch(self.bsub(*arguments, user=options.get("user")), **options)

    def run(self, *arguments, **options):
        return self.finish(self.launch(*arguments, **options))

    def finish(self, process):
        """Wait for a job, and return its run. The process gains `output`."""
        process.output = process.communicate(timeout=3 * PATIENCE_S)[0]
        return self.job_history(process.job_id).run

    def job_histories(self, job_id):
        reply = wire.call(self.socket("submit"), {"op": "why", "job": str(job_id)}, PATIENCE_S)
        return [codec.decode(JobHistory, job_history) for job_history in json.loads(reply["result"])[0]]

    def job_history(self, job_id):
        return wait_for(lambda: self.job_histories(job_id), f"the run of job {job_id}")[0]

    def wait_until_learned(self, signature, runs, uid=None):
        def estimates():
            message = {"op": "show", "signature": signature, "uid": str(os.getuid() if uid is None else uid)}
            reply = wire.call(self.socket("submit"), message, PATIENCE_S)
            return json.loads(reply["result"])[0][0].get("estimates", []) if "result" in reply else []

        wait_for(lambda: any(estimate["runs"] >= runs for estimate in estimates()), f"{runs} runs to be learned")
