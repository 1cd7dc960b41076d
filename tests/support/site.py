"""The site guest from inside: its Slurm, its users and the jobfit that its RPMs installed."""

import contextlib
import json
import os
import pwd
import shlex
import subprocess
import time
from pathlib import Path

from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.service import wire
from support.rig import ROOT, wait_for

ETC, HOME = Path("/etc/slurm"), Path("/home/alice")
POLICY = Path("/etc/jobfit/policy.yaml")
PATIENCE_S = 600


def root(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout


def alice(*command, directory=HOME, environment=None, **options):
    variables = [f"{name}={value}" for name, value in (environment or {}).items()]
    words = ["as-user", "alice", "env", "-C", directory, *variables, *command]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=3600, **options)


def directory(name):
    path = HOME / name
    root(f"rm -rf {path}; install -d -o alice -g alice {path}")
    return path


def script(path, text, signature=None):
    path.write_text("#!/bin/bash\n" + (f"#JOBFIT signature={signature}\n" if signature else "") + f"{text}\n")
    return path


def sbatch(options, *more, **how):
    done = alice("sbatch", "--parsable", *shlex.split(options), *more, **how)
    assert (done.returncode, done.stderr, done.stdout.strip().isdigit()) == (0, "", True), done
    return done.stdout.strip()


def show(job):
    words = root(f"scontrol --oneliner show job {job}").partition("\n")[0].split()
    return dict(word.partition("=")[::2] for word in words)


def wait(*jobs):
    while {line.strip() for line in root("squeue --noheader --format=%F").splitlines()} & set(jobs):
        time.sleep(2)


def output(job):
    return (HOME / f"slurm-{job}.out").read_text()


def accounted(*jobs):
    """State, exit status and allocated memory in MiB of each job or element, from slurmdbd."""

    def rows():
        text = root(f"sacct -nPX --noconvert -o JobID,State,ExitCode,AllocTRES -j {','.join(jobs)}")
        found = [line.split("|") for line in text.splitlines()]
        whole = {name.partition("_")[0] for name, *_ in found} == set(jobs)
        return whole and not any(state in ("PENDING", "RUNNING") for _, state, *_ in found) and found

    def memory_mib(tres):
        return int(dict(part.split("=") for part in tres.split(",") if part).get("mem", "0").rstrip("M"))

    return {name: (state, status, memory_mib(tres)) for name, state, status, tres in wait_for(rows, "sacct", 120)}


def ask(**message):
    reply = wire.call(Path("/run/jobfit/submit.sock"), {"uid": str(pwd.getpwnam("alice").pw_uid), **message}, 120)
    return json.loads(reply["result"])[0] if "result" in reply else []


def job_histories(job):
    return [codec.decode(JobHistory, job_history) for job_history in ask(op="why", job=job)]


def run_of(job):
    return wait_for(lambda: next((s.run for s in job_histories(job) if s.run), None), f"the run of job {job}", 200)


def wait_until_learned(signature, runs):
    def estimates():
        return [estimate for found in ask(op="show", signature=signature) for estimate in found.get("estimates", [])]

    wait_for(lambda: any(estimate["runs"] >= runs for estimate in estimates()), f"{runs} runs to be learned", 200)


def teach(*lessons):
    """Each lesson is a signature, options for sbatch and a small job, which runs three times. Returns their hashes."""
    where = directory(f"teach-{lessons[0][0]}")
    jobs = [sbatch(f"-a 1-3 {how}", script(where / name, text, name), directory=where) for name, how, text in lessons]
    wait(*jobs)
    for job in jobs:
        wait_until_learned(run_of(job).signature, 3)
    return [run_of(job).signature for job in jobs]


def pin(signature, mib):
    """The margin over a job of a MiB or two swings with the noise in it. A pin gives a test one value."""
    ask(op="pin", signature=signature, mib=str(mib))
    wait_for(lambda: ask(op="show", signature=signature)[0].get("pinned_mib") == mib, "the pin", 200)


def _reconfigure():
    root("systemctl restart slurmctld slurmd node2-slurmd")
    wait_for(lambda: root("sinfo -hp both -o %t || true").strip() == "idle", "Slurm", 200)
    root("rm -f /var/lib/jobfit/private/slurm.json; systemctl restart jobfit-submit")
    wait_for(Path("/var/lib/jobfit/private/slurm.json").exists, "jobfit to ask Slurm for its settings", 200)
    time.sleep(2)


@contextlib.contextmanager
def slurm_files(texts):
    """Slurm runs with these texts in place of its files of those names."""

    def configure(files):
        for name, text in files.items():
            (ETC / name).write_text(text)
        _reconfigure()

    before = {name: (ETC / name).read_text() for name in texts}
    configure(texts)
    try:
        yield
    finally:
        configure(before)


def without_jobfit():
    return slurm_files({"hooks.conf": "# none\n"})


def room_for_steps():
    return slurm_files({"cgroup.conf": (ETC / "cgroup.conf").read_text() + "AllowedRAMSpace=1000\n"})


def contained():
    lines = "JobContainerType=job_container/tmpfs\nPrologFlags=Contain\n"
    return slurm_files({"slurm.conf": (ETC / "slurm.conf").read_text() + lines})


def confined_to_real_cpus():
    """The nodes have only the guest's own CPUs, and a job can use only those that it is given."""
    nodes = (ETC / "slurm.conf").read_text().replace("CPUs=16", f"CPUs={os.cpu_count()}")
    return slurm_files({"slurm.conf": nodes, "cgroup.conf": (ETC / "cgroup.conf").read_text() + "ConstrainCores=yes\n"})


@contextlib.contextmanager
def policy(text):
    def write(text):
        compiled = Path("/var/lib/jobfit/compiled.json")
        POLICY.write_text(text)
        stamp = str(POLICY.stat().st_ctime_ns)
        wait_for(lambda: stamp in compiled.read_text(), "the submit service to take the policy", 200)
        time.sleep(2)  # for the other services to notice

    before = POLICY.read_text()
    write(text)
    try:
        yield
    finally:
        write(before)


def shipped_policy(name):
    return policy((ROOT / "policies" / f"{name}.yaml").read_text())
