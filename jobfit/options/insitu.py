"""The options of insitu."""

from __future__ import annotations

import argparse
from pathlib import Path

from jobcore.schedulers.traits import REGISTRY
from jobfit.options import values


def add_insitu(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option(
        "--spec", type=Path, required=True, metavar="FILE", help="the nodes, the simulation and its analyses, in YAML"
    )
    option("--on", type=str.lower, choices=tuple(REGISTRY), help="print only this scheduler's request")
    option("--user", help="whose signatures (for root and the jobfit account)")
    option("--plot", type=values.OutputPath, metavar="FILE", help="draw the split there (.png, .svg or .pdf)")
