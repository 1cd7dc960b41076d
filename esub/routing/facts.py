"""Turns a job into facts: its values for the keys of `match` and `unless`."""

from __future__ import annotations

import functools
import math
import re
from typing import Optional

from esub.decision.policy_limits import at_stake
from esub.policy.matching import GRANTED, Fact, Facts
from esub.policy.model import RANGE_KEYS
from esub.request import OPTIONS, Request, Submitter
from esub.scheduler import registry
from esub.signature.identify import Identity
from jobcore.resources import ABSENT, UNLIMITED, Amount, Notation, Resources, number

_TRUTH = {False: ("false",), True: ("true",)}
_ABSENT = (None,)
_FEATURE = re.compile(r"[\w.-]+")
_MAX_FEATURES = 64


def of_job(request: Request, submitter: Submitter, identity: Identity, keys: frozenset[str]) -> Facts:
    """Return the facts that no rule can set. A costly fact is left out unless it is among `keys`."""
    work = request.work
    found: dict[str, Fact] = {
        "user": (submitter.name,),
        "group": submitter.groups,
        "name": (work.name,),
        "command": (*identity.programs, *identity.commands),
        "scheduler": (request.scheduler,),
        "interactive": _TRUTH[request.interactive],
        "update": _TRUTH[False],
        "gpu_type": (*request.gpu_types, *map(str.lower, request.gpu_types)) or _ABSENT,
        "arguments": (len(work.arguments),),
    }
    if "workdir" in keys:  # so that /data/* holds for /data itself
        found["workdir"] = (work.cwd.rstrip("/"), work.cwd.rstrip("/") + "/") if work.cwd else _ABSENT
    if "given" in keys:
        found["given"] = tuple(given(request))
    if not keys.isdisjoint(RANGE_KEYS):
        found.update(_of_amounts(request.resources, request.notation, request.layout, request.default_memory))
    return found


def of_place(request: Request, keys: frozenset[str]) -> Facts:
    """Return the facts that `set` can change."""
    place = request.placement
    found: dict[str, Fact] = {
        "queue": (*place.queues, None) if place.by_default or not place.queues else place.queues,
        "project": _name(request.project, request) if request.project else _ABSENT,
        "qos": _name(place.qos, request) if place.qos else _ABSENT,
        "exclusive": _TRUTH[place.exclusive],
    }
    if "licences" in keys:
        found["licences"] = tuple([name for name, _ in place.licences]) or _ABSENT
    if "constraint" in keys:
        found["constraint"] = (place.constraint, *_FEATURE.findall(place.constraint or "")[:_MAX_FEATURES])
    if not keys.isdisjoint(OPTIONS):
        options = dict(place.options)
        found.update({key: (options.get(key),) for key in OPTIONS})
    return found


@functools.lru_cache(maxsize=64)
def of_grant(granted: Resources, notation: Notation) -> Facts:
    """Return the facts for the keys under `granted`."""
    return {GRANTED + key: _present(amount) for key, amount in _totals(granted, notation).items()}


def given(request: Request) -> list[str]:
    """Return the keys in `esub.policy.model.GIVEN_KEYS` for which the request gives a value."""
    place = request.placement
    amounts = _of_amounts(request.resources, request.notation, request.layout, request.default_memory)
    has: dict[str, object] = {
        "queue": place.queues and not place.by_default,
        "qos": place.qos,
        "project": request.project,
        "constraint": place.constraint,
        "licences": place.licences,
        "exclusive": place.exclusive,
        "gpu_type": request.gpu_types,
    }
    for key in ("cpus", "memory", "hosts", "walltime", "gpus"):
        has[key] = None not in amounts[key]
    has.update(place.options)
    has.update(dict.fromkeys(request.layout, True))
    return list(filter(has.get, has))


@functools.lru_cache(maxsize=1024)
def _of_amounts(asked: Resources, notation: Notation, layout: frozenset[str], default_memory: bool) -> Facts:
    totals = _totals(asked, notation)
    cpus, hosts, gpus = totals["cpus"], totals["hosts"], totals["gpus"]
    gives_cpus = notation.cpus_stated or notation.cpus_per_gpu or "tasks" in layout
    no_memory = default_memory or (asked.reservation_mib is ABSENT and asked.limit_mib is ABSENT)
    return {
        "cpus": (cpus,) if gives_cpus else (cpus, None),
        "hosts": (hosts,) if "hosts" in layout or (hosts or 1) > 1 else (hosts, None),
        "memory": _ABSENT if no_memory else _present(totals["memory"]),
        "walltime": (totals["walltime"],),
        "gpus": (gpus,),
        # Whole nodes come with all their CPUs, so there is no telling how many those are.
        "cpus_per_gpu": _present(cpus / gpus if cpus and gpus and number(asked.cpus) else None),
        "cpus_per_host": _present(cpus / hosts if cpus and hosts and number(asked.cpus) else None),
    }


def _totals(resources: Resources, notation: Notation) -> dict[str, Optional[float]]:
    """Return the job's totals. One that is left open counts as what the job is sure to take."""

    def value(field: str) -> Optional[float]:
        amount: Amount = at_stake(resources, notation, field)
        return math.inf if amount is UNLIMITED else number(amount)

    return {
        "cpus": value("cpus") or notation.cpu_step,
        "memory": value("limit_mib" if resources.reservation_mib is ABSENT else "reservation_mib"),
        "hosts": value("hosts"),
        "walltime": value("walltime_s"),
        "gpus": value("gpus"),
    }


def _name(text: str, request: Request) -> Fact:
    """Return a name as a fact, also in lower case if the scheduler ignores case."""
    if not text.islower() and registry.get(request.scheduler).folds_case:
        return text, text.lower()
    return (text,)


def _present(amount: Optional[float]) -> Fact:
    return () if amount is None else (amount,)
