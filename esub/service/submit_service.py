"""Serves the hooks and users' queries on a socket, in one process or several, and records each decision."""

from __future__ import annotations

import collections
import contextlib
import gc
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Optional

from esub.request import Submitter
from esub.scheduler import registry
from esub.service import queries
from esub.service.knowledge import CurrentPipeline
from esub.settings import Settings, Sources, load_compiled
from esub.signature.identify import COSTLY
from esub.signature.shell import MAX_WORDS, Effort
from esub.submit import answer
from esub.submitters import submitter_of, uid_of
from jobcache.shared_fs import off_switch, spool
from jobcore import codec
from jobcore.errors import InputError
from jobcore.masking import start_log
from jobcore.records import DecisionRecord
from jobcore.service.background import BackgroundCalls, PeriodicTask
from jobcore.service.faults import FaultCounter
from jobcore.service.server import Client, Server
from jobcore.service.wire import Message
from jobcore.site.model import Site
from jobcore.site.paths import Places

FREE_WORDS = 400  # of each job, whatever its user has sent before
WORDS_A_SECOND, BURST_WORDS = 20_000, 100_000  # beyond FREE_WORDS; the rate is about a fifth of a core
_PROGRESS_EVERY_S = 0.02  # of CPU time, so a service that is stopped or blocked shows none
_MOST_PROGRESS_SIGNS = 100  # after which the work counts as hung, even if it still computes

POLL_S = 1.0
MAX_QUERIES_PER_USER = 4
_ACCOUNT_S = 600.0  # how long a user's groups are remembered
_CONTROLLER_S = 60.0
_NAME_SERVICE_S = 2.0  # how long a wait for the name service counts as progress
log = logging.getLogger(__name__)
MAX_UNWRITTEN = 20_000  # decisions held while the local disk refuses them

CPUS_A_WORKER, MOST_WORKERS_BY_DEFAULT = 8, 4


class ReadingBudget:
    """Each user's budget for the reading of scripts. Once it is spent, only short scripts get a learned value."""

    def __init__(self) -> None:
        self._repaid: dict[int, float] = {}  # when each user's debt will be gone

    def effort_for(self, uid: int) -> Effort:
        """Return how much reading this user's next job may take."""
        debt = (self._repaid[uid] - time.monotonic()) * WORDS_A_SECOND if uid in self._repaid else 0
        return Effort(MAX_WORDS if debt < BURST_WORDS else FREE_WORDS)

    def charge(self, uid: int, effort: Effort) -> None:
        if (words := min(effort.spent, effort.limit) - FREE_WORDS) > 0:
            self._repaid[uid] = max(self._repaid.get(uid, 0.0), time.monotonic()) + words / WORDS_A_SECOND


