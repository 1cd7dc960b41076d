"""Decides how much memory each job on a node may take now, as a pure function. Sizes are in any one unit.

This is the banker's algorithm. A node is safe while its jobs can finish in some order, each growing to its request and
then freeing all that it holds. A lowered job has a grant, which rises ahead of it only while the node stays safe. A job
that has nearly used up its grant is held.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """What one job has and may come to need."""

    use: int
    request: int
    stride: int = 0  # how far it can grow between the decision to hold it and the moment that it stops
    grant: int = 0  # what `grants` last gave it
    firm: bool = False  # it is never held, so all of its request counts as taken
    lasting: bool = False  # it may be waiting for other jobs, so no order counts on its end


def grants(claims: Sequence[Claim], capacity: int) -> list[int]:
    """Return the memory that each job may take. `claims` are oldest first, and older jobs are served first."""
    node = _Node(claims, capacity)
    if sum(node.goals) <= capacity:
        node.grants = list(node.goals)
    else:
        for index, claim in enumerate(claims):
            node.offer(index, claim.use + 2 * claim.stride, or_nothing=True)
        running = [index for index in range(len(claims)) if not node.is_held(index)]
        share = max(node.free(), 0) // max(len(running), 1)
        for index in running:
            node.offer(index, node.grants[index] + share, or_nothing=False)
    node.serve_overruns()
    node.break_stall()
    return node.grants


def is_held(claim: Claim, grant: int, capacity: int) -> bool:
    """Return whether a job with this grant has to wait."""
    if claim.firm:
        return False
    if claim.use > claim.request:
        return claim.use + claim.stride >= grant
    return grant < min(claim.request, capacity) and claim.use + claim.stride >= grant


def may_start(claims: Sequence[Claim], newcomer: Claim, capacity: int, *, has_lowered: bool) -> bool:
    """Return whether the node stays safe with one more job.

    `has_lowered` says that the newcomer or one of the others was lowered. If none was, the scheduler's word stands.
    """
    if not (has_lowered and claims):
        return True
    node = _Node([*claims, newcomer._replace(grant=newcomer.request)], capacity)
    return sum(node.goals) <= capacity or node.is_safe()


def has_first_step(claims: Sequence[Claim], newcomer: Claim, capacity: int) -> bool:
    """Return whether a job that cannot start safely has at least room to begin."""
    return _Node([*claims, newcomer._replace(grant=newcomer.request)], capacity).free() >= 0


class _Node:
    """The grants while they are being worked out. Each starts at the least that lets its job go on as it is."""

    def __init__(self, claims: Sequence[Claim], capacity: int) -> None:
        self.claims, self.capacity = claims, capacity
        # No job could have had more than the node, with or without jobfit.
        self.goals = [max(min(claim.request, capacity), claim.use) for claim in claims]
        self.grants = [
            goal if claim.firm else min(max(claim.use, min(claim.grant, claim.use + 2 * claim.stride)), goal)
            for claim, goal in zip(claims, self.goals)
        ]
        # A job that is past its request may want any amount, so it is not counted on to finish either.
        self.finishing = [index for index, claim in enumerate(claims) if not (claim.lasting or self._overruns(index))]

    def free(self) -> int:
        return self.capacity - sum(self.grants)

    def is_held(self, index: int) -> bool:
        return is_held(self.claims[index], self.grants[index], self.capacity)

    def is_safe(self) -> bool:
        """Return whether the jobs can finish one by one, and the lasting ones then reach their requests together."""
        room = self.free()
        if room < 0:
            return False
        for index in sorted(self.finishing, key=self._need):
            if self._need(index) > room:
                return False
            room += self.grants[index]
        return room >= sum(self._need(index) for index in range(len(self.claims)) if index not in self.finishing)

    def offer(self, index: int, wanted: int, *, or_nothing: bool) -> None:
        """Raise a job's grant towards `wanted`, as far as is safe."""
        more = min(wanted, self.goals[index]) - self.grants[index]
        if more > 0:
            most = self._most_more(index)
            if most >= more or not or_nothing:
                self.grants[index] += min(most, more)

    def serve_overruns(self) -> None:
        """Give the jobs that are past their request the memory that is promised to no job."""
        unpromised = self.capacity - sum(self.goals)
        for index, claim in enumerate(self.claims):
            if self._overruns(index) and unpromised >= 2 * claim.stride:
                self.grants[index] += 2 * claim.stride
                unpromised -= 2 * claim.stride

    def break_stall(self) -> None:
        """Let one held job go on if there is no job left whose end it could wait for.

        One that is past its request goes first and is not bounded, since it would have run out of memory without jobfit
        too. Otherwise the job that is nearest to its request gets what is free.
        """
        held = [index for index in range(len(self.claims)) if self.is_held(index)]
        running = (index for index, claim in enumerate(self.claims) if index not in held and not claim.lasting)
        if not held or next(running, None) is not None:
            return
        index = min(held, key=self._need)
        wanted = self.claims[index].use + 2 * self.claims[index].stride
        if self._overruns(index):
            self.grants[index] = wanted
        else:
            self.grants[index] = min(wanted, self.goals[index], self.grants[index] + max(self.free(), 0))

    def _most_more(self, index: int) -> int:
        """Return how much more a job can get without keeping any job that has to finish before it from doing so."""
        need, can_finish = self._need(index), index in self.finishing
        most = room = self.free()
        for other in sorted(self.finishing, key=self._need):
            if can_finish and need <= room:
                break
            most = min(most, room - self._need(other))
            room += self.grants[other]
        return max(most, 0)

    def _need(self, index: int) -> int:
        return self.goals[index] - self.grants[index]

    def _overruns(self, index: int) -> bool:
        claim = self.claims[index]
        return claim.use > claim.request and not claim.firm
