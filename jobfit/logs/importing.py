"""Turns past jobs into runs, under the rough signatures of `esub.signature.imported`."""

from __future__ import annotations

import collections
import functools
import hashlib
import itertools
import pwd
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Optional

from esub.signature import imported
from jobcache.learning.r_predict import ANY_SERVER_TYPE
from jobcache.shared_fs import spool
from jobcache.store import collector
from jobcache.store.intake import new_known_ends
from jobcore import bounds, codec
from jobcore.records import Ending, Origin, Run, Usage
from jobcore.site.paths import Places
from jobfit.logs.log import Log, timed
from jobfit.logs.past_job import SEVERAL_HOSTS, PastJob

NO_ACCOUNT = 1 << 32  # and above: users who have none here, and whose runs therefore size nobody's jobs
_CHUNK = 10_000
# A copy is much quicker to make than a new record.
_ORIGIN = Origin("", "", 0)
_RUN = Run("", "", 0, "", "", (), ANY_SERVER_TYPE, 0, 0, Usage(), Ending.UNKNOWN, expected_hosts=0)


@dataclass
class Imported:
    """What came of one log."""

    runs: int = 0
    new: Optional[int] = None  # known only where the store is
    weak: collections.Counter[str] = field(default_factory=collections.Counter)  # kept, but not learned from
    strangers: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=100_000)
def uid_of(name: str) -> int:
    """Return a user's uid. A name with no account here gets one of its own, above all real ones."""
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        return NO_ACCOUNT + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=5).digest(), "big")


def import_log(log: Log, places: Places, key: bytes, default_uid: int, advance: Callable[[int], object]) -> Imported:
    """Import a log's jobs in chunks. If one fails the earlier ones stay, and importing again adds only the rest."""
    with places.as_account():
        here = collector.collects_here(places)
    result = Imported(new=0 if here else None)
    runs, measured = _runs(log, key, default_uid, result), new_known_ends()
    while chunk := list(itertools.islice(runs, _CHUNK)):
        if result.new is not None:
            result.new += collector.add_imported(places, chunk, measured)
        else:
            with places.as_account():
                spool.write_batch(places.spool, chunk)
        result.runs += len(chunk)
        advance(len(chunk))
    return result


def _runs(log: Log, key: bytes, default_uid: int, result: Imported) -> Iterator[Run]:
    sign = functools.lru_cache(maxsize=100_000)(lambda digest: imported.sign(digest, key))
    sound: set[Hashable] = set()
    for job, submitted, started, ended in timed(iter(log)):
        request, identity, peak_mib = job.request, job.identity, _peak_mib(job)
        uid = uid_of(job.user) if job.user else default_uid if job.uid is None else job.uid
        if uid >= NO_ACCOUNT:
            result.strangers.add(job.user)
        doubt = "no peak was logged" if peak_mib is None else job.doubt
        gap = None if not doubt or job.ending.for_memory else doubt
        if weak := gap or identity.unlearnable:
            result.weak[weak] += 1
        # A job with no id of its own is known by its figures, so that it may move within the file.
        which = job.job_id if job.ended is None or not job.job_id.startswith("line-") else f"{peak_mib}"
        digest, end = job.imported_as or identity.digest, round(job.ended or 0)
        name = imported.sign(f"{uid} {which} {digest} {end} {round(job.elapsed_s)}", key)
        origin = codec.changed(
            _ORIGIN,
            format=log.format or "",
            label=identity.label,
            submitted=submitted,
            queue=" ".join(request.placement.queues)[:200] or None,
            project=request.project,
            user=job.user[:200] if uid >= NO_ACCOUNT else None,
        )
        run = codec.changed(
            _RUN,
            id=f"import.{end:011d}.{name}",
            uid=uid,
            scheduler=request.scheduler,
            job_id=job.job_id[:200],
            started=started,
            ended=ended,
            usage=codec.changed(_RUN.usage, elapsed_s=job.elapsed_s, demand_mib=peak_mib),
            ending=job.ending,
            signature=None if identity.unlearnable or gap == SEVERAL_HOSTS else sign(digest),
            requested=request.resources,
            gaps=(gap,) if gap else (),
            input_mib=identity.input_mib,
            cpu_profile=tuple([(round(cpus, 3), seconds) for cpus, seconds in job.cpu_profile]),
            imported=origin,
        )
        if fault := _fault_of(run, submitted, sound):
            log.skipped[fault.partition(":")[0]] += 1
        else:
            yield run


def _fault_of(run: Run, submitted: float, sound: set[Hashable]) -> Optional[str]:
    """Return why a run is out of bounds. One with usual figures is not, if a run of the same request is `sound`.

    The readers have refused any peak or run time that is too large.
    """
    kind = (run.uid, run.requested, run.input_mib)
    is_usual = 0 <= submitted <= run.started <= run.ended <= bounds.LATEST_TIME
    if is_usual and kind in sound and all(0 <= cpus <= bounds.MOST_COUNT for cpus, _ in run.cpu_profile):
        return None
    fault = bounds.fault_of(run)
    if not fault and len(sound) < _CHUNK * 10:
        sound.add(kind)
    return fault


def _peak_mib(job: PastJob) -> Optional[float]:
    """Return a job's peak. A job that was killed for memory counts with at least what it had asked for."""
    bound = job.request.resources.memory_mib if job.ending.for_memory else None
    return round(max(job.peak_mib or 0, bound or 0), 3) or None
