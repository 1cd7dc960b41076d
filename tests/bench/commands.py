"""The CPU time and peak memory of jobfit's commands and services, as users call them, beside earlier releases.

python -m bench.commands --beside 3b821ff=TREE --sizes 200 100000 1000000 --only 'replay|import' --log FILE

Left out are `profile` and the limits service, which need cgroups, and the steward, which needs a scheduler.
"""

import argparse
import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple, Optional

from bench import made_up
from bench.measuring import BARE_PYTHON, cpu_seconds, finish, missed, peak_mib, report
from support.rig import ROOT, Rig, wait_for

SMALL, TARGET_SIZE = 1000, 100_000  # up to SMALL, a case runs several times and its least time counts
MOST_GROWTH, MOST_MIB, MOST_ESUB = 1.2, 1024, 1.35  # growth is of the time for one job
SUBMISSIONS, STARTS = 1000, 200  # the most, since each takes a process
# A child's peak memory starts from its parent's size, so a small process stands between.
MEASURER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
WRITERS = {
    "sacct": made_up.write_sacct,
    "sacct_json": made_up.write_sacct_json,
    "lsb_acct": made_up.write_lsb_acct,
    "csv": made_up.write_csv,
    "fifth": lambda file, size: made_up.write_sacct(file, max(size // 5, 20)),
    "times": made_up.write_run_times,
    "nodes": lambda file, size: file.write("name,mem_gb,cpus,gpus\nn[1-4],256,64,4\n"),
    "quotes": lambda file, size: file.write("name,mem_gb,cores,gpus,price\nlean,128,64,2,9000\nfat,512,48,2,12000\n"),
    "trivial": lambda file, size: file.write("true\n" * 5),
}


class Cost(NamedTuple):
    cpu_s: float
    mib: float
    bare_s: Optional[float] = None  # for a hook, the time of a Python that does nothing


class Failed(Exception):
    """A tree cannot run a case, as a release cannot run a later command."""


class Tree:
    """A checkout of jobfit, with a directory for what its runs leave."""

    def __init__(self, label, path, inputs):
        self.label, self.path, self.inputs = label, Path(path).resolve(), inputs
        self.scratch = Path(tempfile.mkdtemp(dir=inputs.scratch))
        caches = {"PYTHONPYCACHEPREFIX": f"{inputs.scratch}/bytecode", "NUMBA_CACHE_DIR": f"{inputs.scratch}/numba"}
        self.environment = {**os.environ, **caches, "PYTHONPATH": str(self.path), "PYTHONDONTWRITEBYTECODE": ""}
        self._stores = {}

    def run(self, state, words, statuses=(0,)):
        command = [sys.executable, "-m", "jobfit", "--state", state, "--policy", "default", *words]
        return cost_of(command, self.environment, self.path, statuses)

    @contextlib.contextmanager
    def rig(self):
        """A rig that runs this tree's services and hooks."""
        usual = dict(os.environ)
        os.environ.update(self.environment)
        try:
            with Rig(tempfile.mkdtemp(dir=self.scratch)) as rig:
                yield rig
        except AssertionError as error:
            raise Failed(error) from None
        finally:
            os.environ.clear()
            os.environ.update(usual)

    def collect(self, size):
        """Let the collector take in so many jobs, and keep its store for the cases that need one."""
        with self.rig() as rig:
            shutil.copytree(self.inputs.spool(size), rig.places.spool, copy_function=os.link)
            pid = rig.start("collector").services["collector"].pid
            wait_for(lambda: not any(rig.places.spool.glob("*.jsonl")), "the spool to empty", 600 + size)
            while is_running(pid):  # it goes on to learn and to publish
                time.sleep(0.1)
            self._stores[size] = rig.places.state
            return Cost(cpu_seconds(pid), peak_mib(pid))

    def store(self, size):
        if size not in self._stores:
            self.collect(size)
        return self._stores[size]


class Inputs:
    """The made-up files, each written when it is first needed."""

    def __init__(self, scratch, kept):
        self.scratch, self._directory = scratch, Path(kept or scratch).resolve()
        self._directory.mkdir(exist_ok=True)

    def file(self, form, size):
        path = self._directory / f"{form}-{size}.txt"
        if not path.exists():
            with open(path.with_suffix(".new"), "w") as file:
                WRITERS[form](file, size)
            path.with_suffix(".new").rename(path)
        return path

    def spool(self, size):
        path = self.scratch / f"spool-{size}"
        if not path.exists():
            made_up.write_spool(path, size, os.getuid())
        return path


def cost_of(command, environment, directory, statuses=(0,)):
    measurer = [sys.executable, "-I", "-S", "-c", MEASURER, *map(str, command)]
    done = subprocess.run(measurer, env=environment, cwd=directory, capture_output=True, text=True, check=True)
    status, cpu_s, mib = done.stdout.split()
    if int(status) not in statuses:
        raise Failed(done.stderr.strip().rpartition("\n")[2] or f"exit status {status}")
    return Cost(float(cpu_s), float(mib))


def is_running(pid):
    """Whether any thread of the process works, or waits for a CPU or a disk, in the next half second."""
    for _ in range(10):
        states = [path.read_text().rpartition(")")[2].split()[0] for path in Path(f"/proc/{pid}/task").glob("*/stat")]
        if {"R", "D"} & set(states):
            return True
        time.sleep(0.05)
    return False


class Case(NamedTuple):
    name: str
    measure: object  # takes a tree and a size, and returns a Cost
    grows: bool = True  # if not, it runs only at the first size
    targets: Optional[dict] = None  # how many times as fast it must be at TARGET_SIZE, by the release


def command(line, *, name=None, grows=True, store=False, statuses=(0,), files=None, times=None):
    """A case from a command line, in which <form> is a made-up input or one of `files`, and >name an output."""

    def measure(tree, size):
        with tempfile.TemporaryDirectory(dir=tree.scratch) as fresh:

            def filled(word):
                if word[0] == "<":
                    return (files or {}).get(word[1:-1]) or tree.inputs.file(word[1:-1], size)
                return Path(fresh, word[1:]) if word[0] == ">" else word

            return tree.run(tree.store(size) if store else f"{fresh}/state", map(filled, line.split()), statuses)

    return Case(name or re.sub("[<>]", "", line), measure, grows, {"3b821ff": times} if times else None)


def restore(tree, size):
    with tempfile.TemporaryDirectory(dir=tree.scratch) as fresh:
        tree.run(tree.store(size), ["backup", f"{fresh}/backup"])
        return tree.run(f"{fresh}/state", ["restore", f"{fresh}/backup"])


def local(tree, size, line):
    """A command that runs jobs here, under a site file that keeps it away from the machine's cgroups."""
    with tree.rig() as rig:
        words = line.format(jobs=tree.inputs.file("trivial", size), work=rig.directory / "work").split()
        return cost_of(rig.command(*words), tree.environment, rig.directory)


def submissions(tree, size, *, alike):
    """What the submit service spends on submissions through the real esub, without its own start."""

    def submit(serial):
        program = "solve" if alike else f"tool_{made_up.letters(serial)}"
        mib = 4000 if alike else 1000 + serial
        assert rig.bsub("-R", f"rusage[mem={mib}]", program, "--input", f"case{serial}.dat").environment

    with tree.rig() as rig:
        pid = rig.install().start("submit").services["submit"].pid
        submit(0)
        before_s = cpu_seconds(pid)
        for serial in range(1, min(size, SUBMISSIONS) + 1):
            submit(serial)
        return Cost(cpu_seconds(pid) - before_s, peak_mib(pid))


def sidecar(tree, size):
    """What the sidecar spends on jobs that come through the real starter."""
    with tree.rig() as rig:
        pid = rig.install().start("submit", "collector", "sidecar").services["sidecar"].pid
        before_s = cpu_seconds(pid)
        for _ in range(min(size, STARTS)):
            job = rig.launch("-R", "rusage[mem=100]", "true")
            job.communicate()
        wait_for(lambda: rig.job_histories(job.job_id), "the last run")
        return Cost(cpu_seconds(pid) - before_s, peak_mib(pid))


def esub(tree, size):
    """The median of the esub's runs."""
    with tree.rig() as rig:
        rig.install().start("submit")
        (rig.directory / "parm").write_text('LSB_SUB_RES_REQ="rusage[mem=4000]"\nLSB_SUB_COMMAND_LINE="solve"\n')
        files = {"PARM_FILE": rig.directory / "parm", "MODIFY_FILE": os.devnull, "MODIFY_ENVFILE": os.devnull}
        environment = {f"LSB_SUB_{name}": str(path) for name, path in files.items()}
        commands = ([rig.hooks / "esub.jobfit"], BARE_PYTHON)
        turns = [[cost_of(each, environment, "/") for each in commands] for _ in range(40)]
    hook, bare = (sorted(costs)[len(costs) // 2] for costs in zip(*turns))
    return hook._replace(bare_s=bare.cpu_s)


DEEP = "simulate --policy lean --apply-policy --jobs <fifth> --nodes <nodes> --load 100"
CASES = [
    command("replay <sacct>"),
    command("replay --policy lean <sacct>", times=5),
    command("replay <lsb_acct>", times=5),
    command("replay <sacct> --html >page", times=8),
    command("replay <sacct_json>"),
    command("replay <csv>"),
    command("import <sacct>", times=4),
    command("import <lsb_acct>", times=4),
    command(DEEP, name="simulate --apply-policy, a fifth in a deep queue", times=10),
    command(f"{DEEP} --resize-pending --scheduler easy", name="simulate --apply-policy, resized and backfilled"),
    command("simulate --jobs <sacct> --nodes <nodes>", name="simulate sacct"),
    command("procure --jobs <fifth> --quotes <quotes> --budget 60000", name="procure, for a fifth"),
    command("walltime --samples <times>"),
    Case("serve collector", Tree.collect),
    command("report", store=True, times=10),
    command(f"report --user {os.getuid()}", name="report --user", store=True, times=10),
    command("report --html >page", store=True),
    command("replay", name="replay of the store", store=True),
    command("cache list", store=True),
    command("why", store=True),
    command("top --once", store=True),
    command("backup >backup", name="backup", store=True),
    Case("restore", restore),
    Case("serve submit, no two alike", functools.partial(submissions, alike=False), targets={"ab691ba": 1}),
    Case("serve submit, a sweep", functools.partial(submissions, alike=True), targets={"ab691ba": 2.5}),
    Case("serve sidecar", sidecar, grows=False),
    Case("esub", esub, grows=False),
    Case("run", functools.partial(local, line="run -- true"), grows=False),
    Case("tune", functools.partial(local, line="tune --jobs {jobs} --workdir {work} --reservation 1GiB"), grows=False),
    command("explain -- sbatch --mem=4G --wrap solve", name="explain", grows=False),
    command("insitu --spec <spec>", files={"spec": ROOT / "examples/insitu.yaml"}, name="insitu", grows=False),
    command("install lsf >hooks", name="install", grows=False),
    command("doctor", grows=False, statuses=(0, 1)),
    command("rotate-key --wait 0", name="rotate-key", grows=False, store=True, statuses=(0, 1)),
    *(command(line, grows=False) for line in ("check", "schema policy", "off", "on")),
]


def of_traces(logs, queues):
    """Yield the cases for real traces."""
    for log in logs:
        for line in ("replay <log>", "replay --policy lean <log>", "replay <log> --html >page", "import <log>"):
            name = line.replace("<log>", log.name).replace(" >page", "")
            yield command(line, name=name, files={"log": log.resolve()}, grows=False)
    for jobs, nodes in queues:
        files = {"jobs": jobs.resolve(), "nodes": nodes.resolve()}
        yield command("simulate --jobs <jobs> --nodes <nodes>", name=f"simulate {jobs.name}", files=files, grows=False)


def costs_of(case, trees, size, rounds):
    """Return the least cost on each tree that can run the case. The trees take turns."""
    costs = {tree: [] for tree in trees}
    for _ in range(rounds):
        for tree in list(costs):
            try:
                costs[tree].append(case.measure(tree, size))
            except Failed as error:
                print(f"{case.name}: {tree.label} cannot run it: {error}", flush=True)
                del costs[tree]
    return {tree: min(each) for tree, each in costs.items()}


def measure(case, trees, sizes, *, is_real):
    here, before = trees[0], None
    if case.grows:  # this compiles what the case needs
        trees = list(costs_of(case, trees, 20, 1))
    for size in sizes if case.grows else sizes[:1]:
        is_small = not is_real and (size <= SMALL or not case.grows)
        costs = costs_of(
            case, trees if size <= TARGET_SIZE else trees[:1], size, 3 if is_small else 1 if case.grows else 2
        )
        if here not in costs:
            missed.append(case.name)
            return
        name, ours = f"{case.name} ({size:,})" if case.grows else case.name, costs.pop(here)
        report(name, ours.cpu_s * 1000, "ms")
        report("  peak memory", ours.mib, "MiB", at_most=MOST_MIB, of=name)
        if ours.bare_s:
            report("  over a bare Python", ours.cpu_s / ours.bare_s, "x", at_most=MOST_ESUB, of=name)
        for tree, theirs in costs.items():
            least = 1 if is_small else (case.targets or {}).get(tree.label) if size == TARGET_SIZE else None
            what = f"  times as fast as {tree.label} ({theirs.cpu_s * 1000:,.0f} ms, {theirs.mib:.0f} MiB)"
            report(what, theirs.cpu_s / ours.cpu_s, "x", at_least=least, of=name)
        if before and before[0] >= TARGET_SIZE:
            most = MOST_GROWTH * size / before[0]
            report(f"  over the time for {before[0]:,}", ours.cpu_s / before[1].cpu_s, "x", at_most=most, of=name)
        before = size, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--beside", action="append", default=[], metavar="COMMIT=TREE", help=f"a release; runs up to {TARGET_SIZE:,}")
    add("--sizes", nargs="+", type=int, default=[200, TARGET_SIZE], metavar="JOBS", help="default: 200 100000")
    add("--only", default="", metavar="PATTERN", help="a regular expression for the names of the cases to run")
    add("--log", action="append", default=[], type=Path, metavar="FILE", help="a real log, to replay and import")
    add("--queue", action="append", default=[], nargs=2, type=Path, metavar=("JOBS", "NODES"), help="to simulate")
    add("--inputs", metavar="DIR", help="keep the made-up logs there, for the next run")
    add("--list", action="store_true", help="print the names of the cases, and run none")
    arguments = parser.parse_args()
    real = list(of_traces(arguments.log, arguments.queue))
    cases = [case for case in (*CASES, *real) if re.search(arguments.only, case.name)]
    if arguments.list or not cases:
        print(*(case.name for case in cases or CASES), sep="\n")
        sys.exit(0 if cases else "No case has such a name.")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch), arguments.inputs)
        releases = (each.rpartition("=")[::2] for each in arguments.beside)
        trees = [Tree("this tree", ROOT, inputs), *(Tree(label or path, path, inputs) for label, path in releases)]
        for case in cases:
            measure(case, trees, sorted(arguments.sizes), is_real=case in real)
    finish()


if __name__ == "__main__":
    main()
