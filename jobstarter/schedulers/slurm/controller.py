"""Asks slurmctld about a job, where its variables cannot say or cannot be trusted."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Optional

from jobcore.records import Ending
from jobcore.schedulers import slurm_admin_comment, slurm_commands
from jobcore.site.hostlist import expand_hosts
from jobcore.site.model import Site
from jobcore.tag import OwnMemory

_DETAILS = re.compile(r"\n +Socks/Node=(.*?)\n +MinCPUsNode=\d+ MinMemory(\w+)=(\d+)", re.S)
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+)", re.M)
_ELEMENT = re.compile(r"JobId=\d+ ArrayJobId=(\d+) ArrayTaskId=(\d+) ")
_ENDINGS = {
    "COMPLETED": Ending.COMPLETED,
    "FAILED": Ending.FAILED,
    "CANCELLED": Ending.SIGNALLED,
    "TIMEOUT": Ending.WALLTIME,
    "OUT_OF_MEMORY": Ending.SCHEDULER_LIMIT,
}


@dataclass(frozen=True)
class SlurmJob:
    """What slurmctld holds for a job."""

    decision_id: Optional[str] = None
    own_memory: Optional[OwnMemory] = None
    reservation_mib: Optional[int] = None  # on this node; None for a whole node's memory
    each_mib: Optional[int] = None  # the present figure for each CPU, GPU or node
    element: Optional[tuple[int, int]] = None  # its array's id and its index in that


def ask(site: Site, job_id: str, uid: int, node: str) -> Optional[SlurmJob]:
    """Ask slurmctld about the job on this node. None if it does not answer. This may take many seconds."""
    layout = "--Format=JobID:|,UserID:|,MinMemory:|,mem-per-tres:|,admin_comment:"
    listed = slurm_commands.query(site, "squeue", "--noheader", "--all", "--noconvert", layout, f"--jobs={job_id}")
    shown = None if listed is None else slurm_commands.query(site, "scontrol", "--details", "show", "job", job_id)
    return None if listed is None or shown is None else parse(listed, shown, job_id, uid, node)


def ask_allowed_ram_pct(site: Site) -> Optional[int]:
    """Ask slurmctld for AllowedRAMSpace. None if it does not answer."""
    shown = slurm_commands.query(site, "scontrol", "show", "config")
    found = re.search(r"^AllowedRAMSpace\s*=\s*(\d{1,9})", shown or "", re.M)
    return int(found[1]) if found else None


def ask_ending(site: Site, job_id: str, uid: int, restarts: int) -> Optional[Ending]:
    """Ask slurmctld how this run of the job ended. None if it has yet to hear of the end."""
    layout = "--Format=JobID:|,UserID:|,RestartCnt:|,State:"
    listed = slurm_commands.query(site, "squeue", "--noheader", "--all", "--states=all", layout, f"--jobs={job_id}")
    for line in (listed or "").splitlines():
        job, _, state = line.strip().rpartition("|")
        if job == f"{job_id}|{uid}|{restarts}":
            return None if state in ("RUNNING", "COMPLETING") else _ENDINGS.get(state, Ending.UNKNOWN)
    return Ending.UNKNOWN


def parse(listed: str, shown: str, job_id: str, uid: int, node: str) -> SlurmJob:
    """Parse the output of squeue (`listed`) and of `scontrol --details show job` (`shown`).

    The fields that are asked of squeue hold no text of a user's, so they cannot be forged.
    """
    rows = (line.split("|", 4) for line in listed.splitlines())
    row = next((row for row in rows if len(row) == 5 and row[:2] == [job_id, str(uid)]), None)
    if row is None:
        return SlurmJob()
    each = re.search(r"gpu\S*?[:=](\d+)(?:,|$)", row[3]) or re.match(r"(\d+)", row[2])
    # The id of an array's last element shows all its elements, so the job's own record is picked. A second match can
    # only have been forged by a name or a comment.
    records = [record for record in re.split(r"\n\n(?=JobId=)", shown) if record.startswith(f"JobId={job_id} ")]
    record = records[0] if len(records) == 1 else ""
    element = _ELEMENT.match(record)
    return SlurmJob(
        decision_id=slurm_admin_comment.decision_id(row[4].strip()),
        own_memory=slurm_admin_comment.own_memory(row[4].strip()),
        reservation_mib=_share_mib(record, node) if each and int(each[1]) else None,
        each_mib=int(each[1]) if each else None,
        element=(int(element[1]), int(element[2])) if element else None,
    )


def _share_mib(record: str, node: str) -> Optional[int]:
    """Return the job's memory on this node, from its record. None if a name or a comment imitates the details."""
    details = _DETAILS.findall(record) if record.count("Socks/Node=") == 1 else []
    shares = _SHARE.findall(details[0][0]) if details else []
    here = [mib for nodes, mib in shares if lists_node(nodes, node)]
    return max(map(int, here or [mib for _, mib in shares]), default=0) or None


def lists_node(nodes: str, node: str) -> bool:
    """Return whether a host list names the node."""
    try:
        return node in expand_hosts(nodes)
    except ValueError:
        return False
