"""LSF behind the submit side's interface."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from esub.lsf import adapter, configuration, defaults, placement
from esub.lsf.hook import OWN_VARIABLES
from esub.lsf.small_hosts import least_host_mib
from esub.lsf.syntax.env_list import with_variables
from esub.lsf.syntax.parm import COMMAND, RES_REQ, RESET, Value, format_parm, parse_parm
from esub.lsf.syntax.resreq import with_least_host
from esub.request import Submitter
from esub.scheduler.hook_call import HookCall, HookReply, Submission, SubmitResult, read_file
from esub.scheduler.registry import Scheduler
from esub.signature.identify import Identity
from jobcore import tag
from jobcore.findings import Finding
from jobcore.notation import MemoryBasis, Notation
from jobcore.resources import Resources
from jobcore.schedulers.traits import LSF
from jobcore.service.wire import Message, prefixed
from jobcore.site.cluster import Cluster
from jobcore.site.model import Site
from jobcore.site.paths import Places

if TYPE_CHECKING:
    from esub.scheduler.attempts import Attempt
    from esub.scheduler.client import Client
    from esub.scheduler.queue import Queue
    from esub.scheduler.whole_nodes import NodeGroup, WholeNodes

COMMENT = "jobfit="  # in a job's description, before the id of its decision


class Lsf(Scheduler):
    """What runs commands is imported where it is used, since an esub that decides alone has no time for it."""

    operations = (LSF.name,)
    variables = OWN_VARIABLES
    spellings, settable = placement.SPELLINGS, frozenset(placement.NAMES)
    hook_files = ("esub.jobfit", "jobstarter")

    def answer(self, call: HookCall) -> HookReply:
        message, site = call.message, call.settings.site
        parm = parse_parm(message.get("parm", ""))
        if adapter.is_update(parm) and call.settings.policy.minds_updates:
            return _answer_bmod(call, parm)
        if not parm or not adapter.is_submission(parm):
            return HookReply({})
        job = adapter.read_job(parm, site, message.get("cwd", ""), prefixed(message, "env."))
        identity = call.identify(job.request.work)
        job = _as_lsf_will_make_it(job, call, identity)
        result = call.process(job.request, identity)
        changes = _changes(job, result, call, identity)
        if result.environment.get(tag.VARIABLE) and site.lsf.job_description and adapter.DESCRIPTION not in job.parm:
            changes[adapter.DESCRIPTION] = COMMENT + result.record.id
        if (listed := job.parm.get(adapter.ENV_VARS)) and (
            full := with_variables(listed, result.environment)
        ) != listed:
            changes[adapter.ENV_VARS] = full
        fields = {"modify": format_parm(changes), "environment": format_parm(result.environment)}
        return HookReply(fields, job.request, result, terminal="terminal" in message)

    def read_command_line(
        self, words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
    ) -> Submission:
        """Words that do not start with bsub are the command of a job that asks for nothing."""
        from esub.lsf.syntax.bsub import read_bsub

        message = {"op": LSF.name, "terminal": "1", "cwd": os.getcwd()}
        if os.path.basename(words[0]) not in LSF.commands:
            return Submission(({**message, "parm": format_parm({COMMAND: shlex.join(words)})},), tuple(words))
        bsub = read_bsub(words[1:], read_stdin, read_file, configuration.as_configured(site).lsf.parses_scripts)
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
        from esub.lsf.cluster.asking import ask_cluster

        return ask_cluster()

    def apply_cluster(self, site: Site, cluster: Cluster) -> Site:
        return configuration.with_config(site, cluster.lsf_config) if cluster.lsf_config else site

    def is_here(self, site: Site) -> bool:
        return bool(shutil.which("bjobs"))

    def queue(self, site: Site) -> Queue:
        from esub.lsf.queue import LsfQueue

        return LsfQueue(configuration.as_configured(site))

    def client(self, site: Site, options: Sequence[str] = ()) -> Client:
        from esub.lsf.client import LsfClient

        return LsfClient(configuration.as_configured(site), options)

    def attempts(self, site: Site, job_id: str) -> list[Attempt]:
        from esub.lsf import attempts

        return attempts.ask(configuration.as_configured(site), job_id)

    def recent_jobs(self, site: Site, user: Submitter) -> list[Attempt]:
        from esub.lsf import attempts

        return attempts.listed(configuration.as_configured(site), "-u", user.name, fine="job found")

    def is_administrator(self, site: Site, user: Submitter) -> bool:
        return not configuration.administrators().isdisjoint([user.name, *user.groups])

    def spell_request(self, site: Site, asked: Resources, wanted: Resources, notation: Notation) -> list[str]:
        from esub.lsf.client import spell_request

        return spell_request(configuration.as_configured(site), asked, wanted, notation)

    def ask_for_nodes(self, groups: Sequence[NodeGroup], site: Site) -> WholeNodes:
        from esub.lsf.syntax import whole_nodes

        return whole_nodes.request(groups, configuration.as_configured(site).lsf)

    def checkup(self, site: Site, places: Places) -> Iterable[Finding]:
        from esub.lsf.checkup import check_lsf

        return check_lsf(site)

    def unit_settings(self) -> str:
        from esub.lsf.units import drop_in

        return drop_in()

    def install_steps(self, directory: Path, kept: Sequence[str]) -> list[str]:
        return [
            "",
            f"Link {directory / 'esub.jobfit'} into $LSF_SERVERDIR, unless it is there. Then add to lsf.conf:",
            '    LSB_ESUB_METHOD="jobfit"',
            "    LSB_SUB_COMMANDNAME=Y",
            "Add to each queue in lsb.queues, and run `badmin reconfig`:",
            f"    JOB_STARTER = {shlex.quote(str(directory / 'jobstarter'))} --attach $$; %USRCMD",
        ]


def _as_lsf_will_make_it(job: adapter.LsfJob, call: HookCall, identity: Identity) -> adapter.LsfJob:
    """Return the job with its queue's defaults, or with the reason why those and its limits are not known."""
    site, request = call.settings.site, job.request
    cluster = site.cluster(LSF.name)
    if cluster is None and "env.LSF_ENVDIR" in call.message:
        reason = request.keeps_request or "jobfit finds no LSF command, and so cannot read LSF's limits"
        return replace(job, request=replace(request, keeps_request=reason))
    if cluster is None or not cluster.gives_defaults:
        return job
    place = call.place(request, identity).placement
    return defaults.with_defaults(job, place, call.actions_for(request, identity), site, cluster)


