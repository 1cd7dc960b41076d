"""Formats decisions and runs as JSON and as text, and has the helpers with which every command prints."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Optional

from esub.decision.recorded import placement_of
from esub.routing.moves import describe_move
from jobcache.learning.r_opt import slowdown
from jobcache.learning.samples import KILLED, is_usable, sample_of
from jobcore.masking import Block, lines, one_line
from jobcore.records import Change, DecisionRecord, Ending, Outcome, Run, Usage
from jobcore.resources import ABSENT, JSON_KEYS, NOTHING_KNOWN, WORDS, Missing, Resources, describe, number
from jobcore.schedulers.traits import LOCAL
from jobcore.units import format_mib, format_seconds

Json = dict[str, Any]

_PLACEMENT = {"queue": "queue", "qos": "QOS", "project": "project", "constraint": "constraint"}
_DELAYS = {
    "swapin_delay_s": "swap-in",
    "blkio_delay_s": "block I/O",
    "freepages_delay_s": "reclaim",
    "thrashing_delay_s": "thrashing",
    "compact_delay_s": "compaction",
    "cpu_delay_s": "CPU",
}
_ENDINGS = {
    Ending.UNKNOWN: "its exit status is unknown",
    Ending.COMPLETED: "completed",
    Ending.FAILED: "failed",
    Ending.SIGNALLED: "ended by a signal",
    Ending.WALLTIME: "stopped at its walltime",
    Ending.SCHEDULER_LIMIT: "killed at the scheduler's memory limit",
    Ending.NODE_FULL: "killed because the node ran out of memory",
    Ending.CEILING: "killed for passing its ceiling",
}
_WHOLE_FROM = 100  # amounts of money from this up are shown without cents


def warn(text: str) -> None:
    print(f"jobfit: {one_line(text)}", file=sys.stderr)


def print_json(value: Json) -> None:
    print(json.dumps(value, indent=2))


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> Block:
    from tabulate import tabulate  # slow to import, and `run` prints no table

    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    return Block(tabulate(cells, headers=list(map(one_line, headers)), tablefmt="plain", disable_numparse=True))


@contextlib.contextmanager
def progress(total: int, unit: str) -> Iterator[tuple[Callable[[int], object], Callable[[str], None]]]:
    """Show a progress bar if stderr is a terminal. Yields a function to advance it, and one to print a line."""
    if not sys.stderr.isatty():  # tqdm takes long to load
        yield int, warn
        return
    from tqdm import tqdm

    with tqdm(total=total or None, unit=unit, leave=False) as bar:
        yield bar.update, lambda text: bar.write(one_line(f"jobfit: {text}"), file=sys.stderr)


def size(mib: Optional[float], absent: str = "unknown") -> str:
    return absent if mib is None else format_mib(mib)


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, as in "1 job" or "2 jobs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def when(seconds: float) -> str:
    """Format a Unix time as the local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _change_json(change: Change) -> Json:
    return {
        "field": JSON_KEYS.get(change.field, change.field),
        "before": number(change.before),
        "after": number(change.after),
        "rule": change.rule,
        "reason": change.reason,
    }


def resources_json(name: str, resources: Resources) -> Json:
    """Return the keys `name`, with the amounts, and `name`_missing, with why an amount is not a number."""
    gpus = resources.gpus
    return {
        name: {**resources.to_json(), "gpus": number(gpus)},
        f"{name}_missing": {**resources.missing(), **({"gpus": gpus.value} if isinstance(gpus, Missing) else {})},
    }


def _outcome_json(outcome: Outcome, decision: Optional[DecisionRecord]) -> Json:
    placement = placement_of(decision, outcome) if decision else {}
    return {
        "placement": {key: placement.get(key) for key in _PLACEMENT},
        "moves": [vars(move) for move in outcome.moves],
        "warnings": [text for _, text in outcome.warnings],
        **resources_json("granted", outcome.granted),
        "changes": [_change_json(change) for change in outcome.changes],
        "rejected": outcome.rejected,
        "ceiling_mib": outcome.ceiling_mib,
        "notes": list(outcome.notes),
        "attempts": [
            {"request_s": seconds, "checkpoint": checkpoint, "memory_mib": mib or outcome.granted.memory_mib}
            for (seconds, checkpoint), mib in itertools.zip_longest(outcome.attempts, outcome.attempt_mib)
        ],
    }


def decision_json(decision: Optional[DecisionRecord], passed: Optional[str] = None) -> Json:
    requested = decision.requested if decision else NOTHING_KNOWN
    return {
        **resources_json("requested", requested),
        "gpu_types": list(decision.gpu_types) if decision else [],
        **_outcome_json(decision.outcome if decision else Outcome(requested), decision),
        "signature": decision and decision.signature,
        "family": decision and decision.family,
        "label": decision and decision.label,
        "mode": decision and decision.mode,
        "policy": decision and decision.policy,
        "decision_id": decision and decision.id,
        "shadow": _outcome_json(decision.shadow, decision) if decision and decision.shadow else None,
        "control": bool(decision and decision.control),
        "passed": passed,
    }


