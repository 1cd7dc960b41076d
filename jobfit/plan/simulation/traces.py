"""Makes a trace from a table of jobs, from any log that `import` reads, or from the store."""

from __future__ import annotations

import array
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Optional, Union

import numpy as np
from numpy.typing import NDArray

from esub.decision.inputs import DecisionInputs, History, build_inputs
from esub.decision.sizing import below_demand
from esub.decision.sizing.memory import r_predict_for
from esub.policy.model import Actions, Reservation
from jobcache.learning import margin, r_predict
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.errors import InputError, JobfitError
from jobcore.resources import number
from jobcore.site.hostlist import MAX_NODES
from jobcore.site.model import Site
from jobfit.context import Context
from jobfit.logs import log as logs
from jobfit.logs.node_lists import is_total
from jobfit.logs.past_job import PastJob
from jobfit.logs.stored import past_job
from jobfit.logs.tables.lines import open_lines
from jobfit.logs.tables.table import Column, Row, Table, find_header
from jobfit.logs.tables.values import NO_TIME_LIMIT, SECONDS_OF, is_missing
from jobfit.output import views
from jobfit.plan.simulation import sheets
from jobfit.plan.simulation.engine import Floats, Ints
from jobfit.plan.simulation.model import NO_SIGNATURE, PER_MIB, Trace

MAX_JOBS = 2_000_000
_CHUNK, _MAX_SHOWN, _LONGEST_S = 4096, 10, 1e11
_NAMES = {
    "name": "jobname name job jobid id",
    "signature": "signature",
    "submit_s": "submit submittime submitted submissiontime arrival",
    "run_s": "actualduration elapsed runtime duration",
    "estimate_s": "reqduration requestedduration walltime timelimit",
    "memory": "reqmem requestedmemory reservation request memory mem",
    "cpus": "reqcpus cpus ncpus cores slots",
    "gpus": "reqgpus gpus ngpus gpu",
    "demand": "demand peak maxmem maxrss peakrss",
    "hot": "hot hotset",
    "r_predict": "rpredict",
    "r_opt": "ropt",
    "slowdown": "slowdown slowdown%",
    "swap_iops": "swapiops",
}
_NUMBERS = tuple(_NAMES)[2:]
_NEEDED = {"submit_s": "Submit", "run_s": "ActualDuration", "memory": "ReqMem", "cpus": "ReqCPUs"}
_LEARNING = Actions(reservation=Reservation.OPTIMAL)
_SIZES = ("memory", "demand", "hot", "r_predict", "r_opt")


