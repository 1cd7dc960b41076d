"""Asks slurmctld about a job, where its variables cannot say or cannot be trusted."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Optional

from jobcache.schedulers import slurm_admin_comment, slurm_commands
from jobcache.site import Site
from jobcache.site.hostlist import expand_hosts
from jobcache.tag import OwnMemory

_DETAILS = re.compile(r"\n +Socks/Node=(.*?)\n +MinCPUsNode=\d+ MinMemory(\w+)=(\d+)", re.S)
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+)", re.M)


@dataclass(frozen=True)
class SlurmJob:
    """What slurmctld holds for a job."""

    decision_id: Optional[str] = None
    own_memory: Optional[OwnMemory] = None
    reservation_mib: Optional[int] = None  # on this node; None for a whole node's memory
    each_mib: Optional[int] = None  # the present figure for each CPU, GPU or node


def ask(site: Site, job_id: str, uid: int, node: str) -> Optional[SlurmJob]:
    """Ask slurmctld about the job on this node. None if it does not answer. This may take many seconds."""
    layout = "--Format=JobID:|,UserID:|,MinMemory:|,mem-per-tres:|,admin_comment:"
    listed = slurm_commands.query(site, "squeue", "--noheader", "--all", "--noconvert", layout, f"--jobs={job_id}")
    shown = None if listed is None else slurm_commands.query(site, "scontrol", "--details", "show", "job", job_id)
    return None if listed is None or shown is None else parse(listed, shown, job_id, uid, node)


def parse(listed: str, shown: str, job_id: str, uid: int, node: str) -> SlurmJob:
    """Parse the output of squeue (`listed`) and of `scontrol --details show job` (`shown`).

    The fields that are asked of squeue hold no text of a user's, so they cannot be forged.
    """
    rows = (line.split("|", 4) for line in listed.splitlines())
    row = next((row for row in rows if len(row) == 5 and row[:2] == [job_id, str(uid)]), None)
    if row is None:
        return SlurmJob()
    each = re.search(r"gpu\S*?[:=](\d+)(?:,|$)", row[3]) or re.match(r"(\d+)", row[2])
    return SlurmJob(
        decision_id=slurm_admin_comment.decision_id(row[4].strip()),
        own_memory=slurm_admin_comment.own_memory(row[4].strip()),
        reservation_mib=_share_mib(shown, job_id, node) if each and int(each[1]) else None,
        each_mib=int(each[1]) if each else None,
    )


def _share_mib(shown: str, job_id: str, node: str) -> Optional[int]:
    """The job's memory on this node, from `scontrol --details show job`.

    The id of an array's last element shows all its elements, so the job's own record is picked. A second match can only
    have been forged by a name or a comment, and gives None.
    """
    records = [record for record in re.split(r"\n\n(?=JobId=)", shown) if record.startswith(f"JobId={job_id} ")]
    details = _DETAILS.findall(records[0]) if len(records) == 1 and records[0].count("Socks/Node=") == 1 else []
    shares = _SHARE.findall(details[0][0]) if details else []
    here = [mib for nodes, mib in shares if _lists(nodes, node)]
    return max(map(int, here or [mib for _, mib in shares]), default=0) or None


def _lists(nodes: str, node: str) -> bool:
    try:
        return node in expand_hosts(nodes)
    except ValueError:
        return False
