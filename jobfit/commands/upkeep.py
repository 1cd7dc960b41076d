"""The commands that look after the store and the keys: `jobfit backup`, `restore` and `rotate-key`."""

from __future__ import annotations

import time
from argparse import Namespace

from jobcache.shared_fs import key_rotation, keys
from jobcache.shared_fs.keys import KEEP_S, Ring, fingerprint
from jobcache.store import backup, collector
from jobcore.errors import InputError, JobfitError
from jobfit.context import Context
from jobfit.output import files, views

_POLL_S = 0.25


def back_up_or_restore(context: Context, arguments: Namespace) -> int:
    """Copy the store and the keys to a file, or back from one."""
    context.require_state()
    aside = None
    if arguments.command == "restore":
        context.places.prepare()
        runs, aside = backup.restore(context.places, arguments.file)
        context.collect()
        text = f"Restored {runs} runs." + (f" The store that was here is now {aside}." if aside else "")
    else:
        if files.is_stdout(arguments.file) or files.is_stream(arguments.file):
            raise InputError(f"{arguments.file}: a backup is a database, and needs a plain file; name one")
        places = context.places
        with places.as_account():
            if not (places.store.exists() or places.shared.exists()):
                raise JobfitError(f"{places.state} has no store; run this on the collector's machine, or check --state")
        context.catch_up()
        runs = backup.back_up(context.places, arguments.file, context.site.retention_s)
        text = f"Wrote {runs} runs and the keys to {arguments.file}. Keep it as private as the store."
    if arguments.json:
        views.print_json({"file": str(arguments.file), "runs": runs, "set_aside": aside and str(aside)})
    else:
        print(text)
    return 0


def rotate_key(context: Context, arguments: Namespace) -> int:
    """Replace the key that seals tags, once every machine has the new one."""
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
