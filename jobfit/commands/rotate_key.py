"""`jobfit rotate-key`: replaces the key that seals tags, once every machine has the new one."""

from __future__ import annotations

import time
from argparse import Namespace

from jobcache.shared_fs import key_rotation, keys
from jobcache.shared_fs.keys import KEEP_S, Ring, fingerprint
from jobcache.store import collector
from jobcore.errors import JobfitError
from jobfit.context import Context
from jobfit.output import views

_POLL_S = 0.25


def execute(context: Context, arguments: Namespace) -> int:
    places = context.places
    context.require_state()
    places.prepare()
    keys.shared_key(places, create=False)
    with places.as_account():
        if not collector.collects_here(places):
            raise JobfitError("keys are changed on the collector's machine; run this there, once it has been started")
        earlier = key_rotation.known_ring(places)
    waiting = earlier if earlier and earlier.waiting else None
    if arguments.forget_absent and not waiting:
        raise JobfitError("no new key waits for any machine; run this first without --forget-absent")
    keep_s = arguments.keep
    if keep_s is None:
        keep_s = waiting.keep_s if waiting else KEEP_S
    ring = key_rotation.rotate(places, keep_s, forget_absent=arguments.forget_absent)
    end = time.monotonic() + arguments.wait
    while ring.waiting and time.monotonic() < end:
        time.sleep(_POLL_S)
        ring = key_rotation.advance(places)
    hosts = key_rotation.hosts_of(key_rotation.lacking(places, ring))
    if arguments.json:
        old = [{"key": _name(old.key), "expires": round(old.expires)} for old in ring.old]
        waits = ring.waiting and _name(ring.waiting)
        views.print_json({"sealing": _name(ring.sealing), "waiting": waits, "waits_for": hosts, "old": old})
    else:
        print(_summary(ring, hosts))
    return 0


def _name(hexadecimal: str) -> str:
    return fingerprint(bytes.fromhex(hexadecimal))


def _summary(ring: Ring, hosts: list[str]) -> str:
    if ring.waiting:
        return (
            f"Key {_name(ring.waiting)} is published, and seals new tags once it has reached: {', '.join(hosts)}.\n"
            "The collector sees to that. If those machines are gone, run: jobfit rotate-key --forget-absent"
        )
    lines = [f"Key {_name(ring.sealing)} seals new tags. What was learned is kept."]
    for old in ring.old:
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(old.expires))
        lines.append(f"Key {_name(old.key)} opens the tags in the queue until {until}.")
    return "\n".join(lines)
