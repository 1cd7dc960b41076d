"""The bounds within which a record must lie to be stored or counted."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Optional

from jobcore.records import DecisionRecord, Fault, NodeState, Outcome, Pin, Record, Relatives, Run, StillRunning, Tuned
from jobcore.resources import Resources, number

MOST_MIB = 1 << 30  # 1 PiB
MOST_INPUT_MIB = 1e12
LONGEST_S = 1 << 32  # over a century
LATEST_TIME = 1 << 33  # the year 2242
MOST_COUNT = 1 << 31
MOST_TEXT = 1024
MOST_CPU_LEVELS = 64
_CLOCK_STEP_S = 1.0
_LEAST_INPUT_MIB = 9e-7  # one byte
_MOST_SUM = 1 << 62  # of bytes, and of seconds over all threads
_SIGNATURE = re.compile(r"[\w-]{1,64}", re.A)


class OutOfBounds(ValueError):
    """A record has a value that no job or machine can have."""


def is_input_mib(mib: Optional[float]) -> bool:
    """Return whether a job's input files could have this total size. None and 0 are for no input."""
    return not mib or _LEAST_INPUT_MIB <= mib <= MOST_INPUT_MIB


def check(record: Record) -> None:
    """Raise OutOfBounds, with the name of the value, if any value of the record is out of bounds."""
    if isinstance(record, StillRunning):
        record = record.run
    if isinstance(record, Run):
        _check_run(record)
    else:
        _within("time", [record.time], LATEST_TIME)
    if isinstance(record, (Fault, NodeState)):
        names = [record.kind] if isinstance(record, Fault) else [record.server_type, record.lack, record.swap_tier]
        _texts(record.host, *names)
        _within("count", [record.count if isinstance(record, Fault) else 0], MOST_COUNT)
        return
    _within("uid", [record.uid], _MOST_SUM)
    _signatures("signature", record.signature)
    if isinstance(record, DecisionRecord):
        _check_decision(record)
    elif isinstance(record, Pin):
        _within("reservation", [record.reservation_mib], MOST_MIB)
    elif isinstance(record, Tuned):
        _texts(record.server_type, record.swap_tier)
        _within("memory", [record.reservation_mib, record.demand_mib, record.hot_mib], MOST_MIB)
        _within("result", [record.parallelism, record.slowdown, record.cpu_s, record.elapsed_s], LONGEST_S)


def fault_of(record: Record) -> Optional[str]:
    """Return why the record is out of bounds, or None if it is within them."""
    try:
        check(record)
    except OutOfBounds as error:
        return str(error)
    return None


def _check_run(run: Run) -> None:
    usage = run.usage
    _texts(run.id, run.part, run.job_id, run.server_type, run.decision_id, run.swap_tier, run.project, *run.hosts)
    _within("time", [run.started, run.ended, run.imported.submitted if run.imported else 0], LATEST_TIME)
    _within("run time", [usage.elapsed_s, usage.frozen_s], LONGEST_S)
    _within("time lost or credited", [usage.held_s, usage.shared_s, usage.credited_s], LONGEST_S)
    _within("cost of swapping", [run.swap_s_per_mib], LONGEST_S)
    if run.ended < run.started - _CLOCK_STEP_S:
        raise OutOfBounds("it ends before it starts")
    memory = [usage.demand_mib, usage.hot_mib, usage.mapped_mib, usage.host_demand_mib, run.resident_cap_mib]
    _within("memory", memory, MOST_MIB)
    _within("number of GPUs", [usage.gpus], MOST_COUNT)
    _within("far share", [usage.far_share], 1)
    _within("usage", [value for name, value in vars(usage).items() if name != "exit_code"], _MOST_SUM)
    _within("number of hosts", [run.expected_hosts], MOST_COUNT)
    _within("timeline", [value for step in run.timeline for value in step], LONGEST_S)
    _within("reservations", [value for change in run.reservations for value in change], LONGEST_S)
    _within("actions' time", [abs(action.at_s) for action in run.actions], LATEST_TIME)
    if run.reruns:
        _within("checkpoint time", [run.reruns.checkpoint_s, run.reruns.restart_s], LONGEST_S)
    if not is_input_mib(run.input_mib):
        raise OutOfBounds("the size of its input is out of bounds")
    _check_resources(run.requested, run.granted, run.untagged)
    _check_cpu_profile(run.cpu_profile)
    _check_relatives(run.relatives)


def _check_cpu_profile(profile: Sequence[tuple[float, float]]) -> None:
    levels = [level for level, _ in profile]
    _within("number of CPU levels", [len(levels)], MOST_CPU_LEVELS)
    _within("CPU profile", levels, MOST_COUNT)
    _within("CPU profile", [seconds for _, seconds in profile], LONGEST_S)
    if levels != sorted(levels):
        raise OutOfBounds("its CPU profile is not by rising CPUs")


def _check_relatives(relatives: Relatives) -> None:
    _signatures("family, pool or variant", *vars(relatives).values())


def _check_decision(record: DecisionRecord) -> None:
    _texts(record.id, record.label, record.queue, record.project, record.qos, record.constraint, *record.gpu_types)
    _texts(*[name for name, _ in record.licences])
    _within("number of licences", [count for _, count in record.licences], MOST_COUNT)
    outcomes: list[Outcome] = [record.outcome, *filter(None, [record.shadow])]
    _check_resources(record.requested, *[outcome.granted for outcome in outcomes])
    if record.context:
        if not is_input_mib(record.context.input_mib):
            raise OutOfBounds("the size of its input is out of bounds")
        _signatures("earlier signature", record.context.earlier)
        _check_relatives(record.context.relatives)


def _check_resources(*requests: Optional[Resources]) -> None:
    for each in filter(None, requests):
        _within("request", map(number, (each.reservation_mib, each.limit_mib, each.host_reservation_mib)), MOST_MIB)
        _within("number of CPUs or hosts", map(number, (each.cpus, each.hosts)), MOST_COUNT)
        _within("number of GPUs", [number(each.gpus)], _MOST_SUM)
        _within("walltime", [number(each.walltime_s)], 60 * LONGEST_S)


def _within(name: str, values: Iterable[Optional[float]], most: float) -> None:
    for value in values:
        if value is not None and not 0 <= value <= most:  # a NaN fails too
            raise OutOfBounds(f"its {name} is out of bounds: {str(value)[:24]} is not from 0 to {most}")


def _signatures(name: str, *texts: Optional[str]) -> None:
    if not all(text is None or _SIGNATURE.fullmatch(text) for text in texts):
        raise OutOfBounds(f"its {name} is none of jobfit's")


def _texts(*texts: Optional[str]) -> None:
    if any(len(text) > MOST_TEXT for text in texts if text):
        raise OutOfBounds(f"one of its names is longer than {MOST_TEXT} characters")
