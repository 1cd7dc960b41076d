"""How `import` and `replay` grow from 100,000 made-up jobs to 1,000,000."""

import gzip
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from bench.measuring import finish, report

JOBS_OF_A_KIND, BURST = 100, 10


def write_log(path, count):
    """Kinds and users grow with the count. Jobs come in bursts, and the kinds take turns."""
    seeded, kinds = random.Random(count), count // JOBS_OF_A_KIND
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write("job,user,name,submit,start,end,status,request_mib,peak_mib\n")
        for job in range(count):
            kind, submit = job // BURST % kinds, 1_700_000_000 + job // BURST * BURST * 3_000_000 // count
            start, peak = submit + seeded.randrange(600), (200 + kind % 97 * 50) * seeded.uniform(0.8, 1.2)
            end = start + seeded.randrange(600, 7200)
            name = "".join(chr(97 + kind // 26**place % 26) for place in range(4))
            status = "failed" if seeded.random() < 0.02 else "done"
            file.write(f"{job},user{kind // 10},{name},{submit},{start},{end},{status},16000,{peak:.1f}\n")


def measure(*arguments):
    """Seconds, and peak MiB."""
    start, quiet = time.perf_counter(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    command = [sys.executable, "-m", "jobfit", "--policy", "default", *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    results = []
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            log = Path(directory, "log.csv.gz")
            write_log(log, count)
            results.append({name: measure("--state", f"{directory}/state", name, log) for name in ("import", "replay")})
    for name, (seconds, mib) in results[1].items():
        report(f"{name} of 1,000,000 jobs", seconds, "s")
        report("  over that of 100,000", seconds / results[0][name][0], "x", at_most=12)
        report("  peak memory", mib, "MiB", at_most=500)
    finish()


if __name__ == "__main__":
    main()
