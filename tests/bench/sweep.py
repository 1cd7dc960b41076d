"""The submit service's CPU time for a decision, through the real hooks, beside another checkout and with two workers.

    python -m bench.sweep PEER      PEER is a checkout of the release to compare with, such as ab691ba

Each job of a sweep has its own name, seed, output and input file, and each input its own size. Between two
real hooks the service loses the CPU's caches, so their requests are also recorded, and replayed back to back.
"""

import concurrent.futures
import contextlib
import functools
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from bench.measuring import cpu_seconds, finish, report
from bench.submit import Release, policy
from jobcache.shared_fs import spool
from jobcore.service import wire
from support import sabotage
from support.deciding import made_up_run
from support.rig import ROOT, wait_for

JOBS, ROUNDS, AT_A_TIME = range(100, 400), 2, 4
SCRIPT = """#!/bin/bash
#SBATCH --mem=4000 --time=60
set -euo pipefail
module load python/3.11 samtools
export OMP_NUM_THREADS=1
mkdir -p results
python3 tools/align.py --threads 1 --seed {seed} --input {input} -o results/{seed}.bam
samtools index results/{seed}.bam
"""
# sbatch's part and slurmctld's, in one bare Lua.
SBATCH = """
slurm = {SUCCESS = 0, ERROR = -1, log_info = print, log_user = print}
dofile("hooks/cli_filter.lua")
dofile("hooks/job_submit.lua")
local path, directory = arg[1], arg[2]
slurm_cli_pre_submit({type = "sbatch", argv = {path}, chdir = directory}, 0)
local job = {user_id = tonumber(arg[3]), script = io.open(path):read("*a"), name = path, work_dir = directory,
  min_mem_per_node = 4000, time_limit = 60, partition = "queue7",
  environment = {JOBFIT_HINT = os.getenv("JOBFIT_HINT")}}
slurm_job_submit(job, {}, 0)
print(job.min_mem_per_node, job.environment.JOBFIT_TAG)
"""


class Checkout(Release):
    def __init__(self, directory, source, **site):
        super().__init__(directory, source, policy(), deadlines={"submit": "30s"}, **site)
        (self.directory / "sbatch.lua").write_text(SBATCH)
        (self.directory / "run.sh").write_text(SCRIPT.format(seed="$1", input="$2"))
        for number in JOBS:
            (self.directory / f"job{number}.sh").write_text(SCRIPT.format(seed=number, input=f"sample{number}.fq"))
            with open(self.directory / f"sample{number}.fq", "wb") as sparse:
                sparse.truncate((100 << 20) - 100_000 * (number - JOBS[0]))

    def processes(self):
        first = self.services["submit"].pid
        children = Path(f"/proc/{first}/task").glob("*/children")
        return [first, *(int(pid) for path in children for pid in path.read_text().split())]


def _bsub(rig, number, *command):
    options = ("-q", "queue7", "-J", f"sweep{number}", "-o", f"{number}.log", "-M", 4000)
    done = rig.bsub(*options, "-R", "select[mem>4000] rusage[mem=4000] span[hosts=1]", *command)
    return "LSB_SUB_RES_REQ" in done.modify, done.environment["JOBFIT_TAG"]


def lsf_command(rig, number):
    words = f"python3 tools/align.py --threads 1 --seed {number} --input sample{number}.fq -o results/{number}.bam"
    return _bsub(rig, number, *words.split())


def lsf_wrapper(rig, number):
    return _bsub(rig, number, "./run.sh", number, f"sample{number}.fq")


def slurm_script(rig, number):
    command = ["lua5.1", "sbatch.lua", f"job{number}.sh", rig.directory, str(os.getuid())]
    mib, tag = subprocess.check_output(command, cwd=rig.directory, text=True).split()
    return int(mib) < 4000, tag


SWEEPS = {"LSF, a command": lsf_command, "LSF, a wrapper script": lsf_wrapper, "Slurm, a script each": slurm_script}


def teach(rig):
    rig.install().install("slurm").start("submit", "collector")
    for sweep in SWEEPS.values():
        signature = sabotage.peek(sweep(rig, JOBS[0])[1])["signature"]
        kind = {"uid": os.getuid(), "signature": signature, "input_mib": 100.0}
        spool.write_batch(rig.places.spool, [made_up_run(500, time.time() - n, **kind) for n in range(9, 14)])
        rig.wait_until_learned(signature, 5)
    wait_for(lambda: all(sweep(rig, JOBS[0])[0] for sweep in SWEEPS.values() for _ in range(4)))
    rig.stop("collector")


