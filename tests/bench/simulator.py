"""The simulator against the reference schedules, beside the authors' own, and at ten times the size.

python -m bench.simulator DATA [PEER]: DATA holds the Beocat files, and PEER is a checkout of the authors' simulator.
"""

import collections
import contextlib
import csv
import gzip
import importlib
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.measuring import finish, report
from jobcore.site.model import Site
from jobfit.plan.simulation import model
from jobfit.plan.simulation.model import Simulator
from jobfit.plan.simulation.sheets import read_nodes
from jobfit.plan.simulation.traces import read_trace

BUSY_WEEK = "beocat_week_high.csv.gz"


def lines_of(path):
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode().splitlines()


def first(source, count, directory, copies=1):
    """A file of its first rows, each so many times."""
    header, *rows = lines_of(source)
    path = Path(directory, f"{source.name}-{count}-{copies}.csv")
    path.write_text("\n".join([header, *(row for row in rows[:count] for _ in range(copies))]))
    return path


def references(data, directory):
    cases, nodes = collections.defaultdict(dict), read_nodes(data / "machines_8.csv", Site())
    for row in csv.DictReader(lines_of(data / "bestfit_reference_schedules.csv.gz")):
        cases[row["case"]][row["job_name"]] = row["exact_start"], row["exact_node"]
    for case, expected in cases.items():
        name, _, count = case.rpartition("_")
        source = next(path for path in data.glob("beocat_*") if name.split("_")[-1] in path.name)
        trace = read_trace(first(source, int(count), directory), Site())
        start_s, _, host = Simulator(trace, nodes, "best-fit").run()
        ours = {job: (f"{at:.0f}", nodes[node].name) for job, at, node in zip(trace.names, start_s, host) if node >= 0}
        wrong = sum(ours.get(job, ("", "")) != expected.get(job, ("", "")) for job in {*ours, *expected})
        report(f"{case}: of {len(ours)} jobs, those with another start or node", wrong, at_most=0)


def seconds(jobs, nodes):
    """To read the files, and from then to the figures."""
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        trace, servers = read_trace(jobs, Site()), read_nodes(nodes, Site())
    read = time.perf_counter()
    simulator = Simulator(trace, servers, "best-fit")
    model.summarise(simulator, simulator.run())
    return read - start, time.perf_counter() - read


def medians(rounds):
    return statistics.median(map(sum, rounds)), statistics.median(simulating for _, simulating in rounds)


def beside_peer(jobs, nodes, checkout):
    sys.path.insert(0, checkout)
    peer, ours = importlib.import_module("des").DES(), [seconds(jobs, nodes) for _ in range(9)]
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        peer.reset(str(nodes), str(jobs))
        read = time.perf_counter()
        peer.run_simulation("bfbp")
        theirs = time.perf_counter() - start, time.perf_counter() - read
    ours = medians([*ours, *(seconds(jobs, nodes) for _ in range(9))])
    for what, their_s, our_s in zip(("reading and simulating", "simulating"), theirs, ours):
        report(
            f"{what}: the authors' {their_s:.1f} s over our {1000 * our_s:.1f} ms", their_s / our_s, "x", at_least=300
        )


def main(data, checkout=None):
    data, checkout = Path(data).resolve(), checkout and os.path.abspath(checkout)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)  # the authors' simulator writes a log there
        references(data, directory)
        small, large = (
            (first(data / BUSY_WEEK, 5000, directory, copies), first(data / "machines_8.csv", 8, directory, copies))
            for copies in (1, 10)
        )
        rounds = [(seconds(*small), seconds(*large)) for _ in range(9)]
        for what, once, tenfold in zip(("reading and simulating", "simulating"), *map(medians, zip(*rounds))):
            report(f"{what}: ten of each job on ten of each node", tenfold / once, "x", at_most=30)
        if checkout:
            beside_peer(*small, checkout)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
