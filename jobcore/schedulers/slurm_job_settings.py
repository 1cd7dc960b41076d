"""The words with which `scontrol update` gives a waiting job other CPUs or memory."""

from __future__ import annotations

import re
from collections.abc import Sequence

PER_GPU = re.compile(r"((?:gres[:/])?gpu(?::[\w.-]+)?[:=])([1-9]\d*)", re.A)  # its spelling differs between releases


def for_cpus(cpus: int, per_task: int, tres_per_task: Sequence[str]) -> list[str]:
    """Return the settings that give a one-node job `cpus`. Slurm takes the largest of them, so all must change.

    `tres_per_task` has that field of the job, or of each waiting element of its array.
    """
    settings = [f"CPUsPerTask={per_task}", f"MinCPUsNode={per_task}", f"NumCPUs={cpus}"]
    # Since 23.11 there is a copy in TresPerTask. Where that also names GPUs, 24.11 updates it for only one element
    # of an array, so it is left to TaskProlog to correct the job's variable.
    if tres_per_task and all(re.fullmatch(r"cpu[:=]\d+", copy) for copy in tres_per_task):
        settings.append(f"TresPerTask={tres_per_task[0][:4]}{per_task}")
    return settings


def for_memory(per: str, each_mib: int, mem_per_tres: str) -> list[str]:
    """Return the setting for the memory of each host, CPU or GPU. There is none if the job has lost `mem_per_tres`."""
    if per != "gpus":
        return [f"{'MinMemoryCPU' if per == 'cpus' else 'MinMemoryNode'}={each_mib}"]
    written = PER_GPU.fullmatch(mem_per_tres)
    return [f"MemPerTres={written[1]}{each_mib}"] if written else []
