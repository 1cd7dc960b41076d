"""The event loops, in the part of Python that Numba compiles. Its cache watches one file, so they are all here.

Jobs come in the order of their submission. Those with equal needs share a `shape`, and `need[shape, build]` is the
memory, CPUs and GPUs that one holds on a node of that `build`. It runs there for `run_s` times `factor[job, build]`,
over the node's speed. A job of shape -1 fits nowhere. Each loop fills in `start`, `end` and `host`.

A job whose `submit_s` is NaN is a further attempt of the one before it, and arrives when that ends.

At one instant, all jobs that end are released and all that arrive are queued before any is placed. Every
arrival is an event. Hutchison's own simulator passes over arrivals while jobs wait, so its waits differ.
"""

from __future__ import annotations

import functools
import heapq
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
_NONE, _STALE = -1, -2
_DEEP = 200  # shapes or jobs that wait, from which on an index is quicker than looking at each
_ABSENT = 2**31 - 1  # the key of an item that does not wait
_ROUNDING_S = 1e-3  # the index may offer a job that is then found a little too long, but must miss none
Index = tuple[Ints, Ints, Ints, Floats, Ints, Floats]


def _new_index(need: Floats) -> Index:
    """Return an empty index of waiting items, which finds one that fits a node without looking at each.

    For each build the items lie in groups of equal CPUs and GPUs, each sorted by memory. A tree over that order
    holds the lowest key and the shortest length of those that wait.
    """
    items, builds, leaves = len(need), need.shape[1], 1
    while leaves < items:
        leaves *= 2
    order, place = np.empty((builds, items), np.int64), np.empty((builds, items), np.int64)
    group_end, memory = np.empty((builds, items), np.int64), np.empty((builds, items))
    for b in range(builds):
        ranked = np.arange(items)
        for r in range(3):
            ranked = ranked[np.argsort(need[:, b, r][ranked], kind="mergesort")]
        for at in range(items - 1, -1, -1):
            item = order[b, at] = ranked[at]
            place[b, item], memory[b, at], group_end[b, at] = at, need[item, b, 0], at + 1
            if at + 1 < items:
                one, other = need[item, b], need[ranked[at + 1], b]
                if one[1] == other[1] and one[2] == other[2] and (one[0] > 0) == (other[0] > 0):
                    group_end[b, at] = group_end[b, at + 1]
    return (
        order,
        place,
        group_end,
        memory,
        np.full((builds, 2 * leaves), _ABSENT),
        np.full((builds, 2 * leaves), np.inf),
    )


def _set_key(index: Index, item: int, key: int, length: Floats) -> None:
    """Set an item's key in the index. The key _ABSENT takes the item out."""
    _, place, _, _, keys, lengths = index
    for b in range(len(place)):
        at = keys.shape[1] // 2 + place[b, item]
        keys[b, at], lengths[b, at] = key, np.inf if key == _ABSENT else length[item, b]
        while at > 1:
            at //= 2
            keys[b, at] = min(keys[b, 2 * at], keys[b, 2 * at + 1])
            lengths[b, at] = min(lengths[b, 2 * at], lengths[b, 2 * at + 1])


def _search(index: Index, b: int, first: int, last: int, largest: bool, below: int, longest: float) -> int:
    """Return the place in [first, last) with the lowest key under `below` and a length within `longest`, or _NONE.

    With `largest`, return the last such place, whatever its key.
    """
    keys, lengths = index[4][b], index[5][b]
    found, at, width = _NONE, 1, len(keys) // 2
    while True:  # through the tree from the right, without a stack
        begin = at * width - len(keys) // 2
        if begin < last and begin + width > first and keys[at] < below and lengths[at] <= longest:
            if width > 1:
                at, width = 2 * at + 1, width // 2
                continue
            found, below = begin, keys[at]
            if largest:
                return found
        while at % 2 == 0:
            at, width = at // 2, width * 2
        if at == 1:
            return found
        at -= 1


