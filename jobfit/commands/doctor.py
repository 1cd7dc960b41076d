"""jobfit doctor"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from esub.lsf.checkup import check_lsf
from esub.slurm.checkup import check_slurm
from jobcache import faults, snapshot, switch, wire
from jobcache.errors import InputError
from jobcache.files import finished_files
from jobcache.findings import Finding, note, ok, problem
from jobfit import views
from jobfit.context import Context
from jobstarter.checkup import check_node

_BACKLOG = 1000


def execute(context: Context, arguments: Namespace) -> int:
    site = context.site
    findings = [*_installation(context), *check_node(site), *check_lsf(site), *check_slurm(site)]
    if arguments.json:
        healthy = not any(finding.level == "problem" for finding in findings)
        views.print_json({"ok": healthy, "findings": [vars(finding) for finding in findings]})
    else:
        for finding in findings:
            print(views.printable(f"{finding.level:8}{finding.text}"))
            if finding.remedy:
                print(views.printable(f"{'':8}-> {finding.remedy}"))
    return int(any(finding.level == "problem" for finding in findings))


def _installation(context: Context) -> Iterator[Finding]:
    places = context.places
    try:
        policy = context.settings.policy
        yield ok(f"policy {policy.version} is in {policy.mode} mode")
    except InputError as error:
        yield problem(str(error), "Mend it, and run: jobfit check")
    if switch.is_off(places):
        yield note("jobfit is switched off", "Run: jobfit on")
    for name, socket, where in (
        ("submit", places.submit_socket, "Where jobs are submitted, and on a Slurm controller"),
        ("sidecar", places.sidecar_socket, "On a worker, as root"),
    ):
        if wire.answers(socket):
            yield ok(f"the {name} service answers")
        else:
            yield note(f"no {name} service answers at {socket}", f"{where}, run: jobfit serve {name}")
    if not context.owns_state:
        return
    with places.as_account():
        if places.shared.exists() and places.shared.stat().st_mode & 0o077:
            yield problem(f"other users can enter {places.shared}", f"Run: chmod 700 {places.shared}")
        if (waiting := len(finished_files(places.spool))) > _BACKLOG:
            yield problem(f"{waiting} batches wait in {places.spool}", "On one machine, run: jobfit serve collector")
        counts = faults.dropped_faults(places)
        for fault in snapshot.read_faults(places.snapshot):
            counts[fault.kind] += fault.count
    for kind, count in sorted(counts.items()):
        yield note(f"fault {kind}, {count} times so far: {faults.MEANINGS.get(kind, 'unknown')}")
