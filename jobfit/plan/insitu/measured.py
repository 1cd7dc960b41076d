"""What one iteration of a program needs, by the measured runs of its signature."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from jobcache.learning.samples import is_usable, need_mib
from jobcore.records import Run
from jobfit.output.views import counted


@dataclass(frozen=True)
class Measured:
    figures: dict[str, float]  # by the spec's keys, in core-seconds, MiB and bytes. One that is unknown is absent
    origin: str


def measure(signature: str, runs: Sequence[Run], iterations: int) -> Measured:
    """`runs` are the latest, newest first, of `iterations` each. Raises ValueError if they do not tell enough."""
    usable = [run for run in runs if is_usable(run)]
    if not usable:
        doubt = next((f" (one is incomplete: {run.incomplete[0]})" for run in runs if run.incomplete), "")
        raise ValueError(f"no recent run of {signature} ended well and was measured whole{doubt}; give the figures")
    most_mib = max(map(need_mib, usable))
    if any(run.ending.for_memory for run in runs[: runs.index(usable[0])]):
        raise ValueError(
            f"a run of {signature} has since been killed for memory, so its need is unknown; "
            "run it with more, or give the figures"
        )
    figures: dict[str, float] = {"memory": max(math.ceil(most_mib), 1)}
    if cpu_s := [run.usage.cpu_s for run in usable if run.usage.cpu_s]:
        figures = {"work": statistics.median(cpu_s) / iterations, **figures}
    if read := [run.usage.read_chars for run in usable if run.usage.read_chars is not None]:
        figures["input"] = statistics.median(read) / iterations
    return Measured(figures, f"{counted(len(usable), 'run')} of {signature}, each {counted(iterations, 'iteration')}")
