"""A month of a made-up cluster, of any size, in each form that jobfit reads. The same size gives the same jobs."""

import csv
import hashlib
import itertools
import json
import random
import time
from typing import NamedTuple

START, MONTH_S = 1_750_000_000, 30 * 86400
PROGRAMS = ("align", "mesh", "solve", "train", "fold", "render", "route", "sample", "fit", "merge")
ENDINGS = {"COMPLETED": 88, "FAILED": 6, "CANCELLED": 3, "TIMEOUT": 2, "OUT_OF_MEMORY": 1}
SACCT_TITLES = (
    "JobID User Account Partition JobName WorkDir State Submit Start End Elapsed NCPUS ReqCPUS NNodes NTasks ReqMem "
    "MaxRSS AveRSS TotalCPU ReqTRES AllocTRES QOS Timelimit SubmitLine"
).split()


class Kind(NamedTuple):
    user: int
    name: str
    cpus: int
    gpus: int
    mib: int
    limit_s: int
    peak_mib: float
    run_s: float
    busy: float  # the share of its CPUs that it uses
    elements: int  # 1 unless it is an array
    is_script: bool


class Job(NamedTuple):
    kind: Kind
    number: int
    array: int  # the number of its array's first job
    data: str
    submit: int
    start: int
    elapsed: int
    state: str
    peak_mib: float

    end = property(lambda job: job.start + job.elapsed)
    user = property(lambda job: f"user{job.kind.user}")
    account = property(lambda job: f"group{job.kind.user // 12}")
    directory = property(lambda job: f"/home/{job.user}/{job.kind.name}")
    cpu_s = property(lambda job: job.elapsed * job.kind.cpus * job.kind.busy)
    command = property(lambda job: f"{job.kind.name} --input {job.data}.dat --threads {job.kind.cpus}")


def letters(number):
    """Digits in a name would be masked."""
    return "".join(chr(97 + int(digit)) for digit in str(number))


def new_kind(seeded, user, serial):
    mib, run_s = 1024 << seeded.randrange(7), seeded.lognormvariate(7.3, 1.1)
    return Kind(
        user=user,
        name=f"{seeded.choice(PROGRAMS)}_{letters(serial)}",
        cpus=seeded.choice((1, 1, 1, 2, 4, 4, 8, 16, 32)),
        gpus=seeded.random() < 0.08,
        mib=mib,
        limit_s=3600 * (1 + int(run_s / 900)),
        peak_mib=mib * seeded.uniform(0.03, 0.6),
        run_s=run_s,
        busy=seeded.uniform(0.15, 1),
        elements=seeded.choice((5, 20, 40)) if seeded.random() < 0.1 else 1,
        is_script=seeded.random() < 0.7,
    )


def jobs(count):
    """A few users submit most jobs. Each goes back to their latest kinds of job, and now and then makes a new one."""
    seeded, serials, number = random.Random(count), itertools.count(), 0
    kinds = [[] for _ in range(3 + int(2 * count**0.5))]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(kinds) + 1)))
    while number < count:
        (user,) = seeded.choices(range(len(kinds)), cum_weights=weights)
        if not kinds[user] or seeded.random() < 0.06:
            kinds[user] = [*kinds[user][-5:], new_kind(seeded, user, next(serials))]
        kind, first, data = seeded.choice(kinds[user]), number + 1, f"case{seeded.randrange(5000)}"
        submit = START + number * MONTH_S // count
        for number in range(first, min(first + kind.elements, count + 1)):
            (state,) = seeded.choices(list(ENDINGS), ENDINGS.values())
            elapsed = min(1 + int(kind.run_s * seeded.lognormvariate(0, 0.3)), kind.limit_s)
            peak_mib = min(kind.peak_mib * seeded.lognormvariate(0, 0.12), kind.mib)
            start = submit + int(seeded.expovariate(1 / 600))
            elapsed = kind.limit_s if state == "TIMEOUT" else elapsed
            yield Job(kind, number, first, data, submit, start, elapsed, state, peak_mib)


def stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def clock(seconds):
    return f"{int(seconds // 86400)}-{time.strftime('%H:%M:%S', time.gmtime(seconds))}".removeprefix("0-")


def submit_line(job):
    kind = job.kind
    if kind.is_script or kind.elements > 1:
        return f"sbatch {kind.name}.sh {job.data}"
    return f"sbatch -c {kind.cpus} --mem={kind.mib} --wrap {job.command}"


def write_sacct(file, count):
    """Each job has its batch and extern steps, and one with a GPU has a step of srun too."""
    print(*SACCT_TITLES, sep="|", file=file)
    for job in jobs(count):
        kind = job.kind
        listed = f"{job.array}_{job.number - job.array}" if kind.elements > 1 else job.number
        tres = f"cpu={kind.cpus},{'gres/gpu=1,' * kind.gpus}mem={kind.mib}M,node=1"
        shared = {"Account": job.account, "State": job.state, "Elapsed": clock(job.elapsed), "AllocTRES": tres}
        shared.update(Submit=stamp(job.submit), Start=stamp(job.start), End=stamp(job.end), TotalCPU=clock(job.cpu_s))
        shared.update(NCPUS=kind.cpus, ReqCPUS=kind.cpus, NNodes=1)
        own = {"JobID": listed, "User": job.user, "Partition": "main", "WorkDir": job.directory, "QOS": "normal"}
        own.update(ReqMem=f"{kind.mib}M", ReqTRES=tres, Timelimit=clock(kind.limit_s), SubmitLine=submit_line(job))
        rows = [{**own, "JobName": "wrap" if "--wrap" in own["SubmitLine"] else f"{kind.name}.sh"}]
        peaks = {"batch": 9, "extern": 0.2, "0": job.peak_mib} if kind.gpus else {"batch": job.peak_mib, "extern": 0.2}
        for step, mib in peaks.items():
            kib = f"{mib * 1024:.0f}K"
            rows.append({"JobID": f"{listed}.{step}", "JobName": step, "NTasks": 1, "MaxRSS": kib, "AveRSS": kib})
        for row in rows:
            file.write("|".join([str(row.get(title, shared.get(title, ""))) for title in SACCT_TITLES]) + "\n")