def _fitting(index: Index, need: Floats, b: int, room: Floats, largest: bool, longest: float, found: Ints) -> int:
    """Put in `found` the first item of each group that fits `room`, and return how many there are.

    The first item has the lowest key of its group or, with `largest`, of the items with the most memory.
    """
    order, _, group_end, memory, _, _ = index
    count = begin = 0
    while begin < order.shape[1]:
        end, item = group_end[b, begin], order[b, begin]
        if need[item, b, 1] <= room[1] and need[item, b, 2] <= room[2]:
            first, last = begin, begin + int(np.searchsorted(memory[b, begin:end], room[0], side="right"))
            at = _search(index, b, first, last, largest, _ABSENT, longest)
            if at != _NONE and largest:
                first += int(np.searchsorted(memory[b, begin:end], memory[b, at], side="left"))
                at = _search(index, b, first, at + 1, False, _ABSENT, longest)
            if at != _NONE:
                found[count] = order[b, at]
                count += 1
        begin = end
    return count


def _next_submitted(submit_s: Floats, job: int) -> int:
    """Return the next job that has a submit time, skipping the later attempts of this job."""
    job += 1
    while job < len(submit_s) and math.isnan(submit_s[job]):
        job += 1
    return job


def by_score(
    submit_s: Floats,
    run_s: Floats,
    rank: Ints,
    shape: Ints,
    need: Floats,
    factor: Floats,
    capacity: Floats,
    build: Ints,
    speed: Floats,
    packs: bool,
    start: Floats,
    end: Floats,
    host: Ints,
) -> None:
    """Start the pair of job and node with the lowest score, then rank, then node, until none fits.

    With `packs`, the score is the mean share of the node left free, over what the job asks for. Otherwise it is 0.
    When an instant is over, nothing that waits fits anywhere. So at the next, a node on which nothing has ended need
    only look at the shapes that are new to the queue, and each node keeps its choice for as long as that holds.
    """
    jobs, nodes, shapes = len(submit_s), len(capacity), len(need)
    free, job_of = capacity.copy(), np.empty(jobs, np.int64)
    for job in range(jobs):
        job_of[rank[job]] = job
    running = [(0.0, 0) for _ in range(0)]
    queues = [[0 for _ in range(0)] for _ in range(shapes)]
    head, slot = np.full(shapes, _NONE), np.empty(shapes, np.int64)
    pools = np.empty((3, shapes), np.int64)  # the shapes that are new to the queue, all that wait, and the index's
    index, indexed, no_length = _new_index(need[:0]), False, np.zeros((shapes, need.shape[1]))
    freed, tied, score = np.zeros(nodes, np.int64), np.zeros(nodes, np.bool_), np.zeros(nodes)
    choice, live = np.empty(nodes, np.int64), np.empty(nodes, np.int64)
    arrived = waiting = 0
    come = [0 for _ in range(0)]
    while arrived < jobs or waiting or len(running):
        now = min(submit_s[arrived] if arrived < jobs else math.inf, running[0][0] if len(running) else math.inf)
        lively = fresh = 0
        while len(running) and running[0][0] <= now:
            job = heapq.heappop(running)[1]
            node = host[job]
            for r in range(3):
                free[node, r] += need[shape[job], build[node], r]
            if job + 1 < jobs and math.isnan(submit_s[job + 1]):
                come.append(job + 1)
            if waiting and not freed[node]:
                freed[node], live[lively], choice[node] = 1, node, _STALE
                lively += 1
        while arrived < jobs and submit_s[arrived] <= now:
            come.append(arrived)
            arrived = _next_submitted(submit_s, arrived)
        for job in come:
            s = shape[job]
            if s != _NONE:
                if head[s] == _NONE:
                    pools[0, fresh], pools[1, waiting], slot[s] = s, s, waiting
                    fresh, waiting = fresh + 1, waiting + 1
                heapq.heappush(queues[s], rank[job])
                head[s] = queues[s][0]
                if indexed:
                    _set_key(index, s, head[s], no_length)
        come.clear()
        if waiting > _DEEP and not indexed:
            index, indexed = _new_index(need), True
            for s in pools[1, :waiting]:
                _set_key(index, s, head[s], no_length)
        if fresh:
            lively = nodes
            for node in range(nodes):
                live[node], choice[node] = node, _STALE
        taken = _NONE
        while lively and waiting:
            best, kept = _NONE, 0
            for position in range(lively):
                node = live[position]
                s = choice[node]
                if s == _STALE or head[s] == _NONE or (s == taken and tied[node]):
                    s, b, pool = _NONE, build[node], freed[node]
                    count = waiting if pool else fresh
                    if count > _DEEP:
                        pool, count = 2, _fitting(index, need, b, free[node], packs, np.inf, pools[2])
                    for at in range(count):
                        other = pools[pool, at]
                        cpus = need[other, b, 1]
                        if cpus > free[node, 1] or head[other] == _NONE:
                            continue
                        memory, gpus = need[other, b, 0], need[other, b, 2]
                        if memory > free[node, 0] or gpus > free[node, 2]:
                            continue
                        left, asked = 0.0, 0
                        for r in range(3 if packs else 0):
                            if need[other, b, r] > 0:
                                left, asked = left + (free[node, r] - need[other, b, r]) / capacity[node, r], asked + 1
                        left /= max(asked, 1)
                        if s == _NONE or left < score[node]:
                            s, score[node], tied[node] = other, left, False
                        elif left == score[node]:
                            s, tied[node] = other if head[other] < head[s] else s, True
                    choice[node], tied[node] = s, tied[node] or pool == 2
                if s == _NONE:
                    freed[node] = 0
                    continue
                live[kept] = node
                kept += 1
                if best == _NONE or score[node] < score[best]:
                    best = node
                elif score[node] == score[best]:
                    lead = head[choice[best]] - head[s]
                    best = node if lead > 0 or (lead == 0 and node < best) else best
            lively = kept
            if best == _NONE:
                break
            taken, choice[best] = choice[best], _STALE
            job = job_of[heapq.heappop(queues[taken])]
            head[taken] = queues[taken][0] if len(queues[taken]) else _NONE
            if indexed:
                _set_key(index, taken, _ABSENT if head[taken] == _NONE else head[taken], no_length)
            if head[taken] == _NONE:
                waiting -= 1
                pools[1, slot[taken]] = pools[1, waiting]
                slot[pools[1, waiting]] = slot[taken]
            start[job], end[job], host[job] = now, now + run_s[job] * factor[job, build[best]] / speed[best], best
            if end[job] > now:
                heapq.heappush(running, (end[job], job))
                for r in range(3):
                    free[best, r] -= need[taken, build[best], r]
        for position in range(lively):
            freed[live[position]] = 0