class WhileComputing:
    """A context in which `show` is called every so often, between two steps of the interpreter."""

    def __init__(self, show: Callable[[], None]) -> None:
        self._show, self._left = show, 0

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        """Run the timer. This does nothing outside the main thread, which alone gets signals."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGPROF, self._tick)
        signal.siginterrupt(signal.SIGPROF, False)
        signal.setitimer(signal.ITIMER_PROF, _PROGRESS_EVERY_S, _PROGRESS_EVERY_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def __enter__(self) -> None:
        self._left = _MOST_PROGRESS_SIGNS

    def __exit__(self, *_: object) -> None:
        self._left = 0

    def _tick(self, *_: object) -> None:
        left, self._left = self._left, 0  # so that no second signal breaks into `show`
        if left:
            self._show()
            self._left = left - 1


class Outbox:
    """Gathers decisions and faults from the loop, for one background thread to write in batches."""

    def __init__(self, places: Places) -> None:
        self.faults = FaultCounter(places)
        self._directory = places.outbox
        self._unwritten: collections.deque[DecisionRecord] = collections.deque()

    def add(self, record: DecisionRecord) -> None:
        if len(self._unwritten) < MAX_UNWRITTEN:
            self._unwritten.append(record)
        else:
            self.faults.count("decision-unrecorded")

    def write(self) -> None:
        """Write what has been gathered. What cannot be written is kept for the next time."""
        records = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        faults = self.faults.take()
        if records or faults:
            try:
                spool.write_batch(self._directory, [*records, *faults])
            except OSError:
                self._unwritten.extendleft(reversed(records))
                for fault in faults:
                    self.faults.count(fault.kind, fault.count)
                raise


class SubmitService:
    """Answers the hooks, and users' queries of their history."""

    def __init__(self, sources: Sources, settings: Settings, places: Places, listener: Optional[int] = None) -> None:
        """Set up the first process, or with its `listener` a further worker that reads only local files."""
        self._places, self._leads = places, listener is None
        places.prepare()
        self._outbox = Outbox(places)
        self._faults = self._outbox.faults
        self._current = CurrentPipeline(sources, settings, places, self._faults, leads=self._leads)
        self._budget = ReadingBudget()
        self._submitters: dict[int, tuple[Submitter, float]] = {}
        self._awaiting_account: dict[int, list[tuple[Client, Message]]] = {}
        self._controllers: tuple[Optional[Site], float, list[Optional[int]]] = (None, 0.0, [])
        self._queries: collections.Counter[int] = collections.Counter()
        self._server = Server(places.submit_socket, self._handle, listener)
        self._computing = WhileComputing(self._server.show_progress)
        self._background = BackgroundCalls(self._server.call_soon)
        self._workers = Workers(sources, places, self._server, settings.site.submit_workers if self._leads else 1)
        if not self._leads:
            self._server.share_listener()
        self._stopping = False

    def stop(self) -> None:
        """Make `serve` return. Any thread or signal handler may call it."""
        self._stopping = True
        self._server.call_soon(lambda: None)

    def serve(self) -> None:
        with self._places.as_account(), self._computing.ticking():  # threads inherit the account
            self._serve()

    def _serve(self) -> None:
        # Background work then holds up a submission for a millisecond at a time, not five.
        sys.setswitchinterval(0.001)
        self._current.start(POLL_S)
        writer = PeriodicTask("write decisions to the outbox", self._outbox.write, POLL_S)
        shipper = PeriodicTask("ship to the spool", self._ship, POLL_S) if self._leads else None
        self._workers.start(POLL_S)
        gc.freeze()
        gc.set_threshold(50_000)  # a decision leaves no cycles, so collecting often is wasted
        try:
            while not self._stopping:
                self._server.poll(0.03 if self._awaiting_account else POLL_S)
        finally:
            self._workers.stop()
            self._server.close()
            writer.finish(5)
            if shipper:
                shipper.finish(2)

    def _ship(self) -> None:
        spool.ship(self._places.outbox, self._places)

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        operation = message.get("op", "")
        if operation in queries.OPERATIONS:
            return self._consult(client, message)
        if registry.of_operation(operation) is None:
            return {"status": "error", "error": "unknown request"}
        if off_switch.is_off(self._places):
            return {"status": "pass", "reason": "jobfit is switched off"}
        uid = self._uid(client, message)
        if uid is None:
            self._faults.count("not-slurm-user")
            return {"status": "error", "error": "only SlurmUser may speak for a user; check slurm.user in site.yaml"}
        submitter, expiry = self._submitters.get(uid) or (None, 0.0)
        if time.monotonic() > expiry:
            self._look_up_account(uid)
        if submitter is None:
            self._awaiting_account[uid].append((client, message))
            return None
        return self._decide(submitter, message)

    def _decide(self, submitter: Submitter, message: Message) -> Message:
        effort = self._budget.effort_for(submitter.uid)
        try:
            with self._computing:
                answered = answer(self._current.pipeline, submitter, message, effort)
        except Exception:  # a fault of ours must not cost the submission
            log.exception("let a submission of uid %d through unchanged", submitter.uid)
            self._faults.count("internal-error")
            return {"status": "pass", "reason": "internal error"}
        finally:
            self._budget.charge(submitter.uid, effort)
        result, dry = answered.result, "dry" in message
        if answered.fault and not dry:
            self._faults.count(answered.fault)
        if result and not dry and not result.repeat and result.record.mode != "off":
            self._outbox.add(result.record)
            if result.record.why_no_signature == COSTLY:
                self._faults.count("costly-script")
        if result and "wants_record" in message:
            answered.reply["record"] = codec.dumps(result.record)
        return answered.reply

    def _look_up_account(self, uid: int) -> None:
        """Look up a user's groups in the background, since the name service may be slow for one user."""
        if uid in self._awaiting_account:
            return
        waiting = self._awaiting_account[uid] = []
        self._background.run(lambda: submitter_of(uid), self._account_found)

        def give_up() -> None:
            for client, _ in waiting:
                client.hears_progress = False

        self._background.run(lambda: time.sleep(_NAME_SERVICE_S), lambda _: give_up())

    def _account_found(self, submitter: Submitter) -> None:
        self._submitters[submitter.uid] = submitter, time.monotonic() + _ACCOUNT_S
        for client, message in self._awaiting_account.pop(submitter.uid):
            self._server.reply(client, self._decide(submitter, message))
            self._server.show_progress()

    def _uid(self, client: Client, message: Message) -> Optional[int]:
        """Return the submitter's uid, or None if the client names another user and is no scheduler's controller."""
        stated = message.get("uid", "")
        if not (stated.isascii() and stated.isdigit()) or int(stated[:12]) == client.uid:
            return client.uid
        return int(stated[:12]) if client.uid in self._controller_uids() else None

    def _controller_uids(self) -> list[Optional[int]]:
        """Return the uids of the schedulers' controllers, which are looked up now and then, and for a new site file."""
        site, (of_site, expiry, uids) = self._current.pipeline.site, self._controllers
        if site is not of_site or time.monotonic() > expiry:
            accounts = [each.controller_account(site) for each in registry.every().values()]
            uids = [uid_of(account) for account in accounts if account]
            self._controllers = site, time.monotonic() + _CONTROLLER_S, uids
        return uids

    def _consult(self, client: Client, message: Message) -> Optional[Message]:
        if self._queries[client.uid] >= MAX_QUERIES_PER_USER:
            return {"status": "error", "error": "your earlier queries still wait for the shared filesystem; try later"}
        self._queries[client.uid] += 1

        def finish(reply: Message) -> None:
            self._queries[client.uid] -= 1
            with contextlib.suppress(sqlite3.Error, OSError):  # so that a job gets what its user was just shown
                self._current.follow_mirror()
            self._server.reply(client, reply)

        def work() -> Message:
            try:
                return queries.consult(self._places, client.uid, message, self._current.pipeline.site)
            except Exception as error:  # the client must get some reply
                log.exception("failed on a query of uid %d", client.uid)
                return {"status": "error", "error": f"the history cannot be read: {error}"}

        self._background.run(work, finish)
        return None


