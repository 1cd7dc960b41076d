"""Reads and changes the GPUs in a job's TRES strings, such as gres/gpu:a100:2, in every release's spelling."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Optional

from esub.request import distinct_names

SCOPES = ("job", "node", "socket", "task")  # after tres_per_
# What sbatch tells the job's own srun of each field, which then asks for as much.
VARIABLES = {
    "tres_per_job": "SLURM_GPUS",
    "tres_per_node": "SLURM_GPUS_PER_NODE",
    "tres_per_socket": "SLURM_GPUS_PER_SOCKET",
    "tres_per_task": "SLURM_GPUS_PER_TASK",
    "cpus_per_tres": "SLURM_CPUS_PER_GPU",
}
_ENTRY = re.compile(
    r"(?P<name>(?:^|,)(?:gres[:/])?gpu(?::(?P<type>\d+(?=[:=])|[\d.]*[A-Za-z_][^:,=]*))?)"
    r"(?:(?P<sign>[:=])(?P<count>\d{1,9}))?(?=,|$)"
)


def count(text: Optional[str]) -> Optional[int]:
    """Return the sum of the GPU entries in a TRES string, or None if it is 0."""
    if not text:
        return None
    return sum(int(entry["count"] or 1) for entry in _ENTRY.finditer(text)) or None


def entries(description: Mapping[str, str]) -> list[re.Match[str]]:
    """Return the entries that ask for at least one GPU, in any scope."""
    found = (entry for scope in SCOPES for entry in _ENTRY.finditer(description.get(f"tres_per_{scope}", "")))
    return [entry for entry in found if int(entry["count"] or 1)]


def types(description: Mapping[str, str]) -> tuple[str, ...]:
    return distinct_names(entry["type"] for entry in entries(description))


def with_count(text: str, number: int) -> str:
    return _ENTRY.sub(lambda entry: f"{entry['name']}{entry['sign'] or ':'}{number}", text)


def variables(changes: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Return new values for the job's GPU variables, which have to follow these changes to its description."""
    return {
        name: re.sub(r"\d+$", str(count(changes[field])), inherited[name])
        for field, name in VARIABLES.items()
        if count(changes.get(field)) and inherited.get(name)
    }
