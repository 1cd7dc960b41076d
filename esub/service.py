"""The submit service. Its loop only computes; whatever can block runs in a background thread."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import logging
import pwd
import sqlite3
import sys
import threading
from typing import Optional

from cachetools import TTLCache

from esub import queries, scheduler
from esub.dispatch import answer
from esub.pipeline import Pipeline
from esub.request import Submitter
from esub.scheduler import Scheduler
from esub.settings import Settings, Sources, Stamp, save_compiled
from esub.submitters import submitter_of
from jobcache import codec
from jobcache.errors import InputError
from jobcache.files import write_atomic
from jobcache.learning.r_predict import NO_REPORT, Knowledge
from jobcache.records import DecisionRecord
from jobcache.service.background import BackgroundCalls, PeriodicTask
from jobcache.service.faults import FaultCounter
from jobcache.service.server import Client, Server
from jobcache.service.wire import Message
from jobcache.shared_fs import off_switch, site_key, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.site.paths import Places

POLL_S = 1.0
MAX_UNWRITTEN = 20_000  # decisions held while the local disk refuses them
MAX_QUERIES_PER_USER = 4
MAX_REMEMBERED = 20_000
log = logging.getLogger(__name__)


class SubmitService:
    def __init__(self, sources: Sources, settings: Settings, places: Places) -> None:
        self._sources, self._places = sources, places
        places.prepare()
        self._key = site_key.local_key(places)
        self._mirror = Mirror(places)
        self._forget_lookups()
        self._faults = FaultCounter(places)
        self._tag_keys = site_key.tag_keys(places)
        self._clusters = [each.watch_cluster(places) for each in scheduler.every().values()]
        self._pipeline = self._make_pipeline(settings)
        self._mirrored: Optional[str] = None
        self._seen: tuple[Stamp, ...] = ()
        self._submitters: TTLCache[int, Submitter] = TTLCache(20_000, ttl=600)
        self._controller_uids: TTLCache[str, Optional[int]] = TTLCache(8, ttl=60)
        self._unwritten: collections.deque[DecisionRecord] = collections.deque(maxlen=MAX_UNWRITTEN)
        self._queries: collections.Counter[int] = collections.Counter()
        self._synced = threading.Event()
        self._server = Server(places.submit_socket, self._handle)
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        self._server.call_soon(lambda: None)

    def serve(self) -> None:
        with self._places.as_account():  # threads inherit it
            self._serve()

    def _serve(self) -> None:
        sys.setswitchinterval(
            0.001
        )  # so that background work holds up a submission for a millisecond at a time, not five
        refreshed = Mirror(self._places)
        PeriodicTask("read the shared filesystem", lambda: self._sync(refreshed), POLL_S)
        PeriodicTask("ask the scheduler for its settings", self._poll_clusters, POLL_S)
        PeriodicTask("reload the policy", self._reload, POLL_S)
        writer = PeriodicTask("write decisions to the outbox", self._write, POLL_S)
        shipper = PeriodicTask("ship to the spool", lambda: spool.ship(self._places.outbox, self._places), POLL_S)
        if self._key is None:
            self._synced.wait(2 * POLL_S)
        gc.freeze()
        gc.set_threshold(50_000)  # a decision leaves no cycles, so collecting often is wasted
        try:
            while not self._stopping:
                self._server.poll(POLL_S)
        finally:
            self._server.close()
            writer.finish(5)
            shipper.finish(2)

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        operation = message.get("op", "")
        if operation in queries.OPERATIONS:
            return self._consult(client, message)
        asker = scheduler.of_operation(operation)
        if asker is None:
            return {"status": "error", "error": "unknown request"}
        if off_switch.is_off(self._places):
            return {"status": "pass", "reason": "jobfit is switched off"}
        uid = self._uid(client, message, asker)
        if uid is None:
            self._faults.count("not-slurm-user")
            return {"status": "error", "error": "only SlurmUser may speak for a user; check slurm.user in site.yaml"}
        if (submitter := self._submitters.get(uid)) is None:
            submitter = self._submitters[uid] = submitter_of(uid)
        try:
            result = answer(self._pipeline, submitter, message)
        except Exception:  # a fault of ours must not cost the submission
            log.exception("let a submission of uid %d through unchanged", uid)
            self._faults.count("internal-error")
            return {"status": "pass", "reason": "internal error"}
        processed, dry = result.ruling, "dry" in message
        if result.fault and not dry:
            self._faults.count(result.fault)
        if processed and not dry and not processed.repeat and processed.record.mode != "off":
            self._unwritten.append(processed.record)
        if processed and "wants_record" in message:
            result.reply["record"] = codec.dumps(processed.record)
        return result.reply

    def _uid(self, client: Client, message: Message, asker: Scheduler) -> Optional[int]:
        """Whose submission it is. None if the client names another user and may not."""
        stated = message.get("uid", "")
        if not (stated.isascii() and stated.isdigit()) or int(stated[:12]) == client.uid:
            return client.uid
        name = asker.controller_account(self._pipeline.site)
        if name and name not in self._controller_uids:
            try:
                self._controller_uids[name] = pwd.getpwnam(name).pw_uid
            except KeyError:
                self._controller_uids[name] = None
        return int(stated[:12]) if name and client.uid == self._controller_uids.get(name) else None

    def _forget_lookups(self) -> None:
        self._knowledge = functools.lru_cache(MAX_REMEMBERED)(self._mirror.lookup)
        self._lacks = functools.lru_cache(MAX_REMEMBERED)(self._mirror.swap_lack)

    def _lookup(self, uid: int, signature: str) -> Optional[Knowledge]:
        try:
            return self._knowledge(uid, signature)
        except (sqlite3.Error, OSError, ValueError):
            self._faults.count("broken-snapshot")
            return None

    def _swap_lack(self, server_type: str) -> Optional[str]:
        try:
            return self._lacks(server_type)
        except (sqlite3.Error, OSError):
            return NO_REPORT

    def _consult(self, client: Client, message: Message) -> Optional[Message]:
        if self._queries[client.uid] >= MAX_QUERIES_PER_USER:
            return {"status": "error", "error": "your earlier queries still wait for the shared filesystem; try later"}
        self._queries[client.uid] += 1

        def finish(reply: Message) -> None:
            self._queries[client.uid] -= 1
            with contextlib.suppress(sqlite3.Error, OSError):  # so that a job gets what its user was just shown
                self._follow(self._mirror)
            self._server.reply(client, reply)

        def work() -> Message:
            try:
                return queries.consult(self._places, client.uid, message)
            except Exception as error:  # the client must get some reply
                log.exception("failed on a query of uid %d", client.uid)
                return {"status": "error", "error": f"the history cannot be read: {error}"}

        BackgroundCalls(self._server.call_soon).run(work, finish)
        return None

    def _make_pipeline(self, settings: Settings) -> Pipeline:
        return Pipeline(self._with_clusters(settings), self._key, self._lookup, self._swap_lack, self._tag_keys)

    def _with_clusters(self, settings: Settings) -> Settings:
        for watch in self._clusters:
            settings = watch.apply(settings)
        return settings

    def _poll_clusters(self) -> None:
        for watch in self._clusters:
            watch.poll(self._pipeline.site)

    def _reload(self) -> None:
        stamps, pipeline = self._sources.stamps(), self._pipeline
        same_keys = (pipeline.key, pipeline.tag_keys) == (self._key, self._tag_keys)
        if stamps == self._seen and same_keys and self._with_clusters(pipeline.settings) is pipeline.settings:
            return
        self._seen, settings = stamps, None
        try:
            settings = pipeline.settings if stamps == pipeline.settings.stamps else self._sources.load()
        except InputError as error:
            log.error("%s; keeping policy %s", error, pipeline.settings.policy.version)
            self._faults.count("broken-policy")
        self._pipeline = self._make_pipeline(settings or pipeline.settings)
        if self._pipeline.plans_walltimes:
            write_atomic(self._places.planned, b"", 0o644)
        if settings:
            log.info(
                "policy %s: %s, %d rules", settings.policy.version, settings.policy.mode, len(settings.policy.rules)
            )
            save_compiled(self._places.compiled, settings)

    def _sync(self, mirror: Mirror) -> None:
        key = site_key.shared_key(self._places, create=False)
        self._tag_keys = self._pipeline.tag_keys = site_key.tag_keys(self._places)
        if key != self._key:
            self._key = self._pipeline.key = key
        self._synced.set()
        off_switch.follow(self._places)
        mirror.refresh()
        self._follow(mirror)

    def _follow(self, mirror: Mirror) -> None:
        if (version := mirror.version()) != self._mirrored:  # a command may have refreshed it, too
            self._mirrored = version
            self._forget_lookups()

    def _write(self) -> None:
        count = len(self._unwritten)
        records = [self._unwritten.popleft() for _ in range(count)]
        faults = self._faults.take()
        if records or faults:
            try:
                spool.write_batch(self._places.outbox, [*records, *faults])
            except OSError:
                self._unwritten.extendleft(reversed(records))
                raise