class Workers:
    """Keeps further processes taking turns at the socket, `count` with this one. With no count, the CPUs decide."""

    def __init__(self, sources: Sources, places: Places, server: Server, count: Optional[int]) -> None:
        count = count or min(max(len(os.sched_getaffinity(0)) // CPUS_A_WORKER, 1), MOST_WORKERS_BY_DEFAULT)
        self._processes: list[Optional[subprocess.Popen[bytes]]] = [None] * (count - 1)
        self._listener = server.share_listener() if count > 1 else -1
        code = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import run_worker; run_worker(*sys.argv[1:])"
        paths = (sources.site or "", sources.policy, places.state, places.shared, places.run)
        self._command = [sys.executable, "-I", "-S", "-c", code, str(self._listener), *map(str, paths)]
        self._lock, self._stopping = threading.Lock(), False

    def start(self, interval_s: float) -> None:
        if self._processes:
            PeriodicTask("start a worker", self._replace_ended, interval_s)

    def stop(self) -> None:
        """Stop the workers. Each has five seconds to write its last decisions, and is then killed."""
        with self._lock:
            self._stopping = True
        running = list(filter(None, self._processes))
        for process in running:
            process.terminate()
        for process in running:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()

    def _replace_ended(self) -> None:
        with self._lock:
            for number, process in enumerate(() if self._stopping else self._processes):
                if process is None or process.poll() is not None:
                    if process:
                        log.error("a worker ended with status %d; starting another", process.returncode)
                    self._processes[number] = subprocess.Popen(
                        self._command, stdin=subprocess.PIPE, pass_fds=[self._listener]
                    )


def run_worker(listener: str, site: str, policy: str, state: str, shared: str, run: str) -> None:
    """Run a worker. It ends with the first process, which holds the other end of its standard input."""
    start_log("submit")
    sources = Sources(Path(site) if site else None, Path(policy))
    places = Places(Path(state), Path(shared), Path(run))
    last_good = load_compiled(places.compiled)
    try:
        settings = last_good if last_good and last_good.stamps == sources.stamps() else sources.load()
    except InputError:
        if last_good is None:
            raise
        settings = last_good
    service = SubmitService(sources, settings, places, int(listener))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stop())

    def end_with_the_first() -> None:
        os.read(0, 1)
        service.stop()

    threading.Thread(target=end_with_the_first, daemon=True).start()
    service.serve()
