"""Checks site.yaml and the hooks against the Slurm cluster on this machine, if there is one."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from esub.slurm import cluster
from jobcore.findings import Finding, note, ok, problem
from jobcore.schedulers import slurm_commands
from jobcore.service import wire
from jobcore.site.cluster import SlurmConfig
from jobcore.site.model import Site
from jobcore.site.paths import Places


def check_slurm(site: Site) -> Iterator[Finding]:
    """Check that scontrol can be found and answers, and compare Slurm's configuration with site.yaml."""
    scontrol = slurm_commands.find(site, "scontrol")
    on_path = shutil.which("scontrol")
    if scontrol is None and site.slurm.directory:
        yield problem(f"there is no scontrol in {site.slurm.directory}", "Correct slurm.directory in site.yaml")
    elif on_path and not site.slurm.directory and not shutil.which("scontrol", path=slurm_commands.USUAL_DIRECTORIES):
        yield problem(
            "the services have no PATH, and will not find scontrol",
            f"Set slurm.directory to {Path(on_path).parent} in site.yaml",
        )
    if scontrol is None:
        return
    shown = slurm_commands.query(site, "scontrol", "show", "config")
    if shown is None:
        yield problem("slurmctld does not answer", "Run: scontrol ping")
    else:
        yield from compare_slurm(site, shown)


def check_limits_service(site: Site, places: Places) -> Iterator[Finding]:
    """Note a worker that has no service to raise Slurm's limits while the sidecar is down."""
    on_slurm_worker = slurm_commands.find(site, "scontrol") and wire.answers(places.sidecar_socket)
    if on_slurm_worker and not places.limits_socket.exists():
        yield note(
            "nothing stands in for the sidecar, so a lowered job that starts while that is down keeps Slurm's limits",
            "Run: systemctl enable --now jobfit-limits.socket",
        )


def compare_slurm(site: Site, shown: str) -> Iterator[Finding]:
    """Compare site.yaml and the hooks with `shown`, the output of `scontrol show config`."""
    settings = cluster.parse_settings(shown)
    user, text = settings.get("SlurmUser", "").partition("(")[0], f"slurm.user is {site.slurm.user}"
    if user == site.slurm.user:
        yield ok(text)
    else:
        yield problem(f"{text}, but Slurm has {user}", f"Set it to {user} in site.yaml")
    yield from _limits(site, cluster.parse_config(shown))
    yield from _hooks(settings)
    if "memory" not in settings.get("SelectTypeParameters", "").lower():
        yield note("Slurm does not schedule by memory, so a lower reservation gains nothing", "Use CR_Core_Memory")
    if "cgroup" not in settings.get("JobAcctGatherType", ""):
        yield note("on cgroup v1, Slurm then makes no memory cgroup", "Use JobAcctGatherType=jobacct_gather/cgroup")


def _limits(site: Site, config: SlurmConfig) -> Iterator[Finding]:
    if config.forbids_lowering:
        yield problem(f"no job is lowered, since {config.forbids_lowering}", "Change that in slurm.conf")
    else:
        yield ok("Slurm's settings let jobs be lowered")
    allowed_pct = site.slurm.allowed_pct(config.limit_pct)
    if config.constrains and allowed_pct < config.limit_pct:
        yield note(
            f"AllowedRAMSpace={config.limit_pct} is not needed, and each job is held to {allowed_pct}% of its request",
            f"Once every node runs this release, you can set AllowedRAMSpace back to {allowed_pct} in cgroup.conf",
        )
    if config.constrains and site.slurm.ceilings_asked:
        yield note("slurm.constrain_ram is false, but Slurm limits memory", "Remove the key: jobfit asks Slurm")


def _hooks(settings: Mapping[str, str]) -> Iterator[Finding]:
    directory = Path(settings.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    for setting, name, harm in (
        ("JobSubmitPlugins", "job_submit.lua", "job_submit.lua is not in use"),
        ("CliFilterPlugins", "cli_filter.lua", "no job gets fewer CPUs, and `srun --mem` can fail in a resized job"),
    ):
        if "lua" not in settings.get(setting, ""):
            yield problem(harm, f"Add {setting}=lua to slurm.conf")
        elif (directory / name).is_file() and not _calls_jobfit(str(directory / name)):
            yield problem(f"{directory / name} lacks jobfit's lines", f"Run: jobfit install slurm {directory}")
    own = directory / "job_submit.lua"
    if _calls_jobfit(str(own)) and not _calls_jobfit(str(own), b"jobfit.modify"):
        yield note(
            f"{own} does not call jobfit.modify, so `scontrol update` escapes the policy",
            f"Run: jobfit install slurm {directory}",
        )
    for hook in ("TaskProlog", "TaskEpilog"):
        if not _calls_jobfit(settings.get(hook, ""), directory=directory):
            yield problem(f"{hook} does not call jobfit", f"Point {hook} at jobfit's script, or call that from yours")
    if not _calls_jobfit(settings.get("EpilogSlurmctld", ""), directory=directory):
        yield note(
            "EpilogSlurmctld does not call jobfit, so no job is requeued", "It must, before any `walltime: planned`"
        )


def _calls_jobfit(paths: str, name: bytes = b"jobfit", *, directory: Path = Path()) -> bool:
    """Return whether any of these files, one on each line and each perhaps a pattern, names jobfit outside a comment.

    A file that is named without a path, so that a configless Slurm ships it, lies in `directory`, beside slurm.conf.
    """
    for pattern in paths.splitlines():
        for path in (directory / Path(pattern).parent).glob(Path(pattern).name or "?"):
            with contextlib.suppress(OSError):
                lines = map(bytes.strip, path.read_bytes().splitlines())
                if any(name in line and not line.startswith((b"#", b"--")) for line in lines):
                    return True
    return False
