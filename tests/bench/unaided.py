"""Six real programs at the reservation that `tune` chooses for each, against reserving the demand, and beside Senpai.

Senpai sets no reservation. It is given the half node as its floor, and where a job then stays within that, two run at
once, each under a Senpai of its own.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

from bench import programs
from bench.measuring import finish, in_guest, report, tell, tuning_set
from bench.packing import IOPS, REPEATS, SLOTS, Packing, report_spread, savings
from jobcore.units import MIB
from jobfit.local.tuning.session import Method, Session
from lab.guest import Machine

JOBS = 100  # in the set that is searched, of which only the search is run


class Senpai:
    def __init__(self, script, floor_mib):
        self._command, self.peak_mib = [sys.executable, "-u", script, f"--min-size={floor_mib * MIB}"], 0

    @contextlib.contextmanager
    def __call__(self, cgroup):
        with subprocess.Popen([*self._command, cgroup], stdout=subprocess.PIPE) as senpai:
            next(line for line in senpai.stdout if b"Resetting limit" in line)
            try:
                yield
            finally:
                senpai.terminate()
        self.peak_mib = max(self.peak_mib, int((cgroup / "memory.peak").read_text()) / MIB)


def inside(name, senpai_script):
    packing = Packing(name, programs.COMMANDS[name])
    node = ("--node-memory", f"{packing.node_mib}MiB", "--slots", SLOTS)
    with tuning_set(packing.directory, [packing.command] * JOBS, *node, iops=IOPS) as (jobset, backend, dispatcher):
        session = Session(jobset, backend, Method(retune=True), str)
        session.choose(dispatcher)
    ours = min(packing.node_mib // jobset.state.chosen_mib, SLOTS)
    senpai, theirs = Senpai(senpai_script, packing.node_mib // SLOTS), None
    if senpai_script:
        packing.bare_s(1, senpai)
        theirs = SLOTS if senpai.peak_mib <= 1.05 * packing.node_mib / SLOTS else 1
    sizes = {"demand_mib": packing.demand_mib, "hot_mib": session.search().hot_mib, "senpai_mib": senpai.peak_mib}
    batches = [(batch.parallelism, batch.job_s) for batch in jobset.state.batches]
    tell(**sizes, ours=ours, theirs=theirs, reason=jobset.state.reason, batches=batches)
    before_s = packing.bare_s(1)
    for _ in range(REPEATS):
        costs_s = {"jobfit": packing.tuned_s(ours), "senpai": theirs and packing.bare_s(theirs, senpai)}
        after_s = packing.bare_s(1)
        tell(baselines_s=[before_s, after_s], **costs_s)
        before_s = after_s
    assert len(packing.results) == 1, packing.results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(programs.COMMANDS), metavar="PROGRAM")
    parser.add_argument("--senpai", type=lambda path: str(Path(path).resolve(strict=True)), help="its senpai.py")
    arguments = parser.parse_args()
    programs.write_inputs()
    ours, theirs = [], []
    for name in arguments.names:
        found, *repeats = in_guest(Machine("v2", swap_iops=IOPS), "bench.unaided", name, arguments.senpai)
        report(f"{name}: demand, with a hot set of {found['hot_mib']} MiB", found["demand_mib"], "MiB")
        report("  a job alone", statistics.fmean(repeat["baselines_s"][0] for repeat in repeats), "s")
        saved = savings(repeats, "jobfit")
        ours.append(
            report_spread(f"  saved, {found['ours']} at once", saved, at_least=-round(statistics.stdev(saved), 1))[0]
        )
        if arguments.senpai:
            theirs.append(report_spread(f"  by Senpai, {found['theirs']} at once", savings(repeats, "senpai"))[0])
    report("programs that save 20%", sum(saving >= 20 for saving in ours), at_least=2)
    report("mean saving", statistics.fmean(ours), "%", at_least=25)
    if theirs:
        report("Senpai's", statistics.fmean(theirs), "%", at_most=round(statistics.fmean(ours), 1))
    finish()


if __name__ == "__main__":
    main()
