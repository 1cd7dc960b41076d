"""Timing side by side, and the lines that the benchmarks print."""

import compileall
import contextlib
import io
import json
import os
import statistics
import sys
import time
from pathlib import Path

from jobfit.cli import dispatch
from jobfit.commands.tuning import open_backend
from jobfit.context import Context
from jobfit.local.tuning.jobset import Job, JobSet
from jobfit.local.tuning.session import Dispatcher
from jobfit.options.definitions import build_parser
from lab.guest import boot, prepare
from support import workload
from support.rig import ROOT, Rig

BARE_PYTHON = [sys.executable, "-I", "-S", "-c", "pass"]
missed = []


def report(name, value, unit="", *, at_most=None, at_least=None, of=""):
    """`of` names the subject of a line that does not, for the list of misses."""
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    target = f"at most {at_most}" if at_most is not None else f"at least {at_least}" if at_least is not None else ""
    print(
        f"{name:<66}{value:>10.{0 if abs(value) >= 100 else 2}f} {unit:<5}{target}{'' if met else ': MISSED'}",
        flush=True,
    )
    if not met:
        missed.append(f"{of}: {name.strip()}" if of else name)


def finish():
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


def json_of(*words):
    """What a jobfit command prints with --json, run in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert dispatch([*map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def seconds_of(command, environment):
    start = time.perf_counter()
    status = os.waitpid(os.posix_spawn(command[0], command, environment, setsid=True), 0)[1]
    assert status == 0, command
    return time.perf_counter() - start


def side_by_side(commands, environment, rounds, rest_s=0.0):
    """The median seconds of each command, taking turns."""
    times = [[] for _ in commands]
    for _ in range(rounds):
        for command, taken in zip(commands, times):
            taken.append(seconds_of(list(map(str, command)), environment))
            time.sleep(rest_s)
    return [statistics.median(taken) for taken in times]


def cpu_seconds(pid):
    """Of all its live threads, to the nanosecond."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def mean_and_error(values):
    return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0


def in_guest(machine, module, *arguments):
    """Run a benchmark's `inside` in the lab's guest. Returns what it passed to `tell`."""
    prepare()
    workload.build()
    compileall.compile_dir(ROOT / "tests", quiet=1)
    code = f"from {module} import inside; inside(*{arguments!r})"
    told = []

    def listen(text):
        told.append(text)
        print(text, end="", file=sys.stderr, flush=True)

    if boot(machine, [sys.executable, "-c", code], ROOT / "tests", 86400, listen):
        sys.exit("The benchmark failed in the guest.")
    return [json.loads(line) for line in "".join(told).splitlines() if line.startswith("{")]


def tell(**figures):
    print(json.dumps(figures), flush=True)


def tuning_rig(directory, iops):
    return Rig(directory, site={"server_types": {"default": {"swap_iops": iops}}, "node": {"cgroup": "auto"}})


def tune(directory, commands, *options, iops):
    """`jobfit tune` on the local runner, in this process: one takes seconds to start under emulation."""
    with tuning_rig(directory, iops) as rig, contextlib.redirect_stdout(io.StringIO()) as output:
        (rig.directory / "jobs").write_text("\n".join(commands))
        assert dispatch([*rig.options, "tune", "--json", "--jobs", f"{directory}/jobs", *map(str, options)]) == 0
    return json.loads(output.getvalue())


@contextlib.contextmanager
def tuning_set(directory, commands, *options, iops):
    """A set on the local runner that has not started: its job set, backend and dispatcher."""
    with tuning_rig(directory, iops) as rig:
        arguments = build_parser().parse_args([*rig.options, "tune", "--jobs", "-", *map(str, options)])
        jobset = JobSet([Job(*entry) for entry in enumerate(commands, 1)], rig.directory / "set", "local")
        with open_backend(Context(arguments.site, arguments.policy, arguments.state), arguments, None) as backend:
            yield jobset, backend, Dispatcher(jobset, backend, int)
