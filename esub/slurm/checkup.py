"""Checks site.yaml against the Slurm cluster on this machine, if there is one."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from jobcache.findings import Finding, note, ok, output_of, problem
from jobcache.site import Site


def check_slurm(site: Site) -> Iterator[Finding]:
    if not shutil.which("scontrol"):
        return
    shown = output_of("scontrol", "show", "config")
    if shown is None:
        yield problem("slurmctld does not answer", "Run: scontrol ping")
    else:
        yield from compare_slurm(site, shown)


def compare_slurm(site: Site, shown: str) -> Iterator[Finding]:
    config = {name: value.strip() for name, value in re.findall(r"^(\w+)\s+= (.*)", shown, re.M)}
    user = config.get("SlurmUser", "").partition("(")[0]
    # On cgroup v2, either constraint turns the reservation into a limit.
    constrained = "yes" in (config.get("ConstrainRAMSpace"), config.get("ConstrainSwapSpace"))
    constrained |= "overmemorykill" in config.get("JobAcctGatherParams", "").lower()
    for key, stated, truth in (
        ("user", site.slurm.user, user),
        ("constrain_ram", str(site.slurm.constrain_ram).lower(), str(constrained).lower()),
    ):
        text = f"slurm.{key} is {stated}"
        yield (
            ok(text)
            if stated == truth
            else problem(f"{text}, but Slurm has {truth}", f"Set it to {truth} in site.yaml")
        )
    if "lua" not in config.get("JobSubmitPlugins", ""):
        yield problem("job_submit.lua is not in use", "Add JobSubmitPlugins=lua to slurm.conf")
    if "lua" not in config.get("CliFilterPlugins", ""):
        yield problem("`srun --mem` can fail inside a resized job", "Add CliFilterPlugins=lua to slurm.conf")
    for hook in ("TaskProlog", "TaskEpilog"):
        path = Path(config.get(hook, ""))
        if not (path.is_file() and os.access(path, os.R_OK) and b"jobfit" in path.read_bytes()):
            yield problem(f"{hook} does not call jobfit", f"Point {hook} at jobfit's script, or call that from yours")
    path = Path(config.get("EpilogSlurmctld", ""))
    if not (path.is_file() and os.access(path, os.R_OK) and b"jobfit" in path.read_bytes()):
        yield note(
            "EpilogSlurmctld does not call jobfit, so no job is requeued", "It must, before any `walltime: planned`"
        )
    if "memory" not in config.get("SelectTypeParameters", "").lower():
        yield note("Slurm does not schedule by memory, so a lower reservation gains nothing", "Use CR_Core_Memory")
    if "cgroup" not in config.get("JobAcctGatherType", ""):
        yield note("on cgroup v1, Slurm then makes no memory cgroup", "Use JobAcctGatherType=jobacct_gather/cgroup")
    if not config.get("VSizeFactor", "0").startswith("0"):
        yield problem("VSizeFactor limits address space by the reservation", "Remove it from slurm.conf")
