"""Checks the keys in the shared directory, and this machine's copies against them."""

from __future__ import annotations

from collections.abc import Iterator

from jobcache.shared_fs import key_rotation, mount_check, site_key
from jobcache.shared_fs.keyring import KEY_BYTES, Ring, fingerprint
from jobcore.findings import Finding, note, ok, problem
from jobcore.site.paths import Places

_NAMED_HOSTS = 10


def check_keys(places: Places) -> Iterator[Finding]:
    """It changes nothing, so it shows what the services have."""
    path, copy = places.shared / "key", places.private / "key"
    try:
        mount_check.require(places)
        key = path.read_bytes()
    except mount_check.Away as away:
        yield problem(*str(away).split(". ", 1))
        return
    except FileNotFoundError:
        if not mount_check.stands_alone(places):
            yield problem(*str(site_key.NoKey(places)).split(". ", 1))
        return
    except OSError as error:
        yield problem(f"{path}: {error.strerror}", "Make it a file of the jobfit account, with mode 600")
        return
    if len(key) != KEY_BYTES:
        state = f"is damaged: {len(key)} bytes, not {KEY_BYTES}" if key else "is empty"
        yield problem(f"the site key {path} {state}", f"Copy {copy} of any machine over it, or run: jobfit restore")
        return
    refresh = "A running service mends that within seconds: start it, or see its log"
    if copy.exists() and site_key.local_key(places) is None:
        yield problem(f"this machine's copy of the site key, {copy}, is empty or damaged", refresh)
    elif site_key.local_key(places) not in (None, key):
        yield problem(
            f"this machine's copy of the site key, {copy}, differs from {path}",
            f"If that was replaced by mistake, put the old one back, since what was learned is under it. {refresh}",
        )
    else:
        yield ok(f"the site key is {fingerprint(key)}")
    ring = site_key.shared_ring(places)
    if ring is None and (places.shared / site_key.RING).exists():
        yield problem(
            f"{places.shared / site_key.RING} is empty or damaged", "Start the collector, which writes it anew"
        )
    elif ring:
        yield from _check_ring(places, ring)


def _check_ring(places: Places, ring: Ring) -> Iterator[Finding]:
    held = site_key.tag_keys(places)
    if held and bytes.fromhex(ring.sealing) not in held:
        yield problem("this machine lacks the key that seals new tags", "Start its services, or see their logs")
    if hosts := key_rotation.hosts_of(key_rotation.lacking(places, ring)):
        more = f" and {len(hosts) - _NAMED_HOSTS} more" if len(hosts) > _NAMED_HOSTS else ""
        yield note(
            f"a new key for tags waits until it has reached {', '.join(hosts[:_NAMED_HOSTS])}{more}",
            "Start jobfit's services there; or if those machines are gone, run: jobfit rotate-key --forget-absent",
        )
