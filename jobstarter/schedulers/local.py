"""Implements the node side with no scheduler: for `jobfit run`, or a starter that was called outside a job."""

from __future__ import annotations

from collections.abc import Mapping

from jobcore.site.model import Site
from jobstarter.allocation import Allocation, without_unasked_ceiling
from jobstarter.schedulers.interface import NodeScheduler


class Local(NodeScheduler):
    job_id_variable = ""

    def allocate(self, tagged: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
        return without_unasked_ceiling(tagged, site)


SCHEDULER = Local()
