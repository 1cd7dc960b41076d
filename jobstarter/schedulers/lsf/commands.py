"""Runs LSF's commands on a worker, as an account that may change other users' jobs."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
from dataclasses import dataclass
from typing import Any, Optional

from jobcore import commands
from jobcore.schedulers import lsf_configuration
from jobcore.schedulers.lsf_listings import rows
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation

PATIENCE_S = 20.0


@dataclass(frozen=True)
class Commands:
    """LSF's commands, as one account runs them."""

    account: pwd.struct_passwd
    may_change_jobs: bool

    @classmethod
    def here(cls, places: Places) -> Commands:
        """Choose the jobfit account if it is an LSF administrator, since IBM's LSF refuses root. Raises OSError."""
        conf, administrators = lsf_configuration.read_conf(), lsf_configuration.administrators()
        own = os.geteuid()
        for uid in (own or places.state.stat().st_uid, own):
            with contextlib.suppress(KeyError):
                account = pwd.getpwuid(uid)
                if uid and not administrators.isdisjoint(_names(account)):
                    return cls(account, may_change_jobs=True)
        is_ibm = lsf_configuration.is_ibm(commands.output_of("lsid", timeout_s=PATIENCE_S) or "")
        takes_root = not is_ibm or lsf_configuration.is_enabled(conf, "LSF_ROOT_USER")
        try:
            return cls(pwd.getpwuid(own), may_change_jobs=own == 0 and takes_root)
        except KeyError:
            raise OSError(f"user {own} has no name") from None

    @property
    def options(self) -> dict[str, Any]:
        """The options of `subprocess` with which a process runs as this account, and its bmod passes jobfit's esub."""
        options: dict[str, Any] = {"env": {**os.environ, "JOBFIT_REHEARSAL": "1"}, "cwd": "/"}
        if self.account.pw_uid != os.geteuid():
            groups = os.getgrouplist(self.account.pw_name, self.account.pw_gid)
            options.update(user=self.account.pw_uid, group=self.account.pw_gid, extra_groups=groups)
        return options

    def run(self, *command: str) -> str:
        """Run a command and return its output. Raises OSError, with LSF's own words, if it fails."""
        done = commands.run(command, PATIENCE_S, text=True, errors="replace", **self.options)
        if done.returncode:
            raise OSError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()[-300:]}")
        return str(done.stdout)

    def host(self) -> dict[str, str]:
        """Return this host's row of `bhosts`, with LSF's name for it. Raises OSError."""
        with contextlib.suppress(ValueError, IndexError):
            return rows(self.run("bhosts", "-w", os.uname().nodename), "HOST_NAME")[0]
        raise OSError("bhosts does not list this host")

    def queue_of(self, allocation: Allocation, host: str) -> Optional[str]:
        """Return the job's queue, or None unless LSF has it as that user's, and as started on `host`. Raises OSError.

        A job's id is only its user's word, so this comes before any change to a job.
        """
        if not re.fullmatch(r"[1-9]\d{0,11}(\[\d{1,12}\])?", allocation.job_id, re.A):
            return None
        # JOBID, USER, STAT, QUEUE, FROM_HOST and EXEC_HOST. The id of a whole array would give several rows.
        listed = re.findall(r"^\d+ +(\S+) +(\w+) +(\S+) +\S+ +(\S+)", self.run("bjobs", "-w", allocation.job_id), re.M)
        if len(listed) != 1:
            return None
        user, state, queue, hosts = listed[0]
        first_host = hosts.partition(":")[0].rpartition("*")[2]
        with contextlib.suppress(KeyError):
            if (pwd.getpwnam(user).pw_uid, first_host) == (allocation.uid, host) and state in ("RUN", "SSUSP", "USUSP"):
                return str(queue)
        return None


def _names(account: pwd.struct_passwd) -> set[str]:
    """Return the account's name and those of its groups."""
    names = {account.pw_name}
    for gid in os.getgrouplist(account.pw_name, account.pw_gid):
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(gid).gr_name)
    return names