def in_order(
    submit_s: Floats,
    run_s: Floats,
    estimate_s: Floats,
    shape: Ints,
    need: Floats,
    factor: Floats,
    capacity: Floats,
    build: Ints,
    speed: Floats,
    backfills: bool,
    start: Floats,
    end: Floats,
    host: Ints,
) -> None:
    """Start the oldest job on the first node that fits it.

    With `backfills`, the oldest job books the node which by the estimates has room first, and younger jobs start
    wherever they do not delay it.
    """
    jobs, nodes = len(submit_s), len(capacity)
    free, spare, room = capacity.copy(), np.zeros(3), np.zeros(3)
    running = [(0.0, 0) for _ in range(0)]
    due = [[(0.0, 0) for _ in range(0)] for _ in range(nodes)]  # each node's jobs, by their estimated end
    behind = np.full(jobs + 1, _NONE)  # the queue, as a linked list that starts at `jobs`
    tried = np.zeros(len(need), np.int64)  # room only shrinks within an instant, so no node is tried twice for a shape
    ahead, tried_at = np.full(jobs + 1, _NONE), np.full(len(need), _NONE)
    index, indexed, needs, length, found = _new_index(need[:0]), False, need, factor, np.empty(jobs, np.int64)

    def fits(s: int, node: int) -> Any:
        b = build[node]
        return need[s, b, 1] <= free[node, 1] and need[s, b, 0] <= free[node, 0] and need[s, b, 2] <= free[node, 2]

    arrived, last, waiting, instant = 0, jobs, 0, 0
    come, queued = [0 for _ in range(0)], 0
    turn, job_at = np.empty(jobs, np.int64), np.empty(jobs, np.int64)  # each job's place among all that were queued
    while arrived < jobs or behind[jobs] != _NONE or len(running):
        now = min(submit_s[arrived] if arrived < jobs else math.inf, running[0][0] if len(running) else math.inf)
        while len(running) and running[0][0] <= now:
            job = heapq.heappop(running)[1]
            node, at = host[job], 0
            for r in range(3):
                free[node, r] += need[shape[job], build[node], r]
            while due[node][at][1] != job:
                at += 1
            due[node].pop(at)
            if job + 1 < jobs and math.isnan(submit_s[job + 1]):
                come.append(job + 1)
        while arrived < jobs and submit_s[arrived] <= now:
            come.append(arrived)
            arrived = _next_submitted(submit_s, arrived)
        for job in come:
            if shape[job] != _NONE:
                behind[last], ahead[job], last, waiting = job, last, job, waiting + 1
                turn[job], job_at[queued], queued = queued, job, queued + 1
                if indexed:
                    _set_key(index, job, turn[job], length)
        come.clear()
        if backfills and waiting > _DEEP and not indexed:
            needs, length = need[np.maximum(shape, 0)], factor * estimate_s.reshape(jobs, 1)
            index, indexed, job = _new_index(needs), True, behind[jobs]
            while job != _NONE:
                _set_key(index, job, turn[job], length)
                job = behind[job]
        job, booked, booked_s, instant = behind[jobs], _NONE, math.inf, instant + 1
        while job != _NONE:
            if booked != _NONE and waiting > _DEEP:  # go straight to the oldest job that can start
                oldest, longest = jobs, (booked_s - now + _ROUNDING_S) * speed[booked]
                for node in range(nodes + 1):  # the booked node counts twice: for short jobs, and for what it can spare
                    b, within = build[booked if node == nodes else node], longest if node == booked else np.inf
                    room[:] = np.minimum(free[booked], spare) if node == nodes else free[node]
                    for at in range(_fitting(index, needs, b, room, False, within, found)):
                        oldest = min(oldest, turn[found[at]])
                if oldest == jobs:
                    break
                job = job_at[max(turn[job], oldest)]
            s = shape[job]
            if tried_at[s] != instant:
                tried[s], tried_at[s] = 0, instant
            while tried[s] < nodes and (tried[s] == booked or not fits(s, tried[s])):
                tried[s] += 1
            node = tried[s]
            if node == nodes and booked != _NONE and fits(s, booked):
                b = build[booked]
                if now + estimate_s[job] * factor[job, b] / speed[booked] <= booked_s:
                    node = booked
                elif need[s, b, 0] <= spare[0] and need[s, b, 1] <= spare[1] and need[s, b, 2] <= spare[2]:
                    node = booked
                    for r in range(3):
                        spare[r] -= need[s, b, r] if run_s[job] else 0.0
            if node < nodes:
                pace = factor[job, build[node]]
                start[job], end[job], host[job] = now, now + run_s[job] * pace / speed[node], node
                if end[job] > now:
                    heapq.heappush(running, (end[job], job))
                    due_s, at = now + estimate_s[job] * pace / speed[node], len(due[node])
                    while at and due[node][at - 1][0] > due_s:
                        at -= 1
                    due[node].insert(at, (due_s, job))
                    for r in range(3):
                        free[node, r] -= need[s, build[node], r]
                before, waiting = ahead[job], waiting - 1
                behind[before], last = behind[job], before if last == job else last
                if behind[job] != _NONE:
                    ahead[behind[job]] = before
                if indexed:
                    _set_key(index, job, _ABSENT, length)
                job = behind[job]
                continue
            if not backfills:
                break
            for node in range(nodes if booked == _NONE else 0):
                for r in range(3):
                    room[r] = free[node, r] - need[s, build[node], r]
                room_s = math.inf
                for due_s, other in due[node]:
                    if due_s >= booked_s or due_s > room_s:
                        break
                    for r in range(3):
                        room[r] += need[shape[other], build[node], r]
                    if room[0] >= 0 and room[1] >= 0 and room[2] >= 0:
                        room_s = due_s
                if room_s < booked_s:
                    booked, booked_s = node, room_s
                    for r in range(3):
                        spare[r] = room[r]
            job = behind[job]


@functools.cache
def _register_helpers() -> None:
    from numba.extending import register_jitable

    for helper in (_new_index, _set_key, _search, _fitting, _next_submitted):
        register_jitable(helper)


def can_compile() -> bool:
    return importlib.util.find_spec("numba") is not None


@functools.cache
def compiled(loop: Callable[..., None]) -> Callable[..., None]:
    """Return the loop compiled to run without the interpreter lock, or unchanged if Numba is missing."""
    if not can_compile():
        return loop
    import numba

    _register_helpers()
    try:
        fast: Callable[..., None] = numba.njit(loop, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # there is no directory for its cache
        fast = numba.njit(loop, nogil=True, error_model="numpy")
    return fast
