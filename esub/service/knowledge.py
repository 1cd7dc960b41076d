"""Keeps a submit service's pipeline up to date: with the policy, the scheduler's settings, the keys and the mirror."""

from __future__ import annotations

import functools
import logging
import sqlite3
import threading
from typing import Optional

from esub.pipeline import Pipeline
from esub.scheduler.cluster_watch import ClusterWatch
from esub.settings import Settings, Sources, Stamp, save_compiled
from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs import keys, off_switch
from jobcache.shared_fs.mirror import Mirror
from jobcore.errors import InputError
from jobcore.files import write_atomic
from jobcore.records import Reports
from jobcore.service.background import PeriodicTask
from jobcore.service.faults import FaultCounter
from jobcore.site.paths import Places

MAX_REMEMBERED = 20_000
log = logging.getLogger(__name__)


class CurrentPipeline:
    """The up-to-date pipeline. Only the process that `leads` reads the shared filesystem; others read its copies."""

    def __init__(
        self, sources: Sources, settings: Settings, places: Places, faults: FaultCounter, *, leads: bool
    ) -> None:
        self._sources, self._places, self._faults, self._leads = sources, places, faults, leads
        self._key, self._tag_keys = keys.local_key(places), keys.tag_keys(places)
        self._mirror = Mirror(places)
        self._clusters = ClusterWatch(places, settings.site)
        self.pipeline = self._make_pipeline(settings)
        self._forget_lookups()
        self._mirrored: Optional[str] = None
        self._seen: tuple[Stamp, ...] = ()
        self._synced = threading.Event()

    def start(self, interval_s: float) -> None:
        """Start the background tasks that keep the pipeline current. With no site key yet, wait a moment for it."""
        refreshed = Mirror(self._places)
        PeriodicTask("read the shared filesystem", lambda: self._sync(refreshed), interval_s)
        PeriodicTask("ask the scheduler for its settings", self._poll_clusters, interval_s)
        PeriodicTask("reload the policy", self._reload, interval_s)
        if self._key is None:
            self._synced.wait(2 * interval_s)

    def follow_mirror(self, mirror: Optional[Mirror] = None) -> None:
        """Forget the look-ups if the mirror has changed. A thread other than the loop brings its own `mirror`."""
        if (version := (mirror or self._mirror).version()) != self._mirrored:  # a command may have refreshed it, too
            self._mirrored = version
            self._forget_lookups()

    def _forget_lookups(self) -> None:
        self._knowledge = functools.lru_cache(MAX_REMEMBERED)(self._mirror.lookup)
        self._reported = functools.cache(self._mirror.reports)

    def _lookup(self, uid: int, signature: str) -> Optional[Knowledge]:
        try:
            return self._knowledge(uid, signature)
        except (sqlite3.Error, OSError, ValueError):
            self._faults.count("broken-snapshot")
            return None

    def _reports(self) -> Reports:
        try:
            return self._reported()
        except (sqlite3.Error, OSError):
            return ()

    def _make_pipeline(self, settings: Settings) -> Pipeline:
        return Pipeline(self._clusters.apply(settings), self._key, self._lookup, self._reports, self._tag_keys)

    def _poll_clusters(self) -> None:
        if self._leads:
            self._clusters.poll(self.pipeline.site)
            self._clusters.save()
        else:
            self._clusters.follow()

    def _reload(self) -> None:
        stamps, pipeline = self._sources.stamps(), self.pipeline
        same_keys = (pipeline.key, pipeline.tag_keys) == (self._key, self._tag_keys)
        if stamps == self._seen and same_keys and self._clusters.apply(pipeline.settings) is pipeline.settings:
            return
        self._seen, settings = stamps, None
        try:
            settings = pipeline.settings if stamps == pipeline.settings.stamps else self._sources.load()
        except InputError as error:
            if self._leads:
                log.error("%s; keeping policy %s", error, pipeline.settings.policy.version)
                self._faults.count("broken-policy")
        self.pipeline = self._make_pipeline(settings or pipeline.settings)
        if self._leads and self.pipeline.plans_walltimes:
            write_atomic(self._places.planned, b"", 0o644)
        if self._leads and settings:
            policy = settings.policy
            log.info("policy %s: %s, %d rules", policy.version, policy.mode, len(policy.rules))
            save_compiled(self._places.compiled, self.pipeline.settings)

    def _sync(self, mirror: Mirror) -> None:
        key = keys.shared_key(self._places, create=False) if self._leads else keys.local_key(self._places)
        self._tag_keys = self.pipeline.tag_keys = keys.tag_keys(self._places)
        if key != self._key:
            self._key = self.pipeline.key = key
        self._synced.set()
        if self._leads:
            off_switch.follow(self._places)
            mirror.refresh()
        self.follow_mirror(mirror)
