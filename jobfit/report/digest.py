"""Mails each user a short digest of the jobs that have ended since that user's last one.

`private/digests.json` in the state directory records how far each user's digests have reached.
"""

from __future__ import annotations

import contextlib
import enum
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from email.message import EmailMessage
from typing import Optional

from filelock import FileLock, Timeout

from esub.submitters import name_of, uid_of
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.files import write_atomic
from jobcore.site.model import MailSite
from jobcore.site.paths import Places
from jobfit.output import mail, views
from jobfit.output.views import Json
from jobfit.report import waste
from jobfit.report.numbers import amount, duration, share
from jobfit.report.totals import Scope

_TEMPLATE = "digest.txt.j2"
_MOST_LINES = 5  # of advice, and of jobs
_FAILURES_IN_A_ROW = 3  # after which the mail system is taken to be down


class State(enum.Enum):
    """What became of a user's digest."""

    DUE = "due"
    SENT = "sent"
    FAILED = "failed"
    NOTHING_NEW = "nothing_new"
    BELOW_THRESHOLD = "below_threshold"
    OPTED_OUT = "opted_out"
    NO_ACCOUNT = "no_account"


@dataclass
class Digest:
    """One user's digest. It has a message only if one is due."""

    uid: int
    state: State
    message: Optional[EmailMessage] = None
    last: float = 0.0  # the end of the latest job that it covers


class Mailed:
    """For each user, the end of the latest job that a digest has covered. No later digest goes back before that."""

    def __init__(self, places: Places) -> None:
        self._places = places
        try:
            with places.as_account():
                self._until = dict(codec.decode(tuple[tuple[int, float], ...], json.loads(places.digests.read_bytes())))
        except FileNotFoundError:
            self._until = {}
        except ValueError:
            raise JobfitError(
                f"{places.digests} is damaged, so it is unknown who has had a digest;"
                " remove it, and give the day after the last mailing as --since"
            ) from None

    def until(self, uid: int) -> float:
        return self._until.get(uid, -1.0)

    def note(self, uid: int, until: float) -> None:
        self._until[uid] = until
        with self._places.as_account():
            write_atomic(self._places.digests, json.dumps(list(self._until.items())).encode())


@contextlib.contextmanager
def sole_mailer(places: Places) -> Iterator[Mailed]:
    """Yield the record of who has had what, while no other process mails digests."""
    lock = FileLock(places.digests.with_suffix(".lock"), timeout=0)
    try:
        with places.as_account():
            lock.acquire()
    except Timeout:
        raise JobfitError("another `jobfit report --mail` is running; wait until it has ended") from None
    try:
        yield Mailed(places)
    finally:
        lock.release()


def prepare(
    site: MailSite, scope: Scope, mailed: Mailed, threshold: float, report_on: Callable[[Scope], Json]
) -> Digest:
    """Return the digest of the user in `scope`. One is due from `threshold` unused node-hours or idle GPU-hours."""
    uid = scope.uid or 0
    if {name_of(uid), str(uid)} & set(site.no_digest):
        return Digest(uid, State.OPTED_OUT)
    report = report_on(scope._replace(since=max(scope.since, math.nextafter(mailed.until(uid), math.inf))))
    if not report["jobs"]:
        return Digest(uid, State.NOTHING_NEW)
    if max(report["efficiency"]["unused_node_hours"], report["efficiency"]["idle_gpu_hours"]) < threshold:
        return Digest(uid, State.BELOW_THRESHOLD)
    if uid_of(name_of(uid)) is None:
        return Digest(uid, State.NO_ACCOUNT)
    return Digest(uid, State.DUE, mail.compose(site, uid, _TEMPLATE, **_values(report)), report["last"])


def _values(report: Json) -> Json:
    """Return what the template may use. Its first lines list that."""
    sums = report["efficiency"]
    advice = [
        {**row, **dict(zip(("asked", "demand", "next_time"), waste.advice_cells(row)))}
        for row in report["advice"]
        if row["options"] or row["leave_out"]
    ]
    gpu_jobs = [
        {**row, "use": share(row["gpu_util_pct"], 100), "ran": duration(row["hours"] * 3600)}
        for row in report["idle_gpu_jobs"]
        if row["gpu_util_pct"] < 50
    ]
    return {
        "jobs": views.counted(report["jobs"], "job"),
        "first_day": views.when(report["first"])[:10],
        "last_day": views.when(report["last"])[:10],
        "unused": amount(sums["unused_node_hours"]),
        "summary": list(waste.sentences(report)),
        "advice": advice[:_MOST_LINES],
        "gpu_jobs": gpu_jobs[:_MOST_LINES],
        "report": report,
    }


def send_all(site: MailSite, digests: Sequence[Digest], mailed: Mailed, warn: Callable[[str], None]) -> None:
    """Send the digests that are due, and set their states. One that is not taken is due again the next time."""
    failures = 0
    for digest in digests:
        if digest.message is None:
            continue
        digest.state = State.FAILED
        if failures >= _FAILURES_IN_A_ROW:
            continue
        before = mailed.until(digest.uid)
        mailed.note(digest.uid, digest.last)  # first, so that a crash loses a mail and does not repeat one
        try:
            mail.send(site, digest.message)
        except JobfitError as error:
            mailed.note(digest.uid, before)
            warn(str(error))
            failures = 0 if isinstance(error, mail.AddressRefused) else failures + 1
        else:
            digest.state, failures = State.SENT, 0