def run_json(run: Optional[Run]) -> Json:
    if run is None:
        return {"job_id": None, "usage": vars(Usage()), "ending": None, "gpu_util_pct": None, "gpu_mem_mib": None}
    return {
        "job_id": run.job_id,
        "usage": vars(run.usage),
        "ending": run.ending.value,
        "hosts": list(run.hosts),
        "server_type": run.server_type,
        "started": run.started,
        "ended": run.ended,
        "cgroup": run.cgroup,
        "ceiling_mib": run.ceiling_mib,
        "resident_cap_mib": run.resident_cap_mib,
        "reservation_mib": number(run.granted.reservation_mib) if run.granted else None,
        "reservations": [list(change) for change in run.reservations],
        "walltime_s": number(run.granted.walltime_s) if run.granted else None,
        "input_mib": run.input_mib,
        "swap_tier": run.swap_tier,
        "slowdown": slowdown(run),
        "incomplete": list(run.incomplete),
        "unknown": list(run.unknown),
        "actions": [vars(action) for action in run.actions],
        "timeline": [list(step) for step in run.timeline],
        "cpus": number(run.granted.cpus) if run.granted else None,
        "cpu_profile": [list(level) for level in run.cpu_profile],
        "gpu_util_pct": run.usage.gpu_util_pct,
        "gpu_mem_mib": run.usage.gpu_mem_mib,
        "cpu_timeline": [list(step) for step in run.cpu_timeline],
        "gpu_timeline": [list(step) for step in run.gpu_timeline],
    }


def _outcome_lines(outcome: Outcome) -> list[str]:
    said = [f"Rejected: {outcome.rejected}"] if outcome.rejected else []
    said += [f'{move.field} {describe_move(move)}, by rule "{move.rule}"' for move in outcome.moves]
    for change in outcome.changes:
        before, after = describe(change.field, change.before), describe(change.field, change.after)
        said.append(f'{WORDS[change.field]} {before} -> {after}, by rule "{change.rule}": {change.reason}')
    said += [f'Warning, by rule "{rule}": {text}' for rule, text in outcome.warnings]
    return [*said, *outcome.notes]


def _resources_table(decision: DecisionRecord, outcomes: dict[str, Optional[Outcome]]) -> Block:
    """Return a table with a column for the request, and one for each outcome under its title."""
    shown = {title: outcome for title, outcome in outcomes.items() if outcome and not outcome.rejected}
    columns = {"asked": decision.requested, **{title: outcome.granted for title, outcome in shown.items()}}
    fields = [name for name in WORDS if name != "gpus" or decision.requested.gpus is not ABSENT]
    rows = [[WORDS[name], *(describe(name, getattr(c, name)) for c in columns.values())] for name in fields]
    if decision.gpu_types:
        rows.append(["GPU type", *[", ".join(decision.gpu_types)] * len(columns)])
    placements = [placement_of(decision, outcome) for outcome in (None, *shown.values())]
    for key, word in _PLACEMENT.items():
        if any(placement[key] for placement in placements):
            rows.append([word, *(placement[key] or "absent" for placement in placements)])
    return table(rows, ["", *columns])


def decision_text(decision: DecisionRecord, held: Optional[Outcome] = None) -> str:
    """Describe a decision. `held` is what the job has had since, if that is known, with its ceiling."""
    held, said = held or decision.outcome, _outcome_lines(decision.outcome)
    if (held.granted, held.moves) == (decision.outcome.granted, decision.outcome.moves):
        outcomes, said = {"granted": decision.outcome}, said or ["No rule changes it."]
    else:
        outcomes, said = {"at submission": decision.outcome, "held": held}, [f"At submission: {line}" for line in said]
    heading = f"Signature {decision.signature} ({decision.label}), policy {decision.policy} ({decision.mode})"
    parts = [heading, "", _resources_table(decision, {**outcomes, "if enforced": decision.shadow}), "", *said]
    if decision.shadow:
        parts += [f"If enforced: {line}" for line in _outcome_lines(decision.shadow)]
    if held.ceiling_mib:
        parts.append(f"Ceiling: {format_mib(held.ceiling_mib)} of demand")
    return lines(parts)


def ending_text(run: Run) -> str:
    if run.was_sent_back:
        return "sent back to the queue with its own request"
    return ending_words(run.ending, run.usage.exit_code)


def ending_words(ending: Ending, exit_code: Optional[int] = None) -> str:
    return _ENDINGS[ending] + (f" (exit status {exit_code})" if exit_code else "")


