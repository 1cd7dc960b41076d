"""Checks this machine, its services and its scheduler, and names a remedy for each problem."""

from __future__ import annotations

import collections
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from esub.checkup import check_default_queue, check_limits, check_service_limits
from esub.scheduler import registry
from esub.settings import Settings
from esub.submitters import submitter_of
from jobcache.shared_fs import off_switch, snapshot
from jobcache.store.checkup import check_keys, check_ledgers, check_reports, check_store
from jobcore.errors import InputError, JobfitError
from jobcore.files import finished_files
from jobcore.findings import Finding, note, ok, problem
from jobcore.service import faults, wire
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.context import Context
from jobfit.local import runner
from jobfit.output import views
from jobstarter.checkup import check_control, check_node

_BACKLOG = 1000
_TEST_MIB = 64
_ANSWER_S = 15.0  # systemd may have to start it first


def examine(context: Context) -> list[Finding]:
    """Return all that `jobfit doctor` finds."""
    site = context.site
    findings = [*_installation(context), *check_node(site), _self_check(context)]
    for name, each in registry.every().items():
        findings += each.checkup(site, context.places)
        if each.is_here(site):
            findings += check_control(name, site, context.places)
    return [*findings, _ceilings(site)]


def _ceilings(site: Site) -> Finding:
    if not any(map(site.asks_for_ceilings, registry.every())):
        return ok("the sidecar ends no job, unless a rule says `ceiling` or `memory_limit`")
    key = "node.ceilings: true" if site.node.ceilings_asked else "slurm.constrain_ram: false"
    return note(
        f"site.yaml says `{key}`, so outside shadow mode the sidecar ends a job that passes its ceiling",
        "Unless you want that, remove the key",
    )


def _self_check(context: Context) -> Finding:
    """Measure a real process of known size, through the starter and a sidecar whose files are thrown away."""
    job = [sys.executable, "-I", "-S", "-c", f"import time; held = b'x' * ({_TEST_MIB} << 20); time.sleep(0.5)"]
    try:
        with tempfile.TemporaryDirectory(prefix="jobfit-doctor-") as state:
            scratch = Context(context.sources.site, context.sources.policy, Path(state))
            scratch.places = Places(Path(state), Path(state, "shared"), Path(state, "run"))
            scratch.places.prepare()
            with runner.own_sidecar(scratch, None) as path:
                run = runner.run_job(scratch, job, runner.original_environment(), path)[1]
    except (OSError, JobfitError) as error:
        return problem(f"a test job could not be run: {error}", "Check that the temporary directory can be written")
    demand_mib = run.usage.demand_mib if run else None
    text = f"a test job of {_TEST_MIB} MiB and an interpreter measured {views.size(demand_mib)}"
    if demand_mib and _TEST_MIB <= demand_mib <= 1.5 * _TEST_MIB:
        return ok(text)
    return problem(text, "Check that /proc is mounted, and that /bin/sh can start this Python")


def _service(name: str, path: Path, where: str) -> Finding:
    try:
        reply = wire.call(path, {"op": "ping"}, _ANSWER_S)
    except socket.timeout:
        return problem(f"the {name} service at {path} is hung", f"Read its log, and restart jobfit-{name}")
    except OSError:
        return note(f"no {name} service answers at {path}", f"{where}, run: jobfit serve {name}")
    if "trouble" in reply:
        return problem(f"the {name} service {reply['trouble']}", f"Mend that, and restart jobfit-{name} if it lasts")
    return ok(f"the {name} service answers")


def _installation(context: Context) -> Iterator[Finding]:
    places = context.places
    try:
        policy = context.settings.policy
        yield ok(f"policy {policy.version} is in {policy.mode} mode")
        yield from check_default_queue(context.settings)
        yield from check_limits(context.settings.site)
        yield from check_service_limits(context.settings.site, places)
        yield from _following(context.settings)
    except InputError as error:
        yield problem(str(error), "Mend it, and run: jobfit check")
    if off_switch.is_off(places):
        yield note("jobfit is switched off", "Run: jobfit on")
    yield _service("submit", places.submit_socket, "Where jobs are submitted, and on a Slurm controller")
    yield _service("sidecar", places.sidecar_socket, "On a worker, as root")
    if context.owns_state:
        yield from _state(places)


def _state(places: Places) -> Iterator[Finding]:
    """Check the keys, the store, the ledgers and the shared directory, and list the faults that were counted."""
    with places.as_account():
        yield from check_keys(places)
        yield from check_store(places)
        yield from check_reports(places)
        yield from check_ledgers(places)
        if (
            places.shared.exists()
            and places.state.exists()
            and places.shared.stat().st_uid != places.state.stat().st_uid
        ):
            yield problem(
                f"{places.shared} has another owner than {places.state}", "Give jobfit one uid on every machine"
            )
        if places.shared.exists() and places.shared.stat().st_mode & 0o077:
            yield problem(f"other users can enter {places.shared}", f"Run: chmod 700 {places.shared}")
        if (waiting := len(finished_files(places.spool))) > _BACKLOG:
            yield problem(f"{waiting} batches wait in {places.spool}", "On one machine, run: jobfit serve collector")
        counted = [*faults.told_by_hooks(places), *snapshot.read_faults(places.snapshot)]
    counts: collections.Counter[str] = collections.Counter()
    for fault in counted:
        counts[fault.kind] += fault.count
        if fault.kind == "clock-ahead" and time.time() - fault.time < 86400:
            yield problem(f"the clock of {fault.host} is ahead of the collector's", "Have both follow NTP")
    tellers = faults.by_teller(counted, lambda uid: submitter_of(uid).name)
    for kind, count in sorted(counts.items()):
        yield note(f"fault {kind}, {count} times so far: {faults.describe(kind, tellers)}")


def _following(settings: Settings) -> Iterator[Finding]:
    """Check that each scheduler on this machine can change a running job, if the policy asks for that."""
    if not any(rule.actions.follow_running for rule in settings.policy.rules):
        return
    for each in registry.every().values():
        if each.is_here(settings.site):
            try:
                yield from each.queue(settings.site).check_following()
            except JobfitError as error:
                yield note(f"it is not known whether running jobs can be followed: {error}")
