"""Writes a scheduler's hooks, and lists the steps that are left to the admin.

The hooks run as users, so they take no setting from the environment. The interpreter, the directories and the
deadlines are written into them, and a change to any of those needs a new install.
"""

from __future__ import annotations

import compileall
import os
import shlex
import stat
import sys
from pathlib import Path
from typing import NamedTuple, Optional

from esub.scheduler import registry
from esub.scheduler.interface import Scheduler
from esub.settings import save_compiled
from jobcache.shared_fs import keys
from jobcore.errors import JobfitError
from jobcore.files import make_directory, write_atomic
from jobfit.admin import hook_templates
from jobfit.context import ETC, Context
from jobfit.output import views

UNITS, TMPFILES = Path("/etc/systemd/system"), Path("/usr/lib/tmpfiles.d/jobfit.conf")
_RUNNING_COMMANDS = ("submit", "steward", "sidecar", "limits")  # the services that run a scheduler's commands


class Installed(NamedTuple):
    """The files that were written, the site's own hooks that were kept, and what the admin has to do next."""

    written: list[Path]
    kept: list[str]
    steps: list[str]


def install(context: Context, scheduler: str, directory: Path) -> Installed:
    """Prepare the state and the key, and write the scheduler's hooks into `directory`."""
    places, settings, chosen = context.places, context.settings, registry.get(scheduler)
    chosen.check_install(places)
    names = chosen.hook_files
    foreign = [name for name in names if _is_foreign(directory / name)]
    if blocking := [name for name in foreign if name not in chosen.shared_hook_files]:
        raise JobfitError(
            f"{directory / blocking[0]} is not jobfit's, and is left alone; move it or choose another DIR"
        )
    places.prepare()
    keys.shared_key(places)
    with places.as_account():
        save_compiled(places.compiled, settings)
    # A user cannot write byte code beside the packages, and would compile them anew for every job.
    for package in ("jobcore", "jobcache", "esub", "jobstarter"):
        compileall.compile_dir(Path(hook_templates.import_path()[0], package), quiet=2)
    written = [make_directory(directory, 0o755) / name for name in names if name not in foreign]
    for path in written:
        text = hook_templates.render(path.name, context, directory=directory)
        write_atomic(path, os.fsencode(text), 0o644 if path.suffix == ".lua" else 0o755)
    drop_ins = _write_drop_ins(chosen, scheduler) if _is_packaged(context) else []
    steps = [*chosen.install_steps(directory, foreign), *_drop_in_steps(drop_ins), *_service_steps(context)]
    return Installed([*written, *drop_ins], foreign, steps)


def closed_directories(context: Context, directory: Path) -> list[Path]:
    """Return the directories that the hooks in `directory` need, and that other users cannot enter."""
    interpreter = Path(os.path.realpath(sys.executable)).parent
    needed = (directory, context.places.state, interpreter, *map(Path, hook_templates.import_path()))
    return list(dict.fromkeys(filter(None, map(_closed_to_others, needed))))


def _is_foreign(path: Path) -> bool:
    return path.exists() and not hook_templates.is_hook(path)


def _closed_to_others(directory: Path) -> Optional[Path]:
    return next((path for path in (directory, *directory.parents) if not path.stat().st_mode & stat.S_IXOTH), None)


def _is_packaged(context: Context) -> bool:
    return context.sources.site == ETC / "site.yaml" and TMPFILES.exists()


def _write_drop_ins(chosen: Scheduler, name: str) -> list[Path]:
    """Let the packaged services run the scheduler's commands, and return the files that were written for that."""
    try:
        settings = chosen.unit_settings()
    except JobfitError as error:
        views.warn(str(error))
        return []
    if settings is None:
        return []
    paths = [UNITS / f"jobfit-{service}.service.d" / f"{name}.conf" for service in _RUNNING_COMMANDS]
    for path in paths:
        make_directory(path.parent, 0o755)
        write_atomic(path, os.fsencode(f"# {hook_templates.MARKER}\n{settings}"), 0o644)
    return paths


def _drop_in_steps(drop_ins: list[Path]) -> list[str]:
    if not drop_ins:
        return []
    units = " ".join(f"jobfit-{service}" for service in _RUNNING_COMMANDS)
    return [
        f"Copy the files under {UNITS} to each machine that gets site.yaml, and run there and here:",
        f"    systemctl daemon-reload && systemctl try-restart {units}",
    ]


def _service_steps(context: Context) -> list[str]:
    if _is_packaged(context):
        return [
            "Start the services, and then run `jobfit doctor`:",
            "    systemctl enable --now jobfit-submit     # wherever jobs are submitted, and on a Slurm controller",
            "    systemctl enable --now jobfit-sidecar jobfit-limits.socket  # on each worker",
            "    systemctl enable --now jobfit-collector  # on one machine",
        ]
    site = ["--site", str(context.sources.site)] if context.sources.site else []
    command = shlex.join(
        ["jobfit", *site, "--policy", str(context.sources.policy), "--state", str(context.places.state)]
    )
    return [
        "Run these, and then check with `doctor`:",
        f"    {command} serve submit     # wherever jobs are submitted, and on a Slurm controller",
        f"    {command} serve sidecar    # as root, on each worker",
        f"    {command} serve limits     # likewise",
        f"    {command} serve collector  # on one machine",
        f"    {command} serve steward    # optional: as a Slurm administrator, on a Slurm controller or any LSF host",
    ]
