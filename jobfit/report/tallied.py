"""Opens the tallies of a report's runs: the store's own, or else ones that are made here from the runs."""

from __future__ import annotations

import abc
import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Optional

from jobcache.accounting.tally import Accounted
from jobcache.learning.samples import Sample, sample_of
from jobcache.store import collector, reader, schema, tallies
from jobcache.store.decoding import checked_history, decoded_samples
from jobcore.errors import JobfitError
from jobcore.records import DecisionRecord, Run
from jobcore.site.paths import Places
from jobfit.output import views
from jobfit.report.cluster import ClusterFacts
from jobfit.report.sources import Source

History = tuple[Run, Optional[DecisionRecord]]
_CACHE_KIB = 64_000
# The runs of a period, of one user or of all.
_GROUPS = "tally_groups g CROSS JOIN tallies t ON t.group_id = g.id AND t.ended >= :since AND t.ended < :until"
_OF_USERS = "uid BETWEEN :first_uid AND :last_uid"


class Tallied(abc.ABC):
    """A database with the tables `tally_groups` and `tallies`, and a way back to the runs for one user's advice."""

    def __init__(self, db: sqlite3.Connection, source: Source) -> None:
        self.db, self.source = db, source
        self.imported = 0  # the runs of the period that have no tally, since they were not measured
        first_uid, last_uid = (0, (1 << 63) - 1) if source.uid is None else (source.uid, source.uid)
        self._scope = {"since": source.since, "until": source.until, "first_uid": first_uid, "last_uid": last_uid}
        db.execute(f"PRAGMA temp.cache_size = -{_CACHE_KIB}")

    @abc.abstractmethod
    def history(self, uid: int, serial: int) -> History:
        """Return a run with its decision."""

    @abc.abstractmethod
    def samples(self, uid: int, serials: Sequence[int]) -> list[Sample]:
        """Return the samples of these runs, in the same order."""

    def users(self) -> list[int]:
        """Return the uid of each user who has a run in the period."""
        query = f"SELECT DISTINCT uid FROM {_GROUPS} WHERE {_OF_USERS} ORDER BY uid"
        return [uid for (uid,) in self.db.execute(query, self._scope)]

    def _make_tables(self) -> None:
        """Make empty tables of its own, which hide any of the store's."""
        for table in schema.TALLY_TABLES:
            self.db.execute(f"CREATE TEMP {table}")


@contextlib.contextmanager
def open_tallies(places: Places, source: Source, cluster: ClusterFacts) -> Iterator[Tallied]:
    """Yield the tallies of the source's runs. They stay as they are, whatever the collector takes in meanwhile."""
    try:
        if source.is_store:
            with contextlib.closing(collector.open_beside(places)) as db:
                db.execute("BEGIN")
                if schema.version_of(db, places.store) == schema.VERSION and not tallies.is_behind(db):
                    yield _Stored(db, source, cluster, places)
                    return
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            yield _MadeHere(db, source, cluster)
    except sqlite3.Error as error:
        if "disk is full" in str(error):
            raise JobfitError(
                "there is no room for the report's temporary files; set TMPDIR to a place with more"
            ) from None
        raise schema.explained(places.store, error) from None


class _Stored(Tallied):
    """The tallies that the collector has made."""

    def __init__(self, db: sqlite3.Connection, source: Source, cluster: ClusterFacts, places: Places) -> None:
        super().__init__(db, source)
        query = f"SELECT count(*) FROM {_GROUPS} WHERE {_OF_USERS} AND traits = ' {tallies.UNREADABLE} '"
        if unreadable := db.execute(query, self._scope).fetchone()[0]:
            reader.warn_of_unreadable(places, unreadable)
        query = f"SELECT count(*) FROM runs INDEXED BY {{}} WHERE {_OF_USERS} AND ended >= :since AND ended < :until"
        if db.execute("SELECT 1 FROM runs INDEXED BY runs_of_user WHERE serial < 0 ORDER BY uid").fetchone():
            (every,) = db.execute(f"{query.format('runs_of_signature')} ORDER BY uid", self._scope).fetchone()
            (measured,) = db.execute(f"{query.format('measured_runs')} AND serial >= 0", self._scope).fetchone()
            self.imported = every - measured
        if corrections := list(self._differing(cluster)):
            self._correct(corrections)

    def _differing(self, cluster: ClusterFacts) -> Iterator[tuple[int, int, Accounted]]:
        """Yield the uid and serial of each run of which the scheduler's accounting says otherwise, with its entry."""
        query = f"SELECT DISTINCT scheduler FROM tally_groups WHERE {_OF_USERS}"
        for (scheduler,) in self.db.execute(query, self._scope).fetchall():
            query = (
                f"SELECT uid, serial, job_id, ended, last_mib, project FROM {_GROUPS}"
                f" WHERE {_OF_USERS} AND scheduler = :scheduler AND period = 0"
            )
            for uid, serial, job_id, ended, mib, project in self.db.execute(
                query, {**self._scope, "scheduler": scheduler}
            ):
                if not cluster.accounting(scheduler):
                    break
                entry = cluster.accounted(scheduler, uid, job_id, ended)
                if entry and (mib not in (None, entry.reservation_mib) or (entry.project or project) != project):
                    yield uid, serial, entry

    def _correct(self, corrections: Sequence[tuple[int, int, Accounted]]) -> None:
        """Tally these runs anew, in a copy of the period's tallies."""
        self._make_tables()
        self.db.execute(f"INSERT INTO temp.tally_groups SELECT * FROM main.tally_groups WHERE {_OF_USERS}", self._scope)
        from_store = _GROUPS.replace("JOIN tallies", "JOIN main.tallies")
        self.db.execute(f"INSERT INTO temp.tallies SELECT t.* FROM {from_store}", self._scope)
        writer = tallies.TallyWriter(self.db)
        for correction in corrections:
            writer.renew(*correction)

    def history(self, uid: int, serial: int) -> History:
        return checked_history(*self.db.execute(tallies.STORED_RUN, (uid, serial)).fetchone()[-2:])

    def samples(self, uid: int, serials: Sequence[int]) -> list[Sample]:
        marks = ", ".join("?" * len(serials))
        query = f"SELECT serial, coalesce(sample, body) FROM runs WHERE uid = ? AND serial IN ({marks})"
        texts = dict(self.db.execute(query, (uid, *serials)).fetchall())
        return decoded_samples([texts[serial] for serial in serials])


class _MadeHere(Tallied):
    """The tallies of runs that come from the submit service, or from an older store that cannot be written to."""

    def __init__(self, db: sqlite3.Connection, source: Source, cluster: ClusterFacts) -> None:
        super().__init__(db, source)
        self._make_tables()
        self._histories: dict[int, History] = {}  # only for a report on one user
        writer = tallies.TallyWriter(db)
        with views.progress(0, "job") as (advance, _):
            for serial, job_history in enumerate(source.job_histories):
                run, decision = job_history.run, job_history.decision
                if run is None or run.imported:
                    self.imported += 1
                    continue
                writer.add(serial, run, decision, cluster.accounted(run.scheduler, run.uid, run.job_id, run.ended))
                if source.uid is not None:
                    self._histories[serial] = run, decision
                advance(1)

    def history(self, uid: int, serial: int) -> History:
        return self._histories[serial]

    def samples(self, uid: int, serials: Sequence[int]) -> list[Sample]:
        return [sample_of(self._histories[serial][0]) for serial in serials]
