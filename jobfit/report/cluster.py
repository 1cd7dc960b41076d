"""Asks the scheduler for what a report needs and jobfit's own records do not show."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple, Optional

from esub.scheduler import registry
from jobcore.cost import DEFAULT_NODE, Node
from jobcore.errors import JobfitError
from jobcore.records import DecisionRecord, Run
from jobcore.resources import Amount
from jobcore.schedulers.traits import LSF, SLURM
from jobcore.site.model import Site
from jobfit.logs.asking import lsf, slurm
from jobfit.logs.asking.cluster import Nodes
from jobfit.logs.past_job import PastJob

_ASK_NODES = {SLURM.name: slurm.ask_nodes, LSF.name: lsf.ask_nodes}
_CLOCKS_DIFFER_S = 300


class Accounted(NamedTuple):
    """An attempt of a job as LSF's accounting has it, after any bmod."""

    ended: float
    reservation_mib: Amount
    project: Optional[str]


class ClusterFacts:
    """Asks each scheduler on this machine once, when the first of its runs is counted."""

    def __init__(
        self, site: Site, given: Optional[Node] = None, since: float = -math.inf, uid: Optional[int] = None
    ) -> None:
        """Take the node of --node as `given`. `since` and `uid` say which runs will be asked about."""
        self._site, self._given, self._since, self._uid = site, given, since, uid
        self._nodes: dict[str, Optional[Nodes]] = {}
        self._accounted: Optional[dict[tuple[Optional[int], str], list[Accounted]]] = None
        self.doubts: list[str] = []  # what could not be asked, and what that does to the figures

    @property
    def usual_node(self) -> Node:
        """The node that stands for the cluster: that of --node, or the scheduler's commonest, or an assumed one."""
        return self._given or next((nodes.usual for nodes in self._nodes.values() if nodes), DEFAULT_NODE)

    def nodes(self, name: str) -> Optional[Nodes]:
        """Return the nodes of the scheduler of this name, or None if it cannot be asked here."""
        if name not in self._nodes:
            self._nodes[name] = None
            if name in _ASK_NODES and registry.get(name).is_here(self._site):
                try:
                    self._nodes[name] = _ASK_NODES[name](self._site)
                except JobfitError as error:
                    self.doubts.append(f"The scheduler's nodes are unknown: {error}.")
        return self._nodes[name]

    def node_of(self, run: Run, decision: Optional[DecisionRecord]) -> tuple[Node, bool]:
        """Return the node that a run is counted in, and whether its size is assumed.

        The size is from site.yaml, or else --node, or else the scheduler. How jobs share a node is always from the
        scheduler.
        """
        stated, nodes = self._site.server_type(run.server_type), self.nodes(run.scheduler)
        listed = nodes.of("".join(run.hosts[:1]), decision.queue if decision else None) if nodes else DEFAULT_NODE
        size = self._given or listed
        is_known = (stated.slots and stated.memory_mib) or (nodes and not self._given)
        return type(listed)(stated.slots or size.cpus, stated.memory_mib or size.mib), not is_known

    def accounted(self, run: Run) -> Optional[Accounted]:
        """Return a run's entry in LSF's accounting, or None. Slurm's is not needed: it tells a job what it holds."""
        if run.scheduler != LSF.name:
            return None
        if self._accounted is None:
            self._accounted = collections.defaultdict(list)
            for job in self._lsf_jobs():
                entry = Accounted(job.ended or 0, job.request.resources.reservation_mib, job.request.project)
                self._accounted[job.uid, job.job_id].append(entry)
        attempts = self._accounted.get((run.uid, run.job_id), ())
        nearest = min(attempts, key=lambda attempt: abs(attempt.ended - run.ended), default=None)
        return nearest if nearest and abs(nearest.ended - run.ended) <= _CLOCKS_DIFFER_S else None

    def _lsf_jobs(self) -> Iterator[PastJob]:
        try:
            if registry.get(LSF.name).is_here(self._site):
                yield from lsf.accounted_jobs(self._site, self._since, self._uid)
        except (JobfitError, OSError):
            self.doubts.append(
                "A job that its owner changed with bmod counts as jobfit left it, since lsb.acct cannot be read here."
            )
