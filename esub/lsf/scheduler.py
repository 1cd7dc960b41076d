"""Implements the submit side's interface for LSF."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Optional, Union

from esub.lsf import placement
from esub.lsf.hook import OWN_VARIABLES
from esub.lsf.submission import read_message
from esub.lsf.syntax.parm import COMMAND, format_parm, parse_parm
from esub.request import Submitter
from esub.scheduler.interface import Scheduler
from esub.scheduler.messages import Job, Submission, Update, read_file
from esub.settings import Settings
from jobcore.findings import Finding
from jobcore.resources import MemoryBasis, Notation, Resources
from jobcore.schedulers import lsf_configuration
from jobcore.schedulers.traits import LSF
from jobcore.service.wire import Message
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.site.paths import Places

if TYPE_CHECKING:
    from esub.scheduler.attempts import Attempt
    from esub.scheduler.client import Client, NodeGroup, WholeNodes
    from esub.scheduler.queue import Queue


class Lsf(Scheduler):
    """LSF. Modules that run commands are imported on use, since an esub that decides alone has no time for them."""

    operations = (LSF.name,)
    variables = OWN_VARIABLES
    spellings, settable = placement.SPELLINGS, frozenset(placement.NAMES)
    hook_files = ("esub.jobfit", "jobstarter", "elim.jobfit")

    def read(self, message: Message, settings: Settings, user: str) -> Union[Job, Update, Message]:
        return read_message(message, settings, user)

    def read_command_line(
        self, words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
    ) -> Submission:
        """Read a bsub. Words that do not start with bsub are the command of a job that asks for nothing."""
        from esub.lsf.syntax.bsub import read_bsub

        message = {"op": LSF.name, "terminal": "1", "cwd": os.getcwd()}
        if os.path.basename(words[0]) not in LSF.commands:
            return Submission(({**message, "parm": format_parm({COMMAND: shlex.join(words)})},), tuple(words))
        bsub = read_bsub(words[1:], read_stdin, read_file, lsf_configuration.as_configured(site).lsf.parses_scripts)
        return Submission(
            messages=() if bsub.unreadable else ({**message, "parm": format_parm(bsub.parm)},),
            argv=bsub.argv,
            script=bsub.script,
            directory=str(bsub.parm.get("LSB_SUB3_CWD", "")) or None,
            unreadable=bsub.unreadable,
        )

    def read_reply(self, reply: Message) -> tuple[dict[str, str], dict[str, str]]:
        lines = (line.partition("=") for line in reply.get("environment", "").split("\n") if line)
        return parse_parm(reply.get("modify", "")), {name: quoted[1:-1] for name, _, quoted in lines}

    def limit_basis(self, site: Site) -> Optional[MemoryBasis]:
        return MemoryBasis("cpus" if site.lsf.limit_per == "task" else site.lsf.limit_per)

    def ask_cluster(self, site: Site) -> Optional[Cluster]:
        from esub.lsf.cluster import ask_cluster

        return ask_cluster()

    def apply_cluster(self, site: Site, cluster: Cluster) -> Site:
        return lsf_configuration.with_config(site, cluster.lsf_config) if cluster.lsf_config else site

    def is_here(self, site: Site) -> bool:
        return bool(shutil.which("bjobs"))

    def queue(self, site: Site) -> Queue:
        from esub.lsf.queue import LsfQueue

        return LsfQueue(lsf_configuration.as_configured(site))

    def client(self, site: Site, options: Sequence[str] = ()) -> Client:
        from esub.lsf.client import LsfClient

        return LsfClient(lsf_configuration.as_configured(site), options)

    def attempts(self, site: Site, job_id: str) -> list[Attempt]:
        from esub.lsf import attempts

        return attempts.ask(lsf_configuration.as_configured(site), job_id)

    def recent_jobs(self, site: Site, user: Submitter) -> list[Attempt]:
        from esub.lsf import attempts

        return attempts.listed(lsf_configuration.as_configured(site), "-u", user.name, fine="job found")

    def is_administrator(self, site: Site, user: Submitter) -> bool:
        return not lsf_configuration.administrators().isdisjoint([user.name, *user.groups])

    def spell_request(self, site: Site, asked: Resources, wanted: Resources, notation: Notation) -> list[str]:
        from esub.lsf.client import spell_request

        return spell_request(lsf_configuration.as_configured(site), asked, wanted, notation)

    def ask_for_nodes(self, groups: Sequence[NodeGroup], site: Site) -> WholeNodes:
        from esub.lsf.client import ask_for_nodes

        return ask_for_nodes(groups, lsf_configuration.as_configured(site).lsf)

    def checkup(self, site: Site, places: Places) -> Iterable[Finding]:
        from esub.lsf.checkup import check_lsf

        return check_lsf(site)

    def unit_settings(self) -> str:
        from esub.lsf.units import drop_in

        return drop_in()

    def install_steps(self, directory: Path, kept: Sequence[str]) -> list[str]:
        from esub.lsf.checkup import starter_line

        index = lsf_configuration.CLOSING_INDEX
        return [
            "",
            f"Link {directory / 'esub.jobfit'} into $LSF_SERVERDIR, unless it is there. Then add to lsf.conf:",
            '    LSB_ESUB_METHOD="jobfit"',
            "    LSB_SUB_COMMANDNAME=Y",
            "    LSB_MOD_ALL_JOBS=Y",
            f"Link {directory / 'elim.jobfit'} into $LSF_SERVERDIR too (on Volclava, as elim), and add its load index:",
            f"    lsf.shared, under Resource:          {index} Numeric 15 Y (jobfit has closed this host)",
            f"    lsf.cluster.NAME, under ResourceMap: {index} [default]",
            f"    lsb.hosts, under Host:               a column {index}, with 0.5/ for each host",
            "Add the jobfit account to ClusterAdmins, and run: lsadmin reconfig && badmin mbdrestart",
            "Add to each queue in lsb.queues, and run `badmin reconfig`:",
            f"    JOB_STARTER = {starter_line(shlex.quote(str(directory / 'jobstarter')))}",
        ]


SCHEDULER = Lsf()
