"""Asks the scheduler for what a report needs and jobfit's own records do not show."""

from __future__ import annotations

import collections
import importlib
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Optional

from esub.scheduler import registry
from jobcache.accounting.tally import Accounted
from jobcore.cost import DEFAULT_NODE, Node
from jobcore.errors import JobfitError
from jobcore.schedulers.traits import LSF, SLURM
from jobcore.site.model import Site

if TYPE_CHECKING:
    from jobfit.logs.asking.cluster import Nodes
    from jobfit.logs.past_job import PastJob

_ASKING = {SLURM.name: "jobfit.logs.asking.slurm", LSF.name: "jobfit.logs.asking.lsf"}  # slow to import
_CLOCKS_DIFFER_S = 300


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
            if name in _ASKING and registry.get(name).is_here(self._site):
                try:
                    self._nodes[name] = importlib.import_module(_ASKING[name]).ask_nodes(self._site)
                except JobfitError as error:
                    self.doubts.append(f"The scheduler's nodes are unknown: {error}.")
        return self._nodes[name]

    def node_of(self, scheduler: str, server_type: str, queue: str, host: str = "") -> tuple[Node, bool]:
        """Return the node that runs in this place are counted in, and whether its size is assumed.

        The size is from site.yaml, or else --node, or else the scheduler. How jobs share a node is always from the
        scheduler, and so is a number of GPUs that the other two do not give.
        """
        stated, nodes = self._site.server_type(server_type), self.nodes(scheduler)
        listed = nodes.of(host, queue) if nodes else DEFAULT_NODE
        size = self._given or listed
        is_known = (stated.slots and stated.memory_mib) or (nodes and not self._given)
        gpus = stated.gpus or size.gpus or listed.gpus
        return type(listed)(stated.slots or size.cpus, stated.memory_mib or size.mib, gpus), not is_known

    def has_unlike_hosts(self, scheduler: str) -> bool:
        """Return whether the node that a run is counted in depends on its host."""
        nodes = self.nodes(scheduler)
        return bool(nodes and len({nodes.usual, *nodes.of_queue.values(), *nodes.sizes.values()}) > 1)

    def accounted(self, scheduler: str, uid: int, job_id: str, ended: float) -> Optional[Accounted]:
        """Return a run's entry in LSF's accounting, or None."""
        attempts = self.accounting(scheduler).get((uid, job_id), ())
        nearest = min(attempts, key=lambda attempt: abs(attempt.ended - ended), default=None)
        return nearest if nearest and abs(nearest.ended - ended) <= _CLOCKS_DIFFER_S else None

    def accounting(self, scheduler: str) -> Mapping[tuple[Optional[int], str], list[Accounted]]:
        """Return LSF's accounting, by uid and job id. Slurm's is not needed: it tells a job what it holds."""
        if scheduler != LSF.name:
            return {}
        if self._accounted is None:
            self._accounted = collections.defaultdict(list)
            for job in self._lsf_jobs():
                entry = Accounted(job.ended or 0, job.request.resources.reservation_mib, job.request.project)
                self._accounted[job.uid, job.job_id].append(entry)
        return self._accounted

    def _lsf_jobs(self) -> Iterator[PastJob]:
        try:
            if registry.get(LSF.name).is_here(self._site):
                from jobfit.logs.asking import lsf

                yield from lsf.accounted_jobs(self._site, self._since, self._uid)
        except (JobfitError, OSError):
            self.doubts.append(
                "A job that its owner changed with bmod counts as jobfit left it, since lsb.acct cannot be read here."
            )
