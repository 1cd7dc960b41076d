"""Adds time to a job, requeues it and closes this host, through LSF's commands and jobfit's ELIM."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Optional

from jobcore import codec
from jobcore.files import write_atomic
from jobcore.findings import Finding, note, ok, problem
from jobcore.schedulers import lsf_configuration
from jobcore.schedulers.lsf_send_back import PROGRAM, REQUEUED, SendBack
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation
from jobstarter.schedulers.control import CLOSED_S, NodeControl, NodeFacts
from jobstarter.schedulers.lsf import run_limit
from jobstarter.schedulers.lsf.commands import Commands

_INDEX = lsf_configuration.CLOSING_INDEX
_NO_JOB = "2147483647"  # above the highest MAX_JOBID
_INSTALL = "With the cluster's profile sourced, run `jobfit install lsf`, and copy the files that it lists to this host"
_MAKE_ADMINISTRATOR = "Add the jobfit account to ClusterAdmins in the cluster's file, and run: badmin mbdrestart"
_SET_UP_CLOSING = f"Set up the load index {_INDEX}, as `jobfit install lsf` says"

log = logging.getLogger(__name__)


class LsfControl(NodeControl):
    """Goes by LSF's own name for this host, since the one that a job tells is only its user's word."""

    def __init__(self, site: Site, places: Places, node: str) -> None:
        super().__init__(site, places, node)
        self._known: Optional[Commands] = None

    def ask(self) -> Optional[NodeFacts]:
        self._known = None  # an admin may have granted a right since
        if obstacle := self._obstacle():
            return NodeFacts(no_credit=f"{obstacle.text}. {obstacle.remedy}")
        try:
            slots = self._lsf().host().get("MAX", "")
        except OSError:
            return None
        return NodeFacts(cpus=min(int(slots), os.cpu_count() or 1) if slots.isdecimal() else None)

    def add_time(self, allocation: Allocation, minutes: int) -> bool:
        try:
            lsf, host, queue = self._find(allocation)
            return run_limit.add_minutes(lsf, allocation.job_id, queue, host, minutes)
        except (OSError, ValueError) as error:
            log.warning("no time was added to job %s: %s", allocation.job_id, error)
            return False

    def send_back(self, allocation: Allocation, credited_minutes: int) -> bool:
        try:
            lsf, host, queue = self._find(allocation)
            minutes = credited_minutes and run_limit.minutes_of(lsf, allocation.job_id, queue, host)
            order = SendBack(
                job_id=allocation.job_id,
                decision_id=allocation.decision_id,
                reservation_mib=allocation.request_mib if allocation.is_lowered else allocation.reservation_mib,
                cpus=allocation.request_cpus if allocation.shares_cpus else None,
                run_limit=f"{max(math.ceil(minutes) - credited_minutes, 1)}/{host}" if minutes else None,
                lsf=self._site.lsf,
                directories=(str(self._places.state), str(self._places.shared), str(self._places.run)),
            )
            return _hand_over(lsf, order)
        except (OSError, ValueError) as error:
            log.warning("job %s was not sent back: %s", allocation.job_id, error)
            return False

    def close(self) -> bool:
        """Close the host, unless LSF has suspended a job here.

        LSF resumes no job on a closed host, and a held job may be waiting for that one's memory.
        """
        try:
            lsf = self._lsf()
            host = lsf.host()
            if host.get("SSUSP") == "0" and _has_threshold(lsf.run("bhosts", "-l", host["HOST_NAME"])):
                write_atomic(self._places.closed, b"%d\n" % (time.time() + CLOSED_S), 0o644, sync=False)
                return True
        except OSError as error:
            log.warning("this host was not closed: %s", error)
        self.reopen()
        return False

    def reopen(self) -> None:
        with contextlib.suppress(OSError):
            self._places.closed.unlink()

    def check(self) -> Iterator[Finding]:
        if not (shutil.which("bjobs") or lsf_configuration.conf_path().is_file()):
            return
        if obstacle := self._obstacle():
            yield obstacle
            return
        lsf = self._lsf()
        yield _try_bmod(lsf)
        try:
            shown = lsf.run("bhosts", "-l", lsf.host()["HOST_NAME"])
        except OSError as error:
            yield note(f"LSF does not show this host as a worker ({error})", "Run `jobfit doctor` on a worker too")
            return
        if not _has_threshold(shown):
            yield problem(
                f"this host cannot be closed when it is full: it has no threshold on {_INDEX}", _SET_UP_CLOSING
            )
        elif _index_in(shown, "Total") is None:
            yield problem(f"this host cannot be closed when it is full: no ELIM reports {_INDEX}", _SET_UP_CLOSING)
        else:
            yield ok(f"this host is closed through the load index {_INDEX} when it is full")

    def _lsf(self) -> Commands:
        """Return the commands as the right account runs them. Raises OSError."""
        known = self._known = self._known or Commands.here(self._places)
        return known

    def _obstacle(self) -> Optional[Finding]:
        """Return what in this machine's settings rules out adding time to a job, or None."""
        if not shutil.which("bmod"):
            return problem("LSF's commands are not on PATH", _INSTALL)
        try:
            conf, lsf = lsf_configuration.read_conf(), self._lsf()
        except OSError as error:
            return problem(f"LSF's settings cannot be read: {error}", _INSTALL)
        if not lsf_configuration.is_enabled(conf, "LSB_MOD_ALL_JOBS"):
            remedy = "Add LSB_MOD_ALL_JOBS=Y to lsf.conf, and run: badmin mbdrestart"
            return problem("LSF lets nobody add time to a running job", remedy)
        if not lsf.may_change_jobs:
            text = f"LSF lets neither {lsf.account.pw_name} nor the jobfit account change other users' jobs"
            return problem(text, _MAKE_ADMINISTRATOR)
        return None

    def _find(self, allocation: Allocation) -> tuple[Commands, str, str]:
        """Return the commands, this host's name and the job's queue. Raises OSError unless it is that user's job."""
        lsf = self._lsf()
        host = lsf.host()["HOST_NAME"]
        queue = lsf.queue_of(allocation, host)
        if queue is None:
            raise OSError(f"LSF does not list it as a job of user {allocation.uid} that runs on {host}")
        return lsf, host, queue