class _Columns:
    def __init__(self, source: object, remedy: str = "add a row for each under the header") -> None:
        self._source, self._remedy = source, remedy
        self.names: list[str] = []
        self.signatures: list[object] = []
        self.numbers = {key: array.array("d") for key in _NUMBERS}
        self.kinds: list[object] = []  # each job's signature, even if its R_predict is not learned here
        self.split = 0

    def check_size(self) -> None:
        if len(self.names) > MAX_JOBS:
            raise InputError(f"{self._source}: there are over {MAX_JOBS:,} jobs; simulate a shorter time")

    def drop_total(self) -> None:
        """Drop a last row that is a spreadsheet's total.

        A job may have such a name too, but will hardly come last and run for as long as all the others together.
        """
        run_s = self.numbers["run_s"]
        if len(run_s) > 2 and is_total(self.names[-1]) and math.isclose(run_s[-1], sum(run_s[:-1])):
            del self.names[-1], self.signatures[-1:], self.kinds[-1:]
            for column in self.numbers.values():
                column.pop()

    def add(
        self, job: PastJob, submitted: float, signature: object, *, learn: bool = True, **more: Optional[float]
    ) -> None:
        """Add a job.

        A job on several hosts becomes that many equal jobs. `more` has more columns, with sizes in MiB. With
        `learn`, its R_predict comes from the other jobs of its signature.
        """
        asked = job.request.resources
        parts = min(number(asked.hosts) or 1, MAX_NODES)
        values = {
            **{"submit_s": submitted, "run_s": job.elapsed_s, "estimate_s": number(asked.walltime_s)},
            **{"memory": asked.memory_mib, "cpus": math.ceil((number(asked.cpus) or 1) / parts)},
            **{"gpus": math.ceil((number(asked.gpus) or 0) / parts), "demand": job.peak_mib, **more},
        }
        for key, column in self.numbers.items():
            value = values.get(key)
            value = math.nan if value is None else math.ceil(value * PER_MIB / parts) if key in _SIZES else value
            column.extend([value] * parts)
        self.names += [job.job_id] * parts
        self.signatures += [signature if learn else None] * parts
        self.kinds += [signature] * parts
        if parts > 1:
            self.split += 1
        self.check_size()

    def extend(self, rows: Sequence[tuple[int, dict[str, str]]], numbers: dict[str, Floats]) -> None:
        """Add rows of a table, each with its line, and their parsed columns."""
        for key, values in numbers.items():
            self.numbers[key].frombytes(values.tobytes())
        self.names += [cells.get("name") or f"line {line}" for line, cells in rows]
        signatures = [cells["signature"] for _, cells in rows if "signature" in cells]
        self.signatures += signatures
        self.kinds += signatures
        self.check_size()

    def gpu_notes(self, source: str) -> list[str]:
        has_gpus = any(gpus > 0 for gpus in self.numbers["gpus"])
        return [] if has_gpus else [f"no job needs a GPU, since the {source} names none"]

    def trace(self, measured: Sequence[str], assumed: Sequence[str], weakness: float = 1.0) -> Trace:
        if not self.names:
            raise InputError(f"{self._source}: there is no job to simulate; {self._remedy}")
        columns, notes = {key: np.array(column) for key, column in self.numbers.items()}, list(assumed)
        if self.signatures and (learned := self._learn(columns, weakness)):
            notes.append(f"R_predict of {views.counted(learned, 'job')} is learned from all like runs, later ones too")
        if unasked := int(np.isnan(columns["memory"]).sum()):
            notes.append(
                f"{views.counted(unasked, 'job')} asked for no memory; the demand is reserved where it is known"
            )
            columns["memory"] = np.nan_to_num(
                np.where(np.isnan(columns["memory"]), columns["demand"], columns["memory"])
            )
        limited = columns["estimate_s"] > 0
        if bare := int((~limited).sum()):
            notes.append(f"{views.counted(bare, 'job')} had no walltime; SJF and backfill take the run time for it")
        if self.split:
            notes.append(
                f"{views.counted(self.split, 'job')} ran on several hosts; the parts are equal, and start apart"
            )
        columns["estimate_s"] = np.where(limited, columns["estimate_s"], columns["run_s"])
        if cut := int((columns["run_s"] > columns["estimate_s"]).sum()):
            notes.append(f"{views.counted(cut, 'job')} ran past the walltime, where the simulation stops a job")
        columns["run_s"] = np.minimum(columns["run_s"], columns["estimate_s"])
        columns["gpus"] = np.nan_to_num(columns["gpus"])
        order = np.argsort(columns["submit_s"], kind="stable")
        ordered = {key: column[order] for key, column in columns.items()}
        names, kinds = [self.names[at] for at in order.tolist()], self._numbered_kinds(limited)
        return Trace(names, **ordered, measured=measured, assumed=notes, kinds=kinds[order])

    def _numbered_kinds(self, limited: NDArray[np.bool_]) -> Ints:
        """Return a number for each job's kind, or -1 for no plan. With no signatures, all are NO_SIGNATURE."""
        if not self.kinds:
            return np.where(limited, NO_SIGNATURE, -1)
        numbers: dict[object, int] = {}
        return np.where(
            limited, [numbers.setdefault(kind, len(numbers) + 1) if kind else -1 for kind in self.kinds], -1
        )

    def _learn(self, columns: dict[str, Floats], weakness: float) -> int:
        kinds = collections.defaultdict(list)
        for at in np.flatnonzero(np.isnan(columns["r_predict"]) & (columns["demand"] > 0)).tolist():
            kinds[self.signatures[at]].append(at)
        learned = [jobs for signature, jobs in kinds.items() if signature and len(jobs) >= r_predict.MIN_RUNS]
        for jobs in learned:
            peaks = (columns["demand"][jobs] / PER_MIB).tolist()
            runs = min(len(jobs), r_predict.HISTORY)
            columns["r_predict"][jobs] = PER_MIB * margin.with_margin(
                weakness * max(peaks), runs, margin.spread_of(peaks)
            )
        return sum(map(len, learned))


