"""Decides how much memory each job on a node may take now, as a pure function. Sizes are in any one unit.

This is the banker's algorithm. A node is safe while its jobs can finish in some order, each growing to its request and
then freeing all that it holds. A lowered job has a grant, which rises ahead of it only while the node stays safe. A job
that has nearly used up its grant is held.

What jobs use within their requests never passes the capacity. Their whole use can, but only while a job is past its
request, so the caller has to make such a job the kernel's first victim.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """What one job has and may come to need."""

    use: int
    request: int  # 0 for a firm job that made none
    stride: int = 0  # how far it can grow between the decision to hold it and the moment that it stops
    grant: int = 0  # what `grants` last gave it; 0 for a job that has just started
    firm: bool = False  # it is never held, so all of its request counts as taken
    lasting: bool = False  # it may be waiting for other jobs, so no order counts on its end
    has_stopped: bool = False  # it is held, and has been seen to grow no further


def left_behind(size: int) -> Claim:
    """Return the claim of memory that has outlived its job, such as files in /dev/shm.

    A job that needs this memory waits for it. If it were taken off the capacity, a job that had all the rest would
    count as having the whole node, and run on.
    """
    return Claim(size, size, firm=True, lasting=True)


def grants(claims: Sequence[Claim], capacity: int, reserve: int = 0) -> list[int]:
    """Return the memory that each job may take. `claims` are oldest first, and older jobs are served first.

    A node's capacity moves a little, so a safe node can come to have every job held. One of them then goes on with the
    `reserve`, which lies beyond the capacity, and with what the jobs that have stopped were granted and have not used.
    """
    node = _Node(claims, capacity)
    if node.unpromised() >= 0:
        for index, need in enumerate(node.needs):
            node.give(index, need)
        node.serve_overruns()
        node.break_stall()
    else:
        node.offer_steps()
        node.break_stall()
        node.share_out()
    if not node.is_stalled():
        return node.grants
    trimmed = [each._replace(grant=each.use if each.has_stopped else most) for each, most in zip(claims, node.grants)]
    last_try = _Node(trimmed, capacity + reserve)
    last_try.break_stall()
    return last_try.grants if last_try.count_held() < node.count_held() else node.grants


def is_held(claim: Claim, grant: int, capacity: int) -> bool:
    """Return whether a job with this grant has to wait."""
    if claim.firm or claim.use + claim.stride < grant:
        return False
    return claim.use > claim.request or grant < min(claim.request, capacity)


def may_start(claims: Sequence[Claim], newcomer: Claim, capacity: int, *, has_lowered: bool) -> bool:
    """Return whether the node stays safe with one more job, and no older job would have to wait for that job.

    `has_lowered` says that the newcomer or one of the others was lowered. If none was, the scheduler's word stands.
    """
    if not (has_lowered and claims):
        return True
    everyone = [*claims, newcomer]
    after_steps = _Node([_with_step(claim) for claim in everyone], capacity)
    if newcomer.firm and not newcomer.lasting:
        # It will need no more and will end, so it is in no held job's way as long as there is room for both.
        return after_steps.free >= 0 and _Node(everyone, capacity).is_safe()
    return after_steps.is_safe()


def can_all_step(claims: Sequence[Claim], capacity: int) -> bool:
    """Return whether the node stays safe if every job gets its next step. No job is then held, or has to wait."""
    return _Node([_with_step(claim) for claim in claims], capacity).is_safe()


def has_first_step(claims: Sequence[Claim], newcomer: Claim, capacity: int) -> bool:
    """Return whether a job that cannot start safely has at least room to begin."""
    return _Node([*claims, _with_step(newcomer)], capacity).free >= 0


def _next_step(claim: Claim) -> int:
    """Return the grant with which a job can grow by a stride before it has to be held."""
    return claim.use + (2 * claim.stride or 1)


def _with_step(claim: Claim) -> Claim:
    return claim._replace(grant=_next_step(claim))


def _is_past_request(claim: Claim) -> bool:
    return claim.use > claim.request


class _Node:
    """The grants while they are being worked out. Each starts at the least that lets its job go on as it is."""

    def __init__(self, claims: Sequence[Claim], capacity: int) -> None:
        self.claims, self.capacity = claims, capacity
        self.grants: list[int] = []
        self.needs: list[int] = []  # what each may still ask for
        self.can_finish: list[bool] = []
        for claim in claims:
            use, request, stride, grant, firm, lasting, _ = claim
            reach = max(grant or use + stride, use)
            # No job could have had more than the node, with or without jobfit.
            goal = max(min(request, capacity), use)
            if use > request and not firm:
                goal = min(reach, use + stride)
            least = goal if firm else min(reach, _next_step(claim), goal)
            self.grants.append(least)
            self.needs.append(goal - least)
            # A job that is past its request may want any amount, so it is not counted on to finish either.
            self.can_finish.append(not lasting and (firm or use <= request))
        self.free = capacity - sum(self.grants)
        self._finishing = [index for index, can_finish in enumerate(self.can_finish) if can_finish]

    def unpromised(self) -> int:
        """Return the memory that would be free if every job had its whole request."""
        return self.free - sum(self.needs)

    def give(self, index: int, more: int) -> None:
        self.grants[index] += more
        self.needs[index] = max(self.needs[index] - more, 0)
        self.free -= more

    def is_safe(self) -> bool:
        """Return whether the jobs can finish one by one, and the lasting ones then reach their requests together."""
        room = self.free
        for index in self._finishing_order():
            if self.needs[index] > room:
                return False
            room += self.grants[index]
        return room >= sum(need for need, can_finish in zip(self.needs, self.can_finish) if not can_finish)

    def offer_steps(self) -> None:
        """Give each job within its request its next step, if that is safe."""
        for index, claim in enumerate(self.claims):
            more = 0 if _is_past_request(claim) else self._step(index)
            if more > 0 and self._safe_rise(index) >= more:
                self.give(index, more)

    def share_out(self) -> None:
        """Share what is free among the jobs that run, as far as is safe, so that they seldom have to ask again."""
        growing = [index for index, need in enumerate(self.needs) if need and not self._is_held(index)]
        share = self.free // max(len(growing), 1)
        if share > 0:
            for index in growing:
                self.give(index, min(share, self.needs[index], self._safe_rise(index)))

    def serve_overruns(self) -> None:
        """Give the jobs that are past their request the memory that is promised to no job."""
        overruns = [index for index, claim in enumerate(self.claims) if _is_past_request(claim) and not claim.firm]
        share = self.unpromised() // max(len(overruns), 1)
        for index in overruns:
            more = max(self._step(index), share)
            if more <= self.unpromised():
                self.give(index, more)

    def is_stalled(self) -> bool:
        """Return whether jobs are held, and none runs whose end they could wait for."""
        can_end = (not (claim.lasting or self._is_held(index)) for index, claim in enumerate(self.claims))
        return not any(can_end) and self.count_held() > 0

    def count_held(self) -> int:
        return sum(map(self._is_held, range(len(self.claims))))

    def break_stall(self) -> None:
        """Let held jobs go on while there is no job left whose end they could wait for.

        That cannot happen on a safe node. Use past a request is not waited for here: it would have run out of memory
        without jobfit too. Steps that are safe without it come first, and then any for which there is room.
        """
        if not self.is_stalled():
            return
        held = [index for index in range(len(self.claims)) if self._is_held(index)]
        held.sort(key=lambda index: (self._step(index) > self.free, self.needs[index]))
        within = _Node(self._within_requests(), self.capacity)
        for only_safe in (True, False):
            for index in filter(self._is_held, held):
                claim, more = self.claims[index], self._step(index)
                if not _is_past_request(claim):
                    more = min(more, within._safe_rise(index) if only_safe else within.free)
                    if is_held(claim, self.grants[index] + more, self.capacity):
                        continue
                    within.give(index, more)
                self.give(index, more)
                if not claim.lasting:
                    return

    def _within_requests(self) -> list[Claim]:
        """Return the claims without what jobs use past their requests. A job that made none keeps all that it has."""
        return [
            claim._replace(use=min(claim.use, claim.request or claim.use), grant=grant)
            for claim, grant in zip(self.claims, self.grants)
        ]

    def _is_held(self, index: int) -> bool:
        return is_held(self.claims[index], self.grants[index], self.capacity)

    def _step(self, index: int) -> int:
        """Return how much more a job needs for its next step."""
        claim = self.claims[index]
        more = _next_step(claim) - self.grants[index]
        return more if _is_past_request(claim) else min(more, self.needs[index])

    def _safe_rise(self, index: int) -> int:
        """Return how much more a job can get without keeping any job that has to finish before it from doing so."""
        need, can_finish = self.needs[index], self.can_finish[index]
        most = room = self.free
        if not (can_finish and need <= room):
            for other in self._finishing_order():
                spare = room - self.needs[other]
                if spare < most:
                    most = spare
                room += self.grants[other]
                if most <= 0 or (can_finish and need <= room):
                    break
        return max(most, 0)

    def _finishing_order(self) -> list[int]:
        # Sorting in place is quick, since the order changes little between calls.
        self._finishing.sort(key=self.needs.__getitem__)
        return self._finishing
