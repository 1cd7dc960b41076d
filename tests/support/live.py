"""Made-up reports of running jobs."""

import os
import time

from jobcache.shared_fs import live


def job(job_id, uid=None, hosts="n1", **fields):
    usual = dict.fromkeys(live.Job._fields[:-2]) | {
        "id": f"run{job_id}",
        "job_id": str(job_id),
        "uid": os.getuid() if uid is None else uid,
        "scheduler": "lsf",
        "started": 1_700_000_000,
        "hosts": hosts,
        "expected_hosts": 1,
        "state": live.RUNNING,
        "elapsed_s": 90_000,
        "held_s": 0,
        "credited_s": 0,
        "asked_cpus": 8,
        "reserved_cpus": 2,
        "used_cpus": 1.5,
        "asked_mib": 16384,
        "reserved_mib": 2048,
        "used_mib": 900,
        "demand_mib": 1000,
        "gpus": 0,
        "cpu_idle_s": 0,
    }
    return live.Job(**usual | fields)


def report(places, host, jobs, age_s=0, curves=(), **fields):
    node = live.Node(host, 60, 64, 3, 256_000, 4000, False, False)._replace(**fields)
    live.write_report(places, node, jobs, curves)
    os.utime(places.live / "nodes" / host, (time.time() - age_s,) * 2)
