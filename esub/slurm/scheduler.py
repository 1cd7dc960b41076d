"""Implements the submit side's interface for Slurm."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Optional, Union

from esub.request import Submitter
from esub.scheduler.attempts import Attempt
from esub.scheduler.client import Client, NodeGroup, WholeNodes
from esub.scheduler.interface import Scheduler
from esub.scheduler.messages import Job, Preview, Submission, Update, read_whole_script
from esub.scheduler.queue import Queue
from esub.settings import Settings
from esub.signature.variables import EXPORTS
from esub.slurm import attempts, checkup, cluster, placement
from esub.slurm.cli_filter import HINT, SlurmPreview
from esub.slurm.client import SlurmClient, ask_for_nodes
from esub.slurm.job_submit import SETS_TEXT, SlurmSubmission
from esub.slurm.memory_limits import SlurmMemoryLimits
from esub.slurm.queue import SlurmQueue, ask_authority
from esub.slurm.syntax.command_line import read_command_line
from esub.slurm.updates import read_update
from jobcore.errors import InputError
from jobcore.findings import Finding
from jobcore.resources import Notation, Resources, number
from jobcore.schedulers import slurm_commands
from jobcore.schedulers.traits import SLURM
from jobcore.service.wire import Message
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.units import ceil_div

# For each hook that a site may have already: jobfit's part of it, and each function with the call that ends it.
_CALLS = {
    "job_submit.lua": (
        "jobfit_job_submit.lua",
        {
            "slurm_job_submit": "jobfit.submit(job_desc, part_list)",
            "slurm_job_modify": "jobfit.modify(job_desc, job_rec, modify_uid)",
        },
    ),
    "cli_filter.lua": ("jobfit_cli_filter.lua", {"slurm_cli_pre_submit": "jobfit.pre_submit(options)"}),
}
_MAX_SOCKET_PATH = 107
_MEMORY_OPTIONS = {"cpus": "--mem-per-cpu", "gpus": "--mem-per-gpu"}


class Slurm(Scheduler):
    operations = (SLURM.name, "slurm-hint", "slurm-update")
    spellings, settable = placement.SPELLINGS, frozenset(placement.FIELDS)
    folds_case = True
    memory_limits = SlurmMemoryLimits()
    hook_files = (
        "jobfit-task-prolog",
        "jobfit-task-epilog",
        "jobfit-health-check",
        "jobfit-epilog-slurmctld",
        "jobfit_client.lua",
        "jobfit_job_submit.lua",
        "jobfit_cli_filter.lua",
        "job_submit.lua",
        "cli_filter.lua",
    )
    shared_hook_files = tuple(_CALLS)

    def read(self, message: Message, settings: Settings, user: str) -> Union[Job, Preview, Update]:
        if message["op"] == "slurm-hint":
            return SlurmPreview(message, settings)
        if message["op"] == "slurm-update":
            return read_update(message, settings.site)
        return SlurmSubmission(message, settings.site)

    def read_command_line(
        self, words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
    ) -> Submission:
        line = read_command_line([os.path.basename(words[0]), *words[1:]], environment, read_stdin, _read_whole)
        directory = os.path.abspath(line.components[0].get("work_dir", ".") if line.components else ".")
        flags = "terminal,deadline:" if line.has_deadline else "terminal:"
        common = {"op": SLURM.name, SETS_TEXT: "1", f"env.{HINT}": flags}
        if line.script is not None:
            common.update({f"argument.{n}": value for n, value in enumerate(line.arguments, 1)}, script=line.script)
            common.update({f"env.{EXPORTS}": line.exports} if "=" in line.exports else {})
        messages = tuple(
            {**common, **{f"job.{name}": value for name, value in fields.items()}, "job.work_dir": directory}
            for fields in line.components
        )
        return Submission(messages, line.arguments, line.script, directory, line.unreadable)

    def controller_account(self, site: Site) -> Optional[str]:
        return site.slurm.user

    def ask_cluster(self, site: Site) -> Optional[Cluster]:
        return cluster.ask_cluster(site)

    def apply_cluster(self, site: Site, cluster: Cluster) -> Site:
        return replace(site, slurm=replace(site.slurm, config=cluster.slurm_config))

    def known_qos(self, site: Site) -> Optional[tuple[str, ...]]:
        return cluster.ask_qos_names(site)

    def is_here(self, site: Site) -> bool:
        return bool(slurm_commands.find(site, "squeue"))

    def queue(self, site: Site) -> Queue:
        return SlurmQueue(site)

    def client(self, site: Site, options: Sequence[str] = ()) -> Client:
        return SlurmClient(site, options)

    def attempts(self, site: Site, job_id: str) -> list[Attempt]:
        return attempts.ask(site, job_id)

    def recent_jobs(self, site: Site, user: Submitter) -> list[Attempt]:
        return attempts.queued(site, f"--user={user.uid}")

    def is_administrator(self, site: Site, user: Submitter) -> bool:
        authority = ask_authority(user.uid, lambda *words: slurm_commands.query(site, "scontrol", *words) or "")
        return user.uid in authority.administrators

    def spell_request(self, site: Site, asked: Resources, wanted: Resources, notation: Notation) -> list[str]:
        words, basis = [], notation.reservation
        if wanted.cpus != asked.cpus and (cpus := number(wanted.cpus)):
            words.append(f"--cpus-per-task={ceil_div(cpus, notation.cpu_step)}")
        if mib := wanted.memory_mib:
            words.append(f"{_MEMORY_OPTIONS.get(basis.per, '--mem')}={basis.each(mib, wanted)}M")
        if wanted.walltime_s != asked.walltime_s and (seconds := number(wanted.walltime_s)):
            words.append("--time={}:{:02d}:00".format(*divmod(ceil_div(seconds, 60), 60)))
        return words

    def ask_for_nodes(self, groups: Sequence[NodeGroup], site: Site) -> WholeNodes:
        return ask_for_nodes(groups)

    def checkup(self, site: Site, places: Places) -> Iterable[Finding]:
        return [*checkup.check_slurm(site), *checkup.check_limits_service(site, places)]

    def check_install(self, places: Places) -> None:
        if len(os.fsencode(places.submit_socket)) > _MAX_SOCKET_PATH:
            raise InputError(
                f"{places.submit_socket}: too long for Lua to reach; set a shorter directories.run in site.yaml"
            )

    def install_steps(self, directory: Path, kept: Sequence[str]) -> list[str]:
        steps = [""]
        for name in kept:
            piece, calls = _CALLS[name]
            steps += [
                f"Your {directory / name} is kept. Add at its top:",
                f'    local loaded, jobfit = pcall(dofile, "{directory / piece}")',
            ]
            for function, call in calls.items():
                steps += [f"and end {function} with:", f"    return loaded and {call} or slurm.SUCCESS"]
        return [
            *steps,
            "job_submit.lua and cli_filter.lua belong beside slurm.conf, and need lua-socket and lua-posix.",
            "Add to slurm.conf, and restart slurmctld and slurmd:",
            "    JobSubmitPlugins=lua",
            "    CliFilterPlugins=lua",
            f"    TaskProlog={directory / 'jobfit-task-prolog'}",
            f"    TaskEpilog={directory / 'jobfit-task-epilog'}",
            f"    HealthCheckProgram={directory / 'jobfit-health-check'}",
            "    HealthCheckInterval=60",
            f"    EpilogSlurmctld={directory / 'jobfit-epilog-slurmctld'}",
        ]


def _read_whole(path: str) -> Optional[str]:
    try:
        with open(path, "rb") as file:
            return read_whole_script(file, path)
    except OSError:
        return None


SCHEDULER = Slurm()
