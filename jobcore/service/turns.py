"""Chooses whose request a service answers next, so that one user's load delays only that user."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
_HALF_LIFE_S = 5.0


class Turns(Generic[T]):
    """A queue for each user. The user who has lately taken the least of the service's time goes first."""

    def __init__(self) -> None:
        self._queues: dict[int, collections.deque[T]] = {}
        self._taken_s: dict[int, float] = {}
        self._halved = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[T]:
        return (item for queue in self._queues.values() for item in queue)

    def add(self, uid: int, item: T) -> None:
        self._queues.setdefault(uid, collections.deque()).append(item)

    def take(self) -> T:
        """Remove and return the item whose turn it is."""
        uid = min(self._queues, key=self.taken_s)
        item = self._queues[uid].popleft()
        if not self._queues[uid]:
            del self._queues[uid]
        return item

    def taken_s(self, uid: int) -> float:
        """Return the time spent on this user, of which half is forgotten every few seconds."""
        return self._taken_s.get(uid, 0.0)

    def charge(self, uid: int, seconds: float) -> None:
        """Count time that was spent on this user."""
        if halvings := (time.monotonic() - self._halved) // _HALF_LIFE_S:
            self._halved += halvings * _HALF_LIFE_S
            self._taken_s = {user: taken * 0.5**halvings for user, taken in self._taken_s.items() if taken > 0.001}
        self._taken_s[uid] = self.taken_s(uid) + seconds
