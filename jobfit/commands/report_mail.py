"""`jobfit report --mail`: sends each user a digest, or shows what would be sent."""

from __future__ import annotations

import collections
import math
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from esub.submitters import name_of
from jobcache.store import collector
from jobcore.cost import Node
from jobcore.errors import InputError, JobfitError
from jobfit.context import Context
from jobfit.options.values import period_of
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.report import digest
from jobfit.report.cluster import ClusterFacts
from jobfit.report.digest import Digest, State
from jobfit.report.figures import gather
from jobfit.report.sources import open_source
from jobfit.report.tallied import open_tallies
from jobfit.report.totals import Scope

_DEFAULT_PERIOD_S, _DEFAULT_THRESHOLD = 30 * 86400, 10.0
_WHY_NONE = {
    State.FAILED: "could not be mailed",
    State.NOTHING_NEW: "had no job since their last digest",
    State.BELOW_THRESHOLD: "left less unused than --threshold",
    State.OPTED_OUT: "opted out",
    State.NO_ACCOUNT: "had no account on this machine",
}


def mail_digests(context: Context, arguments: Namespace) -> int:
    if arguments.html or arguments.csv or arguments.prometheus:
        raise InputError("--mail writes no file; run `jobfit report` once more for that")
    _require_store(context)
    is_held_back = not arguments.dry_run and _is_unattended_in_shadow_mode(context)
    with digest.sole_mailer(context.places) as mailed:
        digests = _prepare_all(context, arguments, mailed)
        if is_held_back:
            views.warn("the policy is in shadow mode, so nothing is mailed unless you run this at a terminal")
        elif not arguments.dry_run:
            digest.send_all(context.site.mail, digests, mailed, views.warn)
    if arguments.json:
        views.print_json({"digests": list(map(_as_json, digests))})
    else:
        for message in (each.message for each in digests if each.message and arguments.dry_run):
            print(f"To: {message['To']}\nSubject: {message['Subject']}\n\n{message.get_content()}")
        print(_summary(digests, is_dry=arguments.dry_run or is_held_back))
    return int(any(each.state is State.FAILED for each in digests))


def _require_store(context: Context) -> None:
    context.require_state()
    context.collect()
    with context.places.as_account():
        if not collector.collects_here(context.places):
            raise JobfitError("digests are mailed from the collector's machine; run this there")


def _is_unattended_in_shadow_mode(context: Context) -> bool:
    policy = context.settings.policy
    return not (policy.enforces or policy.mode == "enforce" or sys.stdin.isatty())


def _prepare_all(context: Context, arguments: Namespace, mailed: digest.Mailed) -> list[Digest]:
    """Return the digest of each user who has jobs in the period. A bad template stops this before any is sent."""
    site, (since, until) = context.site, period_of(arguments)
    since = min(until, time.time()) - _DEFAULT_PERIOD_S if since == -math.inf else since
    threshold = _DEFAULT_THRESHOLD if arguments.threshold is None else arguments.threshold
    source = open_source(context, arguments.user, since, until, views.warn)
    cluster = ClusterFacts(site, Node(*arguments.node) if arguments.node else None, since, source.uid)
    with open_tallies(context.places, source, cluster) as tallied:

        def report_on(scope: Scope) -> Json:
            return gather(site, tallied, scope, cluster, arguments.unit_memory, arguments.top)

        uids, digests = tallied.users(), []
        with views.progress(len(uids), "user") as (advance, _):
            for uid in uids:
                digests.append(digest.prepare(site.mail, Scope(since, until, uid), mailed, threshold, report_on))
                advance(1)
    return digests


def _as_json(each: Digest) -> Json:
    message = each.message
    texts = {"to": message["To"], "subject": message["Subject"], "body": message.get_content()} if message else {}
    return {"user": name_of(each.uid), "state": each.state.value, **texts}


def _summary(digests: Sequence[Digest], *, is_dry: bool) -> str:
    counts = collections.Counter(each.state for each in digests)
    verb, state = ("Would mail", State.DUE) if is_dry else ("Mailed", State.SENT)
    done = f"{verb} {views.counted(counts[state], 'user')}"
    others = [f"{counts[state]:,} {words}" for state, words in _WHY_NONE.items() if counts[state]]
    return f"{done}. Of the others, {', '.join(others)}." if others else f"{done}."