def read_trace(path: Path, site: Site, *, dates: Optional[str] = None, skip_bad: bool = False) -> Trace:
    """Read a table of jobs, or a log. A bad row raises InputError, or with `skip_bad` is left out with a warning."""
    with open_lines(path) as lines:
        header = find_header(lines, _NAMES)
        have = header.columns.keys() if header else set[str]()
        kind = logs.format_of(lines)
        if kind == "csv" and logs.is_sacct_without_ids(lines, header):
            kind = "sacct"
        # A plain log that lacks a column of ours may still be one that `import` reads.
        if kind == "csv" and (have >= _NEEDED.keys() or not logs.is_plain_log(lines)):
            return _read_table(Table(lines, sheets.header_of(lines, _NAMES, _NEEDED), dates=dates), path, skip_bad)
        log, columns = logs.Log(path, site, dates, kind, needs_peak=False), _Columns(path)
        for job, submitted, _, _ in logs.timed(log.read(lines)):
            columns.add(job, submitted, None if job.identity.unlearnable else (job.user, job.identity.digest))
    refuse_or_warn(path, [(row.line, row.cause) for row in log.bad_rows], log.bad, skip_bad)
    assumed = columns.gpu_notes("log")
    if log.untimed:
        assumed.append("jobs with no times follow each other")
    peaks = " and peaks" if any(not math.isnan(peak) for peak in columns.numbers["demand"]) else ""
    return columns.trace([f"submissions, requests, run times{peaks}, from the log"], assumed, margin.BORROWED)


def refuse_or_warn(path: Path, bad: Sequence[tuple[int, str]], count: int, skip_bad: bool) -> None:
    """Raise InputError that lists `bad`, the first of `count` bad rows. With `skip_bad`, only warn of them."""
    shown = [f"{path}:{line}: {cause}" for line, cause in bad[:_MAX_SHOWN]]
    if count and not skip_bad:
        raise InputError(*shown, "Mend the bad rows, or add --skip-bad-rows")
    for text in shown:
        views.warn(text)
    if count:
        views.warn(f"{path}: bad rows left out: {count}")


def _read_table(table: Table, path: Path, skip_bad: bool) -> Trace:
    columns, rows, count = _Columns(path), iter(table), 0
    first_bad: list[tuple[int, str]] = []
    while (chunk := list(itertools.islice(rows, _CHUNK))) and (skip_bad or not count):
        bad = _read_chunk(table, chunk, columns)
        first_bad, count = [*first_bad, *sorted(bad.items())][:_MAX_SHOWN], count + len(bad)
    refuse_or_warn(path, first_bad, count, skip_bad)
    columns.drop_total()
    titles = ", ".join(table.columns[key].title for key in _NUMBERS if key in table.columns)
    memory = table.columns["memory"]
    if table.header.unused:
        views.warn(f"{path}: not used: {', '.join(table.header.unused[:20])}")
    in_kb = f"; a bare {memory.title} is in kB" if not memory.unit and sheets.memory_unit(memory) else ""
    return columns.trace([f"what the file gives: {titles}{in_kb}"], [])


def _read_chunk(
    table: Table, chunk: Sequence[tuple[int, Union[dict[str, str], str]]], into: _Columns
) -> dict[int, str]:
    """Add the good rows of a chunk to the columns, and return the error of each bad row by its line."""
    bad = {line: cells for line, cells in chunk if isinstance(cells, str)}
    good = [(line, cells) for line, cells in chunk if not isinstance(cells, str)]
    good = [(line, cells) for line, cells in good if cells["submit_s"] or not is_total(cells.get("name", ""))]
    numbers = {key: _column(table, key, good, bad) for key in _NUMBERS}
    keep = np.array([line not in bad for line, _ in good], bool) if bad else slice(None)
    into.extend([(line, cells) for line, cells in good if line not in bad], {k: v[keep] for k, v in numbers.items()})
    return bad


def _plain_numbers(key: str, column: Column, texts: Sequence[str]) -> Optional[Floats]:
    """Parse cells all at once if they are bare whole numbers that need no check, or else return None."""
    digits = "".join(texts)
    if not (digits.isascii() and digits.isdigit() and all(texts)) or (longest := max(map(len, texts))) > 10:
        return None
    if key not in _SIZES:
        return np.array(texts, float) if (column.unit or "s") == "s" and "%" not in column.title else None
    unit = sheets.memory_unit(column)
    if unit == "kb" or (unit in ("mb", "mib") and longest <= 8):
        return np.array(texts, np.float64) * sheets.units_in(unit)
    return None


def _column(table: Table, key: str, rows: Sequence[tuple[int, dict[str, str]]], bad: dict[int, str]) -> Floats:
    """Parse one column of these rows. The error of a row that is wrong is added to `bad`, under its line."""
    if key not in table.columns:
        return np.full(len(rows), np.nan)
    column = table.columns[key]
    if (plain := _plain_numbers(key, column, [cells[key] for _, cells in rows])) is not None:
        return plain
    values, reader = np.full(len(rows), np.nan), _reader(table, key)
    for at, (line, cells) in enumerate(rows):
        try:
            value = Row(cells, table.columns).read(key, reader)
            if value is None and key in _NEEDED and key != "memory":
                raise ValueError(f"{column.title} is empty")
            if value is not None and key not in _SIZES and abs(value) > _LONGEST_S:
                raise ValueError(f'{column.title}: "{cells[key][:40]}" is too large')
            values[at] = np.nan if value is None else value
        except ValueError as error:
            bad.setdefault(line, str(error))
    return values