def cpu_of_sweep(rig, sweep):
    """Of each process of the service, with the writing of the last decisions."""
    before = list(map(cpu_seconds, rig.processes()))
    with concurrent.futures.ThreadPoolExecutor(AT_A_TIME) as pool:
        assert all(lowered for lowered, _ in pool.map(lambda number: sweep(rig, number), JOBS))
    time.sleep(1)
    return [after - then for after, then in zip(map(cpu_seconds, rig.processes()), before)]


def recorded(rig, sweep):
    """The requests that the hooks send for a sweep, as a relay in front of the service sees them."""
    path, requests = rig.socket("submit"), []
    real = path.rename(path.with_name("real.sock"))

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            header = self.rfile.read(wire.HEADER)
            requests.append(header + self.rfile.read(int(header)))
            self.wfile.write(exchange(real, requests[-1]))

    with socketserver.UnixStreamServer(str(path), Relay) as relay:
        threading.Thread(target=relay.serve_forever).start()
        for number in JOBS:
            sweep(rig, number)
        relay.shutdown()
    real.replace(path)
    return requests


def exchange(path, request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(request)
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def cpu_of_replay(rig, requests):
    before = sum(map(cpu_seconds, rig.processes()))
    with concurrent.futures.ThreadPoolExecutor(AT_A_TIME) as pool:
        list(pool.map(lambda _: [exchange(rig.socket("submit"), each) for each in requests], range(AT_A_TIME)))
    time.sleep(1)
    return (sum(map(cpu_seconds, rig.processes())) - before) / AT_A_TIME


def compare(how, rigs, measure):
    """`measure` gives the CPU time for one sweep. The checkouts take turns."""
    totals = [0.0] * len(rigs)
    for name, sweep in SWEEPS.items():
        taken = [0.0] * len(rigs)
        for _ in range(ROUNDS):
            taken = [sofar + measure(rig, sweep) for sofar, rig in zip(taken, rigs)]
        each = ", ".join(f"{seconds / ROUNDS / len(JOBS) * 1e6:.0f}" for seconds in taken)
        report(f"  {name} (us: {each})", taken[0] / taken[1], "x")
        totals = [total + seconds for total, seconds in zip(totals, taken)]
    report(f"{how}: decisions for each CPU second, over the peer's", totals[0] / totals[1], "x", at_least=3)
    report(f"{how}: a decision's CPU time with two workers, over one", totals[2] / totals[1], "x", at_most=1.2)


def shares_of_workers(rig):
    """A worker writes its own batches, and the kernel counts the bytes, which are nearly all decisions."""

    def written():
        counts = (Path(f"/proc/{pid}/io").read_text().split() for pid in rig.processes())
        return [int(words[words.index("wchar:") + 1]) for words in counts]

    with contextlib.ExitStack() as stack:
        stack.callback((rig.places.spool / ".epoch").unlink)
        sabotage.hang(rig.places.spool / ".epoch")  # or the first would also write what it ships for both
        before = written()
        cpu_of_sweep(rig, lsf_command)
        time.sleep(1)
        amounts = [after - then for after, then in zip(written(), before)]
    return [amount / sum(amounts) for amount in amounts]


def main(peer):
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        rigs = [
            stack.enter_context(Checkout(f"{directory}/{name}", source, **site))
            for name, source, site in (("peer", peer, {}), ("one", ROOT, {}), ("two", ROOT, {"submit_workers": 2}))
        ]
        for rig in rigs:
            teach(rig)
        compare("real hooks", rigs, lambda rig, sweep: sum(cpu_of_sweep(rig, sweep)))
        requests = functools.cache(recorded)
        compare("replayed", rigs, lambda rig, sweep: cpu_of_replay(rig, requests(rig, sweep)))
        report(
            "two workers: the smaller share of the decisions", 100 * min(shares_of_workers(rigs[2])), "%", at_least=40
        )
    finish()


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]) if sys.argv[1:] else sys.exit(__doc__))