def _changes(job: adapter.LsfJob, result: SubmitResult, call: HookCall, identity: Identity) -> dict[str, Value]:
    """Return what the modify file is to say of the job's amounts and its place."""
    site, moves = call.settings.site, result.outcome.moves
    changes = adapter.modifications(job, result.outcome.granted)
    if result.placed is None:
        return changes
    requirement = "" if changes.get(RES_REQ) is RESET else str(changes.get(RES_REQ, job.resreq.text))
    cluster, actions = site.cluster(LSF.name), partial(call.actions_for, job.request, identity)
    if cluster and not cluster.unread and (mib := least_host_mib(job.request, result.record, cluster, actions)):
        requirement = changes[RES_REQ] = with_least_host(requirement, mib, job.resreq.unit_mib).replace('"', "'")
    if moves:
        # In its new queue the job keeps the defaults by which it was sized.
        implied = {name: job.parm[name] if name == RES_REQ else int(job.parm[name]) for name in job.implied}
        moved = placement.modifications(job.request, result.placed, moves, requirement, ibm=site.lsf.ibm)
        return {**implied, **changes, **moved}
    return changes


def _answer_bmod(call: HookCall, parm: Mapping[str, str]) -> HookReply:
    """The esub is first asked to look the job up. LSF lets only its admins change another user's job."""
    from esub.lsf import updates

    shown, job = call.message.get("job"), parm.get(COMMAND, "")
    if shown is None and "shows_jobs" in call.message and re.fullmatch(r"[1-9]\d*(\[[\d,:-]+\])?", job, re.A):
        return HookReply({"show": job})
    if shown and updates.owner_of(shown) not in (None, call.user):
        return HookReply({})
    return HookReply({}, verdict=call.judge(updates.read_update(parm, shown or "", call.settings.site)))


SCHEDULER = Lsf()
