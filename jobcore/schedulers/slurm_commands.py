"""Runs Slurm's queries from a service, which does not have the admin's PATH."""

from __future__ import annotations

import os
import shutil
from typing import Optional

from jobcore.commands import output_of
from jobcore.site.model import Site

USUAL_DIRECTORIES = "/usr/bin:/usr/local/bin:/opt/slurm/bin:/usr/local/slurm/bin:/cm/shared/apps/slurm/current/bin"
_PATIENCE_S = 20
_OPTION_VARIABLES = ("SQUEUE_", "SINFO_", "SCONTROL_")


def find(site: Site, program: str) -> Optional[str]:
    """Return a Slurm program's path: in `slurm.directory` if that is set, or else on PATH or in the usual places."""
    return shutil.which(program, path=site.slurm.directory or f"{os.environ.get('PATH', '/bin')}:{USUAL_DIRECTORIES}")


def query(site: Site, program: str, *arguments: str) -> Optional[str]:
    """Run a Slurm program and return its output, or None if it is missing, fails or does not answer in time."""
    path = find(site, program)
    if path is None:
        return None
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OPTION_VARIABLES)}
    environment["SLURM_TIME_FORMAT"] = "%s"
    return output_of(path, *arguments, timeout_s=_PATIENCE_S, environment=environment, with_stderr=False)
