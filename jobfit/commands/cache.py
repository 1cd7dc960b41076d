"""`jobfit cache`: lists, shows, pins and forgets what has been learned."""

from __future__ import annotations

import contextlib
import json
import os
from argparse import Namespace
from typing import Optional

from esub.service.queries import MAX_LISTED
from jobcache.learning.r_predict import MIN_RUNS, Knowledge
from jobcache.shared_fs.mirror import Mirror
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec, masking
from jobcore.errors import InputError
from jobcore.units import parse_mib
from jobfit.client.service_client import consult, whose
from jobfit.context import Context
from jobfit.output import learned, views


def execute(context: Context, arguments: Namespace) -> int:
    if arguments.action == "list":
        learned.print_list(_listed(context, arguments.user), _fewest_runs(context), arguments.json)
        return 0
    message = {"op": arguments.action, "signature": getattr(arguments, "signature", ""), **whose(arguments.user)}
    if arguments.action == "pin" and arguments.size != "off":
        try:
            message["mib"] = str(parse_mib(arguments.size))
        except ValueError as error:
            raise InputError(str(error)) from None
    found, *job_histories = json.loads(consult(context, message, views.warn))
    knowledge = codec.decode(Knowledge, found[0])
    if arguments.action == "show":
        shown = [codec.decode(JobHistory, job_history) for job_history in job_histories[0]]
        learned.print_signature(knowledge, shown, _fewest_runs(context), arguments.json)
    elif arguments.json:
        views.print_json({"signature": knowledge.signature, "pinned_mib": int(message.get("mib", 0)) or None})
    else:
        pinned = f"pinned at {views.size(int(message['mib']))}" if "mib" in message else "no longer pinned"
        done = "forgotten" if arguments.action == "forget" else pinned
        print(masking.one_line(f"{knowledge.signature} ({knowledge.label}): {done}"))
    return 0


def _listed(context: Context, user: Optional[str]) -> dict[int, list[Knowledge]]:
    """Return the signatures by uid: the named user's, or else everybody's for an admin, or else the caller's."""
    uid = int(whose(user)["uid"]) if user else os.getuid()
    by_uid = {uid: _of_user(context, uid)}
    if user is None and context.owns_state:
        with context.places.as_account(), contextlib.closing(Mirror(context.places)) as mirror:
            by_uid = {each: mirror.of_user(each) for each in mirror.users()}
    return {uid: list(filter(_has_taught, signatures)) for uid, signatures in by_uid.items()}


def _of_user(context: Context, uid: int) -> list[Knowledge]:
    signatures: list[Knowledge] = []
    while True:
        message = {"op": "list", "uid": str(uid), "after": signatures[-1].signature if signatures else ""}
        (found,) = json.loads(consult(context, message, views.warn))
        signatures += [codec.decode(Knowledge, entry) for entry in found]
        if len(found) < MAX_LISTED:
            return signatures


def _has_taught(knowledge: Knowledge) -> bool:
    """Return whether a signature has a pin or an estimate. One whose jobs have all failed has neither."""
    return bool(knowledge.pinned_mib) or any(
        estimate.demand_mib is not None or estimate.walltime for estimate in knowledge.estimates
    )


def _fewest_runs(context: Context) -> int:
    """Return the fewest good runs after which some rule of the policy uses a learned value."""
    try:
        return min(
            (rule.actions.min_runs for rule in context.settings.policy.rules if rule.actions.min_runs), default=MIN_RUNS
        )
    except InputError as error:
        views.warn(f"{error}; the notes are for the default policy")
        return MIN_RUNS
