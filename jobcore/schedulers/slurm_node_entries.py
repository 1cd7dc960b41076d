"""The entries that a job's node writes into its AdminComment."""

from __future__ import annotations

import json
import re

from jobcore.schedulers.slurm_admin_comment import _as_object, _entry

CREDIT = "jobfit-credit"  # LIMIT:OWN in minutes: while the job's time limit is LIMIT, it stands for OWN
SENT_BACK = "jobfit-sent-back"  # how often the job had been restarted when its node set out to requeue it


def with_entry(comment: str, name: str, value: str) -> str:
    """Return the comment with this one entry added or changed."""
    members = _as_object(comment)
    if members is not None:
        return json.dumps({**members, name: value})
    return " ".join([*(word for word in comment.split() if not word.startswith(f"{name}=")), f"{name}={value}"])


def without_credit(comment: str, minutes: int) -> int:
    """Return a job's time limit without what its nodes have added. A limit that was set since then has no credit."""
    found = re.fullmatch(rf"{minutes}:(\d{{1,10}})", _entry(comment, CREDIT), re.A)
    return int(found[1]) if found else minutes


def was_sent_back(comment: str, restarts: int) -> bool:
    """Return whether a node has requeued the job for it to have its own request."""
    found = _entry(comment, SENT_BACK)
    return bool(re.fullmatch(r"\d{1,10}", found, re.A)) and restarts > int(found)
