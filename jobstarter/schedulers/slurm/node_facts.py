"""Asks slurmctld about this node, at a cost that a cluster of thousands of nodes can bear."""

from __future__ import annotations

import os
import re
import time
from functools import partial
from typing import Optional

from jobcore.schedulers import slurm_commands
from jobcore.site.model import Site
from jobstarter.schedulers.control import NodeFacts
from jobstarter.schedulers.slurm.controller import lists_node

# A listing of n records is asked for at most once in n such spans, so all the nodes together ask once in each.
_SECONDS_PER_RECORD = 1.0
_NODE = re.compile(r"^([^\s|]+)\|(\d+)\|", re.M)
_RESERVATION = re.compile(r"^ReservationName=.*? StartTime=(\d+) EndTime=(\d+) .*? Nodes=(\S*) .*? Flags=(\S*)", re.M)


class ThisNode:
    """This host as Slurm knows it."""

    def __init__(self, site: Site, told: str) -> None:
        """`told` is the name that a job has given for it, or empty."""
        self._query, self._told = partial(slurm_commands.query, site), told
        self._name: Optional[str] = None
        self._cpus: Optional[int] = None
        self._list_nodes_at = self._list_reservations_at = 0.0
        self._maintenance: Optional[float] = None

    @property
    def name(self) -> str:
        """Slurm's name for this host. A job's word for it counts only if this host bears it out."""
        if self._name:
            return self._name
        host = os.uname().nodename.partition(".")[0]
        aliases = self._query("scontrol", "show", "aliases")
        names = (aliases or "").split() or [host]
        is_true = self._told in names or (re.fullmatch(r"\w[\w.-]*", self._told, re.A) and self._jobs_of(self._told))
        name = self._told if is_true else names[0]
        if aliases is not None:
            self._name = name
        return name

    def job_ids(self) -> list[str]:
        """Return the jobs that have a process here. This asks the node's own daemons, and not slurmctld."""
        return self._jobs_of(self.name)

    def _jobs_of(self, name: str) -> list[str]:
        listed = self._query("scontrol", "listpids", "*", name) or ""
        return list(dict.fromkeys(re.findall(r"^-?\d+ +(\d+) ", listed, re.M)))

    def ask(self) -> Optional[NodeFacts]:
        """Return the node's CPUs, reserved memory and next maintenance, or None if slurmctld does not tell them."""
        reserved_mib = self._ask_reserved_mib()
        if reserved_mib is None or not self._ask_maintenance():
            return None
        self._cpus = self._cpus or self._ask_cpus()
        return NodeFacts(self._cpus, reserved_mib, self._maintenance)

    def _ask_cpus(self) -> Optional[int]:
        """Ask for the CPUs that are not set aside for the system. sinfo counts those too."""
        found = re.search(r" CPUEfctv=(\d+) ", self._query("scontrol", "show", "node", self.name) or "")
        return int(found[1]) if found else None

    def _ask_reserved_mib(self) -> Optional[int]:
        # slurmctld adds up what is reserved only when somebody lists all nodes (`_slurm_rpc_dump_node_single`).
        # One such listing serves every node's next question, so the nodes take turns.
        lists_all = time.monotonic() >= self._list_nodes_at
        only = () if lists_all else (f"--nodes={self.name}",)
        listed = self._query("sinfo", "--noheader", "--all", "--Node", "--Format=NodeList:|,AllocMem:|", *only) or ""
        reserved = {name: int(mib) for name, mib in _NODE.findall(listed)}
        if lists_all:
            self._list_nodes_at = time.monotonic() + _SECONDS_PER_RECORD * len(reserved)
        return reserved.get(self.name)

    def _ask_maintenance(self) -> bool:
        """Bring the time of the next maintenance up to date if that is due, and return whether it is known."""
        if time.monotonic() < self._list_reservations_at:
            return True
        shown = self._query("scontrol", "--oneliner", "show", "reservation")
        if shown is None:
            return False
        self._maintenance = next_maintenance(shown, self.name, time.time())
        self._list_reservations_at = time.monotonic() + _SECONDS_PER_RECORD * shown.count("ReservationName=")
        return True


def next_maintenance(shown: str, node: str, now: float) -> Optional[float]:
    """Return the start of the first MAINT reservation on the node that has not ended."""
    starts = []
    for start, end, nodes, words in _RESERVATION.findall(shown):
        flags = words.split(",")
        if "MAINT" in flags and int(end) > now and ("ALL_NODES" in flags or lists_node(nodes, node)):
            starts.append(float(start))
    return min(starts, default=None)