def _reader(table: Table, key: str) -> Callable[[str], float]:
    notation, column = table.notation, table.columns[key]
    unit = column.unit if column.unit in SECONDS_OF else None

    def share(text: str) -> float:
        percent = text.endswith("%") or "%" in column.title
        return notation.amount(text.rstrip("% ")) / (100 if percent else 1)

    def seconds(text: str) -> float:
        unlimited = key == "estimate_s" and text.lower() in NO_TIME_LIMIT
        return math.nan if unlimited or is_missing(text) else notation.seconds(text, unit)

    if key in _SIZES:
        return lambda text: sheets.memory(notation, text, column)
    if key == "submit_s":
        return lambda text: notation.time(text, unit)
    return seconds if key.endswith("_s") else share if key == "slowdown" else notation.count


def open_store(context: Context) -> None:
    """Bring the store up to date, or raise if this user may not read every user's jobs."""
    if not context.owns_state:
        raise JobfitError(
            "the store holds every user's jobs; run this as root or the jobfit account, or add --jobs FILE"
        )
    context.catch_up()


def from_store(
    job_histories: Iterable[JobHistory], lookup: Callable[[int, str], Optional[Knowledge]], site: Site, budget: float
) -> Trace:
    """Return a trace of the stored runs, each at its user's own request and with what its signature has learned.

    `budget` is the slowdown that R_opt may cost.
    """
    columns, slowed = _Columns("the store", "widen --since, import a log, or give --jobs FILE"), 0
    for job_history in job_histories:
        if job_history.run is None or (past := past_job(job_history, site)) is None:
            continue
        run, (job, (submitted, _, _)) = job_history.run, past
        knowledge = lookup(run.uid, run.signature) if run.signature else None
        inputs = build_inputs(job.request, job.identity, _LEARNING, History(knowledge), now=None)
        if inputs.barrier(job.request, _LEARNING):
            knowledge = None
        estimates = sorted(knowledge.estimates if knowledge else (), key=lambda e: e.server_type != run.server_type)
        more = _learned(estimates, inputs, site, budget)
        # A run below its demand is longer than it would have been as asked.
        had_mib = min(run.resident_cap_mib or math.inf, (run.granted and run.granted.memory_mib) or math.inf)
        if (job.peak_mib or 0) > had_mib and (unslowed_s := _unslowed_s(estimates)):
            job = job._replace(elapsed_s=min(job.elapsed_s, unslowed_s))
            slowed += 1
        signature = (run.uid, run.signature) if run.signature and not job.identity.unlearnable else None
        columns.add(job, submitted, signature, learn=False, **{**more, "hot": run.usage.hot_mib or more.get("hot")})
    assumed = [*columns.gpu_notes("store"), "every job gets what its signature has learned by today"]
    if slowed:
        assumed.append(f"the time that `tune` saw unslowed stands for {views.counted(slowed, 'run')} below demand")
    hot = views.counted(int((~np.isnan(columns.numbers["hot"])).sum()), "hot set")
    return columns.trace([f"submissions, requests, run times, demand and {hot}, from the store"], assumed)


def _unslowed_s(estimates: Sequence[Estimate]) -> Optional[float]:
    return next((e.evidence.tuned.elapsed_s for e in estimates if e.evidence and e.evidence.tuned), None)


def _learned(
    estimates: Sequence[Estimate], inputs: DecisionInputs, site: Site, budget: float
) -> dict[str, Optional[float]]:
    """Return the learned columns of a job, each from the first of the estimates that has a value for it."""
    more: dict[str, Optional[float]] = {}
    for estimate in reversed(estimates):
        if estimate.predict_mib:
            more["r_predict"] = max(r_predict_for(estimate, inputs)[0], inputs.floor_mib or 0)
        if estimate.hot_mib:
            more["hot"] = estimate.hot_mib
        if not inputs.floor_mib and (best := below_demand.optimum(estimate, budget)):
            more.update(
                r_opt=best.mib, slowdown=best.slowdown, swap_iops=site.server_type(estimate.server_type).swap_iops
            )
    return more


def select(trace: Trace, jobs: Sequence[int]) -> Trace:
    """Return the trace with only the jobs at these positions, in this order."""
    columns = {key: getattr(trace, key)[jobs] for key in _NUMBERS}
    kinds = None if trace.kinds is None else trace.kinds[jobs]
    return replace(trace, names=[trace.names[at] for at in jobs], kinds=kinds, **columns)