def run_text(run: Run, ending: Optional[str] = None) -> str:
    """Describe a run and its usage. `ending`, if given, is shown in place of the ending that the sidecar saw."""
    usage = run.usage

    def seconds(value: Optional[float]) -> str:
        return "unknown" if value is None else format_seconds(value)

    def mib(count: Optional[int]) -> str:
        return size(None if count is None else count / (1 << 20))

    delays = [f"{name} {seconds(value)}" for key, name in _DELAYS.items() if (value := vars(usage)[key]) is not None]
    stops = (("held", usage.held_s), ("frozen", usage.guard_frozen_s))
    stopped = "".join(f", and {seconds(value)} {word}" for word, value in stops if value)
    rows = [
        ("ran", f"from {when(run.started)} on {', '.join(run.hosts)} (server type {run.server_type})"),
        ("ended", ending or ending_text(run)),
        ("elapsed", f"{seconds(usage.elapsed_s)}{stopped}"),
        ("CPU time", seconds(usage.cpu_s)),
        ("CPU profile", _profile_text(run)),
        ("demand", size(usage.demand_mib)),
        ("hot set", size(usage.hot_mib, "not sampled")),
        ("tasks", "unknown" if usage.tasks is None else usage.tasks),
        ("read", mib(usage.read_chars)),
        ("written", mib(usage.write_chars)),
        ("delays", ", ".join(delays) or "unknown"),
    ]
    if usage.gpus:
        rows.append(("GPUs", gpu_text(usage.gpus, usage.gpu_util_pct, usage.gpu_mem_mib)))
    if usage.far_share is not None:
        rows.append(("far memory", f"{usage.far_share:.1%} was on other NUMA nodes than its CPUs"))
    parts = [table(rows), ""]
    parts += [f"At {format_seconds(action.at_s)}, {action.kind}: {action.detail}" for action in run.actions]
    parts += filter(None, [_lost_time_text(usage), unenforced_limit(run)])
    parts += [f"Incomplete: {reason}" for reason in run.incomplete]
    parts += [f"Unknown: {reason}" for reason in run.unknown]
    return lines([*parts, _lesson(run)])


def gpu_text(gpus: int, util_pct: Optional[float], mib: Optional[float]) -> str:
    busy = "their use is unknown" if util_pct is None else f"{util_pct:.0f}% busy"
    return f"{gpus}, {busy}" + ("" if mib is None else f", with {format_mib(mib)} of GPU memory")


def _lost_time_text(usage: Usage) -> str:
    """Return sentences on the time that a run lost and was credited, or "" if there is none."""
    sentences = (
        (usage.held_s, "It waited {} for memory on its node."),
        (usage.shared_s, "It lost {} to sharing CPUs."),
        (usage.credited_s, "Its time limit was raised by {} to make up for lost time."),
    )
    return " ".join(text.format(format_seconds(round(seconds, 1))) for seconds, text in sentences if seconds >= 0.1)


def unenforced_limit(run: Run) -> Optional[str]:
    """Return a sentence to say that a local run's memory limit was not enforced, or None if that is not so."""
    limit_mib = number(run.granted.limit_mib) if run.granted else None
    if run.scheduler != LOCAL.name or not limit_mib or run.ceiling_mib:
        return None
    text = f"Its limit of {format_mib(limit_mib)} was not enforced, since no scheduler ran it"
    if (run.usage.demand_mib or 0) > limit_mib:
        return f"{text}. It used {size(run.usage.demand_mib)}, for which a scheduler would have killed it."
    return f"{text}."


def _profile_text(run: Run) -> str:
    """Describe the share of a run's time at each whole number of busy or waiting CPUs."""
    whole_s, at = sum(seconds for _, seconds in run.cpu_profile), collections.defaultdict[int, float](float)
    for level, seconds in run.cpu_profile:
        at[round(level)] += seconds
    shares = [f"{seconds / whole_s:.0%} at {cpus}" for cpus, seconds in at.items() if seconds > whole_s / 200]
    return ", ".join(shares) + " CPUs busy or waiting" if shares else "unknown"


def _lesson(run: Run) -> str:
    """Return a sentence on whether jobfit learns from the run."""
    if run.signature is None:
        return "It had no valid tag, so it was not used for learning."
    if sample_of(run).outcome == KILLED:
        return (
            "Its demand counts as a lower bound, and its signature gets no learned value until it has run well again."
        )
    return "It counts towards its signature." if is_usable(run) else "It does not count towards its signature."


def money(amount: float, currency: str) -> str:
    """Format an amount, with cents only if it is small. A sign such as € goes before it, and a code after it."""
    rounded = round(amount, 2) if round(abs(amount), 2) < _WHOLE_FROM else round(amount)
    digits = f"{abs(rounded):,.{2 if abs(rounded) < _WHOLE_FROM else 0}f}"
    minus = "-" if rounded < 0 else ""
    return f"{minus}{digits} {currency}" if currency[-1:].isalpha() else f"{minus}{currency}{digits}"