def write_sacct_json(file, count):
    def tres(**amounts):
        return [{"type": name, "count": amount} for name, amount in amounts.items()]

    file.write('{"meta": {}, "jobs": [')
    for job in jobs(count):
        held, used = tres(cpu=job.kind.cpus, mem=job.kind.mib, node=1), tres(mem=int(job.peak_mib * 2**20))
        times = {"elapsed": job.elapsed, "start": job.start, "end": job.end}
        step = {"step": {"id": f"{job.number}.batch"}, "state": [job.state], "time": times, "tasks": {"count": 1}}
        record = {
            **{"job_id": job.number, "user": job.user, "account": job.account, "partition": "main"},
            **{"name": f"{job.kind.name}.sh", "working_directory": job.directory, "submit_line": submit_line(job)},
            **{
                "state": {"current": [job.state]},
                "allocation_nodes": 1,
                "tres": {"requested": held, "allocated": held},
            },
            "time": {**times, "submission": job.submit, "total": {"seconds": int(job.cpu_s)}},
            "required": {"CPUs": job.kind.cpus, "memory_per_node": job.kind.mib},
            "steps": [{**step, "nodes": {"count": 1}, "tres": {"requested": {"max": used, "total": used}}}],
        }
        file.write(f"{',' * (job.number > 1)}\n{json.dumps(record)}")
    file.write("\n]}\n")


def write_lsb_acct(file, count):
    """As LSF 10.1 writes it, which is in the order of the jobs' ends."""
    for job in sorted(jobs(count), key=lambda job: job.end):
        kind, is_done, kib = job.kind, job.state == "COMPLETED", int(job.peak_mib * 1024)
        fields = [
            *("JOB_FINISH", "10.1", job.end, job.array, 30_000 + kind.user, 0, kind.cpus, job.submit, 0, 0, job.start),
            *(job.user, "main", f"span[hosts=1] rusage[mem={kind.mib}]", "", "", "login", job.directory, *[""] * 4),
            *(0, 1, f"{kind.cpus}*host{job.number % 300}", 64 if is_done else 32, 1, kind.name, job.command),
            *(round(job.cpu_s, 2), 0, kib, *[0] * 16, "", job.account, 0 if is_done else 256, kind.cpus, "", ""),
            *(job.number - job.array + 1 if kind.elements > 1 else 0, kib, 0, *[""] * 4, 0, "", 0, *["", -1] * 20),
        ]
        print(*[f'"{field}"' if isinstance(field, str) else field for field in fields], file=file)


def write_csv(file, count):
    rows = csv.writer(file, lineterminator="\n")
    rows.writerow("job user project name submit start end status cpus request_mib peak_mib cpu_time".split())
    for job in jobs(count):
        of_run = (job.submit, job.start, job.end, job.state, job.kind.cpus, job.kind.mib, round(job.peak_mib, 1))
        rows.writerow((job.number, job.user, job.account, job.kind.name, *of_run, round(job.cpu_s)))


def write_run_times(file, count):
    seeded = random.Random(count)
    file.writelines(f"{seeded.lognormvariate(8, 0.5):.0f}\n" for _ in range(count))


def write_spool(directory, count, busiest_uid):
    """Each job's decision and run, as the services leave them for the collector."""

    def name(*parts):
        return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()

    def records(job):
        kind, asked = job.kind, {"cpus": job.kind.cpus, "reservation_mib": job.kind.mib}
        granted = {**asked, "reservation_mib": min(int(1.5 * kind.peak_mib), kind.mib)}
        both = {"uid": 30_000 + kind.user if kind.user else busiest_uid, "scheduler": "slurm", "requested": asked}
        both.update(id=name(job.number), signature=name(kind.name))
        decision = {"time": job.submit, "label": kind.name, "mode": "enforce", "policy": "made-up", "queue": "main"}
        yield "decision", {**both, **decision, "project": job.account, "outcome": {"granted": granted}}
        usage = {"elapsed_s": job.elapsed, "cpu_s": round(job.cpu_s, 1), "demand_mib": round(job.peak_mib, 1)}
        run = {"part": both["id"], "decision_id": both["id"], "job_id": str(job.number), "server_type": "default"}
        run.update(hosts=[f"host{job.number % 300}"], started=job.start, ended=job.end, granted=granted, usage=usage)
        run.update(cpu_profile=[[round(kind.cpus * kind.busy, 2), job.elapsed]])
        yield "run", {**both, **run, "ending": "completed" if job.state == "COMPLETED" else "failed"}

    directory.mkdir(parents=True)
    lines = (json.dumps(record, separators=(",", ":")) for job in jobs(count) for record in records(job))
    while batch := list(itertools.islice(lines, 400)):
        header = json.dumps({"jobfit_spool": 1, "records": len(batch)})
        (directory / f"{time.time_ns():020d}-{name(batch[0])[:12]}.jsonl").write_text("\n".join([header, *batch, ""]))
