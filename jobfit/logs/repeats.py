"""Takes each job once from logs that overlap, or in which a resumed workflow lists it again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Optional

from jobfit.logs.log import Log
from jobfit.logs.past_job import PastJob

REPEATED = "listed more than once"
_OWN_IDS = ("sacct", "lsb.acct", "bjobs", "nextflow")  # formats whose ids are a scheduler's


def distinct_jobs(logs: Iterable[Log]) -> Iterator[PastJob]:
    """The jobs of all the logs in turn. A repeat counts among its log's skipped rows."""
    seen: set[int] = set()
    for log in logs:
        alike = []  # rows of one file with no scheduler's id may be alike by chance, and so count only against the next
        for job in log:
            by_id = _key_by_id(job, log.format)
            key = _key_by_figures(job, log.format) if by_id is None else by_id
            if key in seen:
                log.jobs -= 1
                log.skipped[REPEATED] += 1
                continue
            if by_id is not None:
                seen.add(by_id)
            elif key is not None:
                alike.append(key)
            yield job
        seen.update(alike)


def _own_id(job: PastJob, kind: Optional[str]) -> str:
    """Empty for a row's number. Nextflow too numbers its tasks afresh in each run."""
    is_number = job.job_id.startswith("line-") or (kind == "nextflow" and job.job_id == job.log_id)
    return "" if is_number else job.job_id


def _key_by_id(job: PastJob, kind: Optional[str]) -> Optional[int]:
    """Ids come round again and a requeued job keeps its own, so an id counts only together with the start."""
    if kind not in _OWN_IDS or not _own_id(job, kind):
        return None
    return hash((job.job_id, job.user, (job.elapsed_s, job.peak_mib) if job.started is None else job.started))


def _key_by_figures(job: PastJob, kind: Optional[str]) -> Optional[int]:
    if not _own_id(job, kind) and job.started is None:
        return None
    figures = (job.submitted, job.started, job.elapsed_s, job.request.resources, job.peak_mib)
    return hash((_own_id(job, kind), job.user, job.identity.digest, figures))
