"""How `import` and `replay` grow from 100,000 made-up jobs to 1,000,000: python -m bench.history [csv] [sacct]"""

import gzip
import os
import random
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from bench.measuring import finish, report
from jobfit.logs.formats.sacct import FORMAT

JOBS_OF_A_KIND, BURST = 100, 10
PEAKS = ("MaxRSS", "AveRSS")


def made_up_jobs(count):
    """Kinds and users grow with the count. Jobs come in bursts, and the kinds take turns."""
    seeded, kinds = random.Random(count), count // JOBS_OF_A_KIND
    for job in range(count):
        kind, submit = job // BURST % kinds, 1_700_000_000 + job // BURST * BURST * 3_000_000 // count
        start, peak = submit + seeded.randrange(600), (200 + kind % 97 * 50) * seeded.uniform(0.8, 1.2)
        name = "".join(chr(97 + kind // 26**place % 26) for place in range(4))
        yield job + 1, kind, name, (submit, start, start + seeded.randrange(600, 7200)), seeded.random() < 0.02, peak


def write_csv(file, count):
    file.write("job,user,name,submit,start,end,status,request_mib,peak_mib\n")
    for job, kind, name, (submit, start, end), failed, peak in made_up_jobs(count):
        status = "failed" if failed else "done"
        file.write(f"{job},user{kind // 10},{name},{submit},{start},{end},{status},16000,{peak:.1f}\n")


def write_sacct(file, count):
    """With the fields that the manual gives. Each job has its batch and extern steps, and a fifth one of srun."""
    titles = FORMAT.split(",")
    file.write("|".join(titles) + "\n")
    for job, kind, name, times, failed, peak in made_up_jobs(count):
        elapsed = time.strftime("%H:%M:%S", time.gmtime(times[2] - times[1]))
        shared = {
            **dict(zip(("Submit", "Start", "End"), (datetime.fromtimestamp(each).isoformat() for each in times))),
            **{"Account": f"group{kind // 100}", "State": "FAILED" if failed else "COMPLETED", "Elapsed": elapsed},
            **{"NCPUS": 2, "ReqCPUS": 2, "NNodes": 1, "TotalCPU": elapsed, "AllocTRES": "cpu=2,mem=16000M,node=1"},
        }
        own = {
            **{
                "JobID": job,
                "User": f"user{kind // 10}",
                "Partition": "main",
                "JobName": f"{name}.sh",
                "QOS": "normal",
            },
            **{
                "WorkDir": f"/scratch/{name}",
                "ReqMem": "16000M",
                "ReqTRES": shared["AllocTRES"],
                "Timelimit": "1-00:00:00",
            },
            "SubmitLine": f"sbatch --mem=16000 -c 2 {name}.sh sample{job}.dat",
        }
        peaks = {"batch": peak, "extern": 0.2} if kind % 5 else {"batch": 9, "extern": 0.2, "0": peak}
        steps = (
            {"JobID": f"{job}.{step}", "JobName": step, "NTasks": 1, **dict.fromkeys(PEAKS, f"{mib * 1024:.0f}K")}
            for step, mib in peaks.items()
        )
        for row in (own, *steps):
            file.write("|".join([str(row.get(title, shared.get(title, ""))) for title in titles]) + "\n")


def measure(*arguments):
    """CPU seconds, and peak MiB."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    command = [sys.executable, "-m", "jobfit", "--policy", "default", *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(forms):
    for form in forms:
        write, commands, most_mib = FORMS[form]
        results = []
        for count in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as directory:
                log = Path(directory, "log.gz")
                with gzip.open(log, "wt", compresslevel=1) as file:
                    write(file, count)
                results.append({name: measure("--state", f"{directory}/state", name, log) for name in commands})
        for name, (seconds, mib) in results[1].items():
            report(f"CPU for the {name} of 1,000,000 jobs from {form}", seconds, "s")
            report(f"  over that of 100,000 ({name}, {form})", seconds / results[0][name][0], "x", at_most=12)
            report(f"  peak memory ({name}, {form})", mib, "MiB", at_most=most_mib)
    finish()


FORMS = {"csv": (write_csv, ("import", "replay"), 500), "sacct": (write_sacct, ("replay",), 1024)}

if __name__ == "__main__":
    main(sys.argv[1:] or FORMS)
