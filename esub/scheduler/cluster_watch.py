"""Keeps the settings current with what the running schedulers say of themselves."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Optional

from esub.scheduler import registry
from esub.settings import Settings
from jobcore import codec
from jobcore.files import write_atomic
from jobcore.site.bounds import Unread
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.site.paths import Places

POLL_S = 15.0
_IDLE_POLL_S = 600.0  # on a machine whose answers serve only `explain`, of which there may be thousands
_RETRY_S = 3.0
_PAUSE_FACTOR = 20  # a large cluster is asked less often, so that answering takes a twentieth of the time at most
_NOT_YET = Unread("jobfit has not yet asked the scheduler for its limits", "Wait a few seconds")
log = logging.getLogger(__name__)


def with_clusters(settings: Settings, clusters: Iterable[Cluster]) -> Settings:
    """Return the settings with these clusters in place of any earlier ones; the same object if nothing changes."""
    site, clusters = settings.site, tuple(clusters)
    if clusters == site.clusters:
        return settings
    site = replace(site, clusters=clusters)
    for cluster in clusters:
        site = registry.get(cluster.scheduler).apply_cluster(site, cluster)
    return replace(settings, site=site)


def ask_clusters(site: Site) -> list[Cluster]:
    """Ask each scheduler that has its commands on this machine."""
    return [cluster for each in registry.every().values() if (cluster := each.ask_cluster(site))]


def ask_and_apply(settings: Settings) -> Settings:
    """Return the settings with what the schedulers on this machine say now."""
    return with_clusters(settings, ask_clusters(settings.site))


def saved_cluster(places: Places, name: str) -> Optional[Cluster]:
    """Return what the scheduler last told this machine's submit service, or None if the caller cannot read that."""
    with contextlib.suppress(OSError, ValueError):
        return codec.loads(Cluster, places.cluster(name).read_bytes())
    return None


class ClusterWatch:
    """Holds what the schedulers last told a service, starting from what the submit service has saved."""

    def __init__(self, places: Places, site: Site) -> None:
        self._places, self._due = places, -math.inf
        self._doubted: set[str] = set()
        self._saved: dict[str, Cluster] = {}
        self._stamps: dict[str, int] = {}
        here = [name for name, each in registry.every().items() if each.is_here(site)]
        self._clusters = {name: saved_cluster(places, name) or Cluster(name, unread=_NOT_YET) for name in here}

    def poll(self, site: Site) -> None:
        """Ask the schedulers if it is time to. This may block."""
        started = time.monotonic()
        if started < self._due:
            return
        answers = ask_clusters(site)
        self._clusters = {answer.scheduler: self._believed(answer) for answer in answers}
        ended = time.monotonic()
        if answers and not any(answer.sizes_jobs_here for answer in answers):
            self._due = ended + _IDLE_POLL_S
        elif self._doubted or not all(answer.queues for answer in answers):
            self._due = ended + _RETRY_S
        else:
            self._due = ended + max(POLL_S, _PAUSE_FACTOR * (ended - started))

    def save(self) -> None:
        """Write the answers that have changed, for the service's other workers, its next start and `doctor`."""
        for name, cluster in self._clusters.items():
            if self._saved.get(name) is not cluster:
                write_atomic(self._places.cluster(name), codec.dumps(cluster).encode(), 0o600)
                self._saved[name] = cluster

    def follow(self) -> None:
        """Take the answers that another process has saved, in place of asking."""
        for name in self._clusters:
            with contextlib.suppress(OSError):
                stamp = self._places.cluster(name).stat().st_mtime_ns
                if stamp != self._stamps.get(name) and (saved := saved_cluster(self._places, name)):
                    self._clusters[name], self._stamps[name] = saved, stamp

    def apply(self, settings: Settings) -> Settings:
        """Return the settings with the latest answers; the same object if it has them already."""
        return with_clusters(settings, self._clusters.values())

    def _believed(self, answer: Cluster) -> Cluster:
        """Return the answer to go by. A single failure changes nothing, since a busy scheduler can miss a question."""
        name, before = answer.scheduler, self._clusters.get(answer.scheduler)
        if answer.unread and before and not before.unread and name not in self._doubted:
            self._doubted.add(name)
            return before
        self._doubted.discard(name)
        if before and answer.slurm_config is None:
            answer = replace(answer, slurm_config=before.slurm_config)
        if before and answer.lsf_config is None:
            answer = replace(answer, lsf_config=before.lsf_config)
        if answer == before:
            return before
        if answer.unread:
            log.warning("no job is lowered, since %s. %s", answer.unread.reason, answer.unread.remedy)
        return answer
