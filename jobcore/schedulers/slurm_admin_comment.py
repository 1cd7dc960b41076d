"""jobfit's entries in a Slurm job's AdminComment, which no user can write and every node can ask for.

They are words, `name=value`, after whatever else is there. In a comment that is a JSON object they are members.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Optional

from jobcore.tag import Keeping, OwnMemory

DECISION, OWN_MINUTES, OWN_MEMORY = "jobfit", "jobfit-minutes", "jobfit-memory"
WHOLE_MIB = {"host": "jobfit-mib-Node", "cpus": "jobfit-mib-CPU"}  # of a job whose attempts have their own memory
OWN = "jobfit-own"  # the job's JOBFIT_OWN, for an srun from outside it
CREDIT = "jobfit-credit"  # LIMIT:OWN in minutes: while the job's time limit is LIMIT, it stands for OWN
SENT_BACK = "jobfit-sent-back"  # how often the job had been restarted when its node set out to requeue it
_NAMES = (DECISION, OWN_MINUTES, OWN_MEMORY, OWN, CREDIT, SENT_BACK, *WHOLE_MIB.values())
_OWN_MEMORY = re.compile(r"(\d{1,12}):(host|cpus|gpus):(\d{1,9}):(\d{1,9}):(raise|exact|watch)(?::(\d{1,9}))?", re.A)


def _as_object(comment: str) -> Optional[dict[str, Any]]:
    try:
        members: Optional[dict[str, Any]] = json.loads(comment) if comment.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return members


def with_entries(comment: str, entries: Mapping[str, str]) -> str:
    """Return the comment with these entries in place of jobfit's earlier ones."""
    return _replaced(comment, _NAMES, entries)


def with_entry(comment: str, name: str, value: str) -> str:
    """Return the comment with this one entry added or changed."""
    return _replaced(comment, (name,), {name: value})


def _replaced(comment: str, dropped: Collection[str], entries: Mapping[str, str]) -> str:
    if not comment:
        return " ".join(map("=".join, entries.items()))
    members = _as_object(comment)
    if members is not None:
        return json.dumps({**{name: value for name, value in members.items() if name not in dropped}, **entries})
    others = [word for word in comment.split() if "=" not in word or word.partition("=")[0] not in dropped]
    return " ".join([*others, *(f"{name}={value}" for name, value in entries.items())])


def _entry(comment: str, name: str) -> str:
    members = _as_object(comment)
    if members is None:
        members = dict(word.partition("=")[::2] for word in comment.split())
    return str(members.get(name, ""))


def decision_id(comment: str) -> Optional[str]:
    """Return the decision id in the comment, or None if it has no valid one."""
    found = _entry(comment, DECISION)
    return found if re.fullmatch(r"[0-9a-f]{16}", found) else None


def own_memory(comment: str) -> Optional[OwnMemory]:
    """Return the memory that the user asked for, or None if the comment has no valid entry for it."""
    found = _OWN_MEMORY.fullmatch(_entry(comment, OWN_MEMORY))
    if found is None:
        return None
    return OwnMemory(int(found[1]), found[2], int(found[3]), int(found[4]), Keeping(found[5]), int(found[6] or 0))


def own_minutes(comment: str) -> Optional[int]:
    """Return the time limit that the user asked for, which only a job with a walltime plan has in its comment."""
    found = _entry(comment, OWN_MINUTES)
    return int(found) if re.fullmatch(r"\d{1,10}", found, re.A) else None


def without_credit(comment: str, minutes: int) -> int:
    """Return a job's time limit without what its nodes have added. A limit that was set since then has no credit."""
    found = re.fullmatch(rf"{minutes}:(\d{{1,10}})", _entry(comment, CREDIT), re.A)
    return int(found[1]) if found else minutes


def was_sent_back(comment: str, restarts: int) -> bool:
    """Return whether a node has requeued the job for it to have its own request."""
    found = _entry(comment, SENT_BACK)
    return bool(re.fullmatch(r"\d{1,10}", found, re.A)) and restarts > int(found)


def format_own_memory(own: OwnMemory) -> str:
    """Return the value of the OWN_MEMORY entry, which `own_memory` reads back."""
    more = f":{own.v2_swap_pct}" if own.v2_swap_pct else ""
    return f"{own.each_mib}:{own.per}:{own.limit_pct}:{own.swap_pct}:{own.keeping.value}{more}"
