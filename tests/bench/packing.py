"""Runs one command several times on a small node, with jobfit or without, and says what a job costs there.

A job costs its run time times its share of the node. The node has two CPUs, and 1.35 times a job's demand.
"""

import contextlib
import itertools
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.measuring import mean_and_error, report, tune
from jobcore.units import MIB
from jobstarter.cgroups.interface import Placing
from jobstarter.control.attach import less_zram, open_cgroup

IOPS, REPEATS, NODE, SLOTS = 1000, 5, 1.35, 2
_cgroups = itertools.count()


class Packing:
    def __init__(self, name, command):
        self.command, self.directory, self.results = command, Path("/run", name), set()
        self.node_mib = 1024
        self.bare_s(1)  # brings the program into the page cache, where it stays
        self.demand_mib = tune(self.directory, [command], iops=IOPS)["demand_mib"]
        self.node_mib = int(NODE * self.demand_mib) + 1

    def bare_s(self, together, beside=None):
        """With no jobfit. `beside` takes a job's cgroup, and gives a context that lasts as long as the job."""
        node = open_cgroup(Placing((), f"/bare{next(_cgroups)}"))
        node.enclose(self.node_mib * MIB)
        directory = Path(f"/sys/fs/cgroup{node.name}")
        (directory / "cgroup.subtree_control").write_text("+memory")

        def job_s(number):
            (own := directory / f"job{number}").mkdir()
            with beside(own) if beside else contextlib.nullcontext():
                start, script = time.perf_counter(), f"echo $$ >{own}/cgroup.procs; {self.command}"
                self.results.add(subprocess.check_output(script, shell=True, text=True))
                return time.perf_counter() - start

        with less_zram(node, self.node_mib * MIB), ThreadPoolExecutor(together) as pool:
            cost_s = statistics.fmean(pool.map(job_s, range(together))) / together
        node.remove()
        return cost_s

    def tuned_s(self, together):
        """Through `tune`, for jobs that start together."""
        spans, _ = self._tune(together, together)
        return statistics.fmean(end - start for start, end in spans) / together

    def staggered_s(self):
        """Through `tune`, for four jobs, two at once: the cost in a long set, and that of this one with its idle ends.

        Only the second and third have a neighbour throughout. Each counts with the gap to the next job in its slot.
        """
        (first, second, third, fourth), total_s = self._tune(4, SLOTS, "--stagger")
        return (fourth[0] - second[0] + third[1] - first[1]) / 2 / SLOTS, total_s / 4

    def _tune(self, count, together, *options):
        node = ("--node-memory", f"{self.node_mib}MiB", "--slots", SLOTS, *options)
        reservation = f"{self.node_mib // together}MiB"
        result = tune(self.directory, [self.command] * count, *node, "--reservation", reservation, iops=IOPS)
        files = [Path(result["directory"], str(line)) for line in range(1, count + 1)]
        self.results.update(file.with_suffix(".out").read_text() for file in files)
        spans = [[file.with_suffix(kind).stat().st_mtime for kind in (".claim", ".status")] for file in files]
        return spans, result["total_s"]


def savings(repeats, key):
    """In percent, each against the mean of the baselines before and after it."""
    return [100 * (1 - repeat[key] / statistics.fmean(repeat["baselines_s"])) for repeat in repeats]


def report_spread(name, values, **target):
    mean, error = mean_and_error(values)
    report(f"{name} (± {error:.1f}, from {min(values):.0f} to {max(values):.0f})", mean, "%", **target)
    return mean, error
