"""What a replay had to assume or could not judge, for whoever is to believe its figures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Optional

from jobcore.site.model import Site
from jobfit.output import views
from jobfit.plan.replay.engine import Result
from jobfit.plan.replay.timelines import Timelines


def of_results(results: Sequence[Result], site: Site, *, request_given: bool) -> Iterator[str]:
    first = results[0]
    if first.assumed and not request_given:
        yield (
            "no job has a memory request, so each is taken to have asked for 16 GB; set that with --request, "
            "or name the file's column request_mib"
        )
    if count := first.without_cpu_use:
        yield (
            f"no CPU use is recorded for {views.counted(count, 'job')} with several CPUs, so none is saved; "
            "add TotalCPU to sacct's fields, or a column %cpu or cpu_time"
        )
    if count := first.above_node:
        yield f"larger than the node, and so counted as more than one: {views.counted(count, 'job')}; see --node"
    if first.lowered_with_steps and not (site.slurm.config or site.slurm.constrain_ram):
        yield (
            f"lowered though they start steps: {views.counted(first.lowered_with_steps, 'job')}. Where Slurm limits "
            "memory, that takes AllowedRAMSpace=1000; use --from slurm, or set slurm.constrain_ram in site.yaml"
        )
    for (rule, key), count in (entry for result in results for entry in result.effects.unjudged.items()):
        yield f'rule "{rule}" is left out for {views.counted(count, "job")}, whose `{key}` is not recorded'


def of_timelines(timelines: Timelines, results: Sequence[Result], follow: Optional[str]) -> Iterator[str]:
    first = results[0]
    if without := max(first.total.jobs + sum(first.left_out.values()) - first.with_timeline, 0):
        yield f"{timelines.path}: no samples of {views.counted(without, 'job')}; its ids must be those of the log"
    if not follow:
        yield "no running job is changed; for that, add --follow both or --follow down"
    elif first.with_timeline and not any(result.followable for result in results):
        yield "no job is followed; that takes a rule with `follow_running: true`, as in the policy lean"
