"""Checks how jobfit is set up in the LSF cluster on this machine, if there is one."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping

from jobcore.commands import output_of
from jobcore.findings import Finding, note, ok, problem
from jobcore.schedulers import lsf_configuration
from jobcore.schedulers.lsf_listings import entries
from jobcore.site.cluster import LsfConfig
from jobcore.site.model import LsfSite, Site

_UNTRIED_ON_IBM = (
    "memory_limit: strip removes -M (bjobs -l shows no MEMLIMIT)",
    "several -R, and -M with a unit, are read right (compare `jobfit explain` with `jobfit why`)",
    "a changed -n takes effect",
    "a script on stdin gets a signature with its program's name",
    "the JOB_STARTER line measures a compound command whole",
    "`jobfit why --json` names LSF's own cgroup for the job",
    "bsub prints no warning about LSB_SUB_JOB_DESCRIPTION (else set lsf.job_description: false)",
    "-gpu and -app reach the esub (`jobfit why` shows the GPUs), and `set` can write them",
    "a bmod above the policy's limits is refused",
    "`jobfit explain` keeps a job within MEMLIMIT, TASKLIMIT, JOB_SIZE_LIST and RESRSV_LIMIT",
    "a held job's run limit is raised, and one that is sent back starts with its own request",
    "a host whose ELIM has stopped still takes jobs",
    "mpirun in a job with fewer slots starts as many ranks as the job asked for",
)


def starter_line(starter: str = "jobstarter") -> str:
    """Return the value of JOB_STARTER for the starter at this path."""
    return f'eval "$({starter} --attach $$ --exports)"; %USRCMD'


def check_lsf(site: Site) -> Iterator[Finding]:
    """Check this machine's LSF cluster. Yields nothing if `bsub` is not on PATH."""
    if not shutil.which("bsub"):
        return
    try:
        conf, config = lsf_configuration.read_conf(), lsf_configuration.read_config()
    except OSError as error:
        yield problem(f"LSF's settings cannot be read: {error}", lsf_configuration.NO_PROFILE)
        return
    yield from check_section(site, config)
    yield from check_hooks(conf, output_of("bqueues", "-l") or "")
    yield from check_applications(output_of("bapp", "-l") or "")
    esub = lsf_configuration.server_directory(conf) / "esub.jobfit"
    if not os.access(esub, os.X_OK):
        yield problem(f"{esub} is missing", f"Run: jobfit install lsf {esub.parent}")
    if config.ibm:
        for behaviour in _UNTRIED_ON_IBM:
            yield note(f"not yet tried on IBM LSF: {behaviour}", "Check it with a held job in a test queue")


def check_applications(profiles: str) -> Iterator[Finding]:
    """Note each application profile whose own JOB_STARTER takes the place of the queue's.

    `profiles` is the output of `bapp -l`.
    """
    for name, text in entries(profiles, "APPLICATION NAME"):
        if re.search(r"^JOB_STARTER:(?!.*jobstarter)", text, re.M):
            yield note(
                f"application profile {name} has a JOB_STARTER of its own, so its jobs are not measured",
                f"In lsb.applications, put it after jobfit's part of: {starter_line()}",
            )


def check_section(site: Site, config: LsfConfig) -> Iterator[Finding]:
    """Say how LSF reads a request, and note where site.yaml states something else."""
    configured = lsf_configuration.with_config(site, config).lsf
    for key in ("unit", "reserve_per", "limit_per"):
        stated, truth = getattr(site.lsf, key), getattr(configured, key)
        if stated in (truth, getattr(LsfSite(), key)):
            yield ok(f"lsf.{key} is {truth}")
        else:
            yield note(f"site.yaml has lsf.{key}: {stated}, but LSF has {truth}, which counts", "Remove that key")


def check_hooks(conf: Mapping[str, str], queues: str) -> Iterator[Finding]:
    """Check that lsf.conf (`conf`) and each queue in the output of `bqueues -l` call jobfit."""
    if "jobfit" not in conf.get("LSB_ESUB_METHOD", "").split():
        yield problem("the esub is not mandatory", "Add jobfit to LSB_ESUB_METHOD in lsf.conf")
    elif later := conf["LSB_ESUB_METHOD"].partition("jobfit")[2].split():
        yield note(
            f"esub.{later[0]} runs after jobfit's, so a job whose -R or -M it sets gets no learned value",
            "Name jobfit last in LSB_ESUB_METHOD",
        )
    if not lsf_configuration.is_enabled(conf, "LSB_SUB_COMMANDNAME"):
        yield problem("the esub cannot see commands, so nothing is learned", "Add LSB_SUB_COMMANDNAME=Y to lsf.conf")
    if conf.get("LSB_PACK_MESUB", "").upper().startswith("N"):
        yield note("job packs bypass the esub", "Remove LSB_PACK_MESUB=N from lsf.conf")
    for name, text in entries(queues, "QUEUE"):
        if not re.search(r"JOB_STARTER:.*jobstarter", text):
            yield note(f"queue {name} has no jobfit starter, so its jobs are not measured", "Add its JOB_STARTER line")
        elif not re.search(r"JOB_STARTER:.*jobstarter.* --attach", text):
            yield problem(
                f"queue {name} measures only the first command of a compound one, so its jobs can get too little",
                f"End its JOB_STARTER line in: {starter_line()}",
            )
        elif not re.search(r"JOB_STARTER:.*--exports", text):
            yield note(
                f"queue {name} cannot show a job the slots that it asked for, so its jobs keep their CPUs",
                f"End its JOB_STARTER line in: {starter_line()}",
            )