def _hand_over(lsf: Commands, order: SendBack) -> bool:
    """Start the process that sends a job back, and return whether the job is being requeued. Raises OSError.

    LSF changes a job's tasks only once it waits again. That process sees to it even if this service is killed.
    """
    options = lsf.options
    options["env"]["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-s", "-m", PROGRAM, codec.dumps(order)]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, start_new_session=True, **options
    )
    assert process.stdout
    with process.stdout as answer:
        is_requeued: bool = answer.readline().strip() == REQUEUED
    threading.Thread(target=process.wait, daemon=True).start()
    return is_requeued


def _try_bmod(lsf: Commands) -> Finding:
    """Ask for more time for a job that cannot exist. LSF looks for the job only once it has accepted the caller."""
    name = lsf.account.pw_name
    try:
        lsf.run("bmod", "-W", "1", _NO_JOB)
    except OSError as error:
        if "No matching job" not in str(error):
            return problem(f"LSF refuses the bmod of {name} ({error})", _MAKE_ADMINISTRATOR)
    return ok(f"{name} may add time to LSF's jobs, and requeue them")


def _has_threshold(shown: str) -> bool:
    """Return whether `bhosts -l` shows a threshold that lies between the ELIM's two values."""
    return 0 < (_index_in(shown, "loadSched") or 0) < 1


def _index_in(shown: str, title: str) -> Optional[float]:
    """Return the closing index's number in the row of `bhosts -l` that has this title, or None if there is none."""
    for names, cells in re.findall(rf"^(.*)\n *{title} (.*)", shown, re.M):
        cell = dict(zip(names.split(), cells.split())).get(_INDEX, "")
        if number := re.fullmatch(r"\*?(\d+(?:\.\d+)?)", cell):
            return float(number[1])
    return None
