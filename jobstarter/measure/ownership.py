"""Works out which job each task on the node belongs to, from forks and exits alone."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Optional

from jobstarter.kernel.netlink import EXIT_STATUS, PID, Fork, Record
from jobstarter.measure.counters import Counters


class Ownership:
    """Maps each task on the node to the counters of its job.

    Tasks of no job are kept too, so that their exits are not taken for those of a job that reuses the pid.
    """

    def __init__(self, strangers: Iterable[int] = ()) -> None:
        self._tasks: dict[int, Optional[Counters]] = dict.fromkeys(strangers)
        self._processes: dict[int, Counters] = {}
        self._process_of: dict[int, int] = {}  # for the jobs' threads other than main threads
        self._threads: collections.Counter[int] = collections.Counter()
        # Earlier holders of an id whose exit is still to come, each with the batch in which it was replaced.
        self._former: dict[int, list[tuple[int, Optional[Counters]]]] = {}
        self._batch = 0

    def owner(self, pid: int) -> Optional[Counters]:
        """Return the counters of the job that the process belongs to, if any."""
        return self._processes.get(pid)

    def tasks(self) -> list[int]:
        return list(self._tasks)

    def has_task(self, tid: int) -> bool:
        return tid in self._tasks

    def is_last_thread(self, tid: int) -> bool:
        """Return whether the task is a thread of a process whose main thread has exited."""
        return tid in self._process_of and self._process_of[tid] not in self._tasks

    def adopt(self, counters: Counters, pid: int, tids: Iterable[int]) -> None:
        """Assign a process and its threads to a job."""
        self._tasks[pid] = self._processes[pid] = counters
        counters.processes.add(pid)
        for tid in tids:
            if tid != pid and tid not in self._process_of:
                self._tasks[tid], self._process_of[tid] = counters, pid
                self._threads[pid] += 1

    def disown(self, counters: Counters) -> None:
        """Assign what a finished job leaves running to no job."""
        if counters.processes:
            for tid in [tid for tid, owner in self._tasks.items() if owner is counters]:
                self.forget(tid)
                self._tasks[tid] = None

    def forget(self, tid: int) -> Optional[Counters]:
        """Drop a task, and return the counters of the job that it belonged to."""
        counters = self._tasks.pop(tid, None)
        if counters is not None:
            self._release(tid, counters)
        return counters

    def apply(self, forks: Sequence[Fork], exits: Sequence[Record]) -> None:
        """Assign new tasks to their jobs, and add the exit records to those jobs' counters.

        `exits` must have been read before `forks`, so that the fork of every exit is in this batch or an earlier one.
        """
        self._add_forks(forks)
        self._add_exits(exits)
        # An earlier holder exited before the fork that replaced it, so its record comes by the next batch or never.
        fresh = ((tid, [held for held in holders if held[0] == self._batch]) for tid, holders in self._former.items())
        self._former = {tid: holders for tid, holders in fresh if holders}
        self._batch += 1

    def _add_forks(self, forks: Sequence[Fork]) -> None:
        tasks, processes = self._tasks, self._processes
        for parent, tid, pid in forks:
            if tid in tasks:
                self._replace(tid)
            if tid in self._threads:  # the id is free again, so all the old process's threads are gone
                for thread in [thread for thread, process in self._process_of.items() if process == tid]:
                    self._replace(thread)
            # A thread's event names the parent of its process, not its creator.
            counters = tasks[tid] = processes.get(parent if tid == pid else pid)
            if counters is None:
                if tid == pid:
                    processes.pop(pid, None)
            elif tid == pid:
                processes[pid] = counters
                counters.processes.add(pid)
            else:
                self._process_of[tid] = pid
                self._threads[pid] += 1

    def _add_exits(self, exits: Sequence[Record]) -> None:
        finished: dict[Counters, list[Record]] = {}
        for record in exits:
            tid = record[PID]
            if self._former.get(tid):
                counters = self._former[tid].pop(0)[1]
            elif tid in self._tasks:
                counters = self.forget(tid)
            else:  # a thread that calls exec takes over the id of its process, which so exits twice
                counters = self._end_process(tid)
            if counters is not None:
                finished.setdefault(counters, []).append(record)
                if tid in counters.roots:
                    counters.statuses[tid] = record[EXIT_STATUS]
        for counters, records in finished.items():
            counters.add_exits(records)

    def _replace(self, tid: int) -> None:
        self._former.setdefault(tid, []).append((self._batch, self.forget(tid)))

    def _release(self, tid: int, counters: Counters) -> None:
        pid = self._process_of.pop(tid, tid)
        if pid != tid:
            self._threads[pid] -= 1
            if self._threads[pid] <= 0:
                del self._threads[pid]
        if pid not in self._threads and pid not in self._tasks:
            self._processes.pop(pid, None)
            counters.processes.discard(pid)

    def _end_process(self, pid: int) -> Optional[Counters]:
        counters = self._processes.get(pid)
        if counters is not None:
            for tid in [tid for tid, process in self._process_of.items() if process == pid]:
                self.forget(tid)
        return counters
