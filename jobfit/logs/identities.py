"""Tells what kind of job a past one was, from as much as its log shows: a command, a workflow's step or a name."""

from __future__ import annotations

import functools
import re

from esub.request import Request, Work
from esub.signature import digests, engines, imported
from esub.signature.findings import PILOT
from esub.signature.identify import Identity, plain_label, variant_of
from esub.signature.recent import RecentIdentities
from jobcore import codec

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)  # a workflow's run gives it to all its jobs
# The names that portals and pilots give their jobs. The hooks would find the server or the worker in the script.
_SESSION = re.compile(
    r"jupyter|rstudio|rserver|code[-_]?server|vscode|(?<![a-z])(?:vnc|ood|tunnel|desktop|salloc|parsl)(?![a-z])|interactive"
    r"|sys/dashboard|ondemand|dask[-_ ]?worker|ipengine|glidein|^hq-",
    re.I,
)
_SCRIPTS = ("sh", "bash", "slurm", "sbatch", "sl", "job", "py", "R")
_ZEROS = str.maketrans("123456789", "0" * 9)
_KINDS = 1 << 14  # that are remembered; a large site runs some thousands at a time
_RECENT = RecentIdentities(_KINDS)
_UNKNOWN = Identity(imported.of_kind(""), "unknown", unlearnable="the log does not say what it ran")


def of_work(work: Work, owner: str = "") -> Identity:
    """Return the identity that the hooks would give a command if they could read no file. A sweep is read once."""
    return _RECENT.identify(work, lambda path: None, None, owner)


def by_command(request: Request, user: str = "") -> Identity:
    """Return the identity of a job whose command is in the log."""
    identity = of_work(request.work, user)
    return codec.changed(identity, digest=imported.of_command(identity), inputs=())


@functools.lru_cache(maxsize=4096)
def by_step(name: str) -> Identity:
    """Return the identity of a Nextflow task, from the name of its step."""
    step = name.replace(":", "_")
    digest, label, family = imported.of_step(step), plain_label(f"nextflow {step}"), imported.family_of_step(name)
    return Identity(digest, label, ("nextflow",), step=step, family=family, portable=digest, in_workflow=True)


def by_rule(rule: str, directory: str, wildcards: str) -> Identity:
    """Return the identity of a Snakemake job, from its rule."""
    return Identity(
        imported.of_rule(rule, directory),
        plain_label(f"snakemake {rule}"),
        ("snakemake",),
        family=digests.family_of_step("snakemake", f"{rule} Snakefile"),
        variant=variant_of([wildcards] if wildcards.strip("{}") else []),
        in_workflow=True,
    )


def by_name(name: str, directory: str) -> Identity:
    """Return the identity of a job of which only the name and directory are known.

    The name is stored only if it is a script's, as Slurm's default name is.
    """
    if name.startswith("nf-") and (step := engines.workflow_step("NEXTFLOW", name, directory)):
        return by_step(step.name)
    identity = _by_form(name[:256].translate(_ZEROS), directory)
    if name.rpartition(".")[2] in _SCRIPTS and not identity.unlearnable:
        return codec.changed(identity, label=plain_label(name), programs=(name,))
    return identity


@functools.lru_cache(maxsize=4 * _KINDS)
def _by_form(name: str, directory: str) -> Identity:
    """Return the identity for a name whose digits are all 0, since a digest masks them anyway."""
    digest = None if _UUID.search(name) else imported.of_name(name, directory)
    if digest is None:
        return _UNKNOWN
    if _SESSION.search(name):
        return codec.changed(_UNKNOWN, digest=digest, label="a session or a pilot", unlearnable=PILOT)
    return codec.changed(_UNKNOWN, digest=digest, label="a named job", unlearnable=None)
