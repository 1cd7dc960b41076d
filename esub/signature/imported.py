"""Makes the rougher signatures under which imported runs are kept.

Accounting shows no script's text, so it cannot give a job's own signature. It gives a command line, a workflow's
step, or only a name. A submission with too few runs of its own is looked up under each of these in turn.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Optional

from esub.request import Work
from esub.signature import digests, engines
from esub.signature.arguments import mask_place
from esub.signature.digests import digest
from esub.signature.identify import Identity, identify

_SALT = "kin"  # part of stored signatures
_GENERIC_NAMES = frozenset({"", "wrap", "sbatch", "bash", "sh", "interactive", "stdin", "submitit", "allocation"})


def sign(text: str, key: Optional[bytes]) -> str:
    """Return the signature for a digest. It is keyed, so that a stored one does not give away its command."""
    return hashlib.blake2b(text.encode(), key=key or b"", person=b"jobfit.signature", digest_size=8).hexdigest()


def without_files(work: Work) -> Identity:
    """Return the identity that a log could give the job, which has its command line and none of its scripts."""
    return identify(work, lambda path: None)


def of_step(step: str) -> str:
    """Return the digest for a workflow's step."""
    return digest(_SALT, "step", step)


def family_of_step(process: str) -> str:
    """Return the family of a Nextflow process such as `RNA:QC:SAMTOOLS_INDEX`: that of its module, in any workflow."""
    return digests.family_of_step("nextflow", engines.nextflow_module(process))


def of_command(identity: Identity) -> str:
    """Return the digest for a command line, from an identity that was worked out with no file read."""
    return of_step(identity.step) if identity.step else digest(_SALT, "command", identity.digest)


def of_kind(kind: str, directory: str = "") -> str:
    """Return the digest for a kind of job that a log or a user names outright."""
    return digest(_SALT, "name", kind, mask_place(directory) if directory.startswith("/") else directory)


def of_rule(rule: str, directory: str) -> str:
    """Return the digest for a Snakemake rule that a log names."""
    return of_kind(f"snakemake {rule}", directory)


def of_name(name: str, directory: str = "") -> Optional[str]:
    """Return the digest for a job's name, or None if the name says nothing."""
    return None if name in _GENERIC_NAMES else of_kind(mask_place(name), directory)


def of_submission(work: Work, identity: Identity, own_name: Optional[str]) -> Iterator[str]:
    """Yield the digests under which imported runs of this job may lie, the most telling first."""
    if own_name:
        yield of_kind(own_name)
        return
    logged = without_files(work) if identity.read_files and not identity.step else identity
    yield of_command(logged)
    step = engines.workflow_step(work.text or "", work.name, work.cwd) if identity.in_workflow else None
    if step and step.engine == "snakemake":
        yield from (of_rule(step.name, directory) for directory in (work.cwd, ""))
    if not identity.step:
        yield from (digest(_SALT, "command", former) for former in logged.former_digests)
        yield from filter(None, (of_name(work.name[:256], directory) for directory in (work.cwd, "")))
