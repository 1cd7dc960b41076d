"""Counts the GPUs in Slurm's lists of generic resources."""

from __future__ import annotations

import re


def gpus_in(gres: str) -> int:
    """Count the GPUs in a text such as gpu:a100:2(S:0-1),gpu:v100:1,mps:200."""
    total = 0
    for part in re.sub(r"\([^()]*\)", "", gres).split(","):
        kind, *rest = re.split("[:=]", re.sub(r"^gres[:/]", "", part.strip()))
        if kind.lower() == "gpu":
            total += int(rest[-1]) if rest and rest[-1].isdecimal() and len(rest[-1]) < 10 else 1
    return total
