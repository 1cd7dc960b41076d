"""Finds each scheduler's implementation of `esub.scheduler.interface.Scheduler`, and imports it on first use."""

from __future__ import annotations

import functools
import importlib
from typing import Optional

from esub.scheduler.interface import Scheduler
from jobcore.schedulers import traits


def get(name: str) -> Scheduler:
    """Return the scheduler of this name."""
    return _load(traits.traits_of(name).submit_side)


def every() -> dict[str, Scheduler]:
    """Return all registered schedulers, by name."""
    return {name: get(name) for name in traits.REGISTRY}


def of_operation(operation: str) -> Optional[Scheduler]:
    """Return the scheduler whose hooks send this `op`, or None if none does."""
    known = traits.REGISTRY.get(operation.partition("-")[0])
    scheduler = _load(known.submit_side) if known else None
    return scheduler if scheduler and operation in scheduler.operations else None


@functools.cache
def _load(module: str) -> Scheduler:
    scheduler: Scheduler = importlib.import_module(module).SCHEDULER
    return scheduler
