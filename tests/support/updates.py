"""The messages that the hooks send for `scontrol update` and bmod."""

from esub.lsf.syntax.parm import format_parm
from jobcore.site.model import Site
from support.deciding import counter_for

BJOBS = """
Job <16>, Job Name <{name}>, User <{user}>, Project <{project}>, Status <{status}>, Queue <{queue}>, Command <true>
Tue Dec 29 03:18:47: Submitted from host <one>, CWD </data>, 2 Task(s), Requested Resources <{requirement}>;

 RUNLIMIT
 5.0 min

 MEMLIMIT
 1024000 K
"""


def scontrol_update(policy, job, change, state="0"):
    record = {"min_cpus": "1", "pn_min_cpus": "1", "min_nodes": "1", "partition": "main", "name": "solve", **job}
    fields = {**{f"job.{name}": value for name, value in record.items()}, **{f"new.{n}": v for n, v in change.items()}}
    return counter_for(policy)({"op": "slurm-update", "state": state, "batch": "1", **fields})


def bmod(policy, change, site=Site(), **job):  # noqa: B008
    """With `found=False`, bjobs shows nothing."""
    shown = {
        "name": "solve",
        "project": "default",
        "user": "alice",
        "status": "PEND",
        "queue": "main",
        "requirement": "rusage[mem=1000]",
        **job,
    }
    parm = format_parm({"LSB_SUB_MODIFY": "Y", "LSB_SUB_COMMAND_LINE": "16", **change})
    counter, message = counter_for(policy, site), {"op": "lsf", "parm": parm, "shows_jobs": "1"}
    if (reply := counter(message)).get("show") != "16":
        return reply
    return counter({**message, "job": BJOBS.format(**shown) if job.get("found", True) else ""})
