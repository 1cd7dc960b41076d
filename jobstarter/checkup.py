"""Checks what this node's kernel and scheduler offer the sidecar. It harms no job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from jobcore.findings import Finding, note, ok, problem
from jobcore.records import DISK, ZRAM
from jobcore.site.model import DEFAULT_SERVER_TYPE, Site
from jobcore.site.paths import Places
from jobcore.units import MIB, format_mib
from jobstarter.cgroups import hierarchy
from jobstarter.kernel import numa, nvml, procfs, swap
from jobstarter.measure.tracking import open_tracker
from jobstarter.schedulers import registry

_DRIVER_PATIENCE_S = 10.0


def check_node(site: Site) -> Iterator[Finding]:
    """Check taskstats, delay accounting, swap and cgroups, and what site.yaml says of this node."""
    with contextlib.closing(open_tracker()) as tracker:
        if tracker.limitation:
            yield note(tracker.limitation, "On a worker, run doctor and the sidecar as root")
        else:
            yield ok("taskstats and the process connector answer")
    if procfs.delay_accounting_is_on():
        yield ok("delay accounting is on")
    else:
        yield problem("delay accounting is off, so swap delay is unknown", "Run: sysctl kernel.task_delayacct=1")
    yield from _gpus()
    yield from _swap()
    yield from _cgroups(site, bool(swap.devices()))
    host = os.uname().nodename
    if site.server_types and site.server_type_of(host) == DEFAULT_SERVER_TYPE:
        yield note(f"{host} belongs to no server type", "If it runs jobs, add it to server_types in site.yaml")
    if missing := set(site.node.system_cpus) - numa.online_cpus():
        yield problem(f"node.system_cpus names CPU {min(missing)}, which is not online", "Correct it in site.yaml")


def check_control(scheduler: str, site: Site, places: Places) -> Iterator[Finding]:
    """Try the rights that the sidecar needs from this scheduler. It finds nothing on a machine that is no worker."""
    return registry.get(scheduler).control(site, places, "").check()


def _gpus() -> Iterator[Finding]:
    """Check that the use of NVIDIA's GPUs can be read. With neither driver nor library it finds nothing."""
    if not nvml.is_installed():
        if os.path.exists("/dev/nvidiactl"):
            yield note("the use of this node's GPUs is unknown", "Install nvidia-ml-py for jobfit's Python")
        return
    devices = nvml.read_once(_DRIVER_PATIENCE_S)
    if devices is None:
        yield note("NVML does not answer, so the use of GPUs is unknown", "On a node with GPUs, check nvidia-smi")
    elif unknown := sum(device.util_pct is None for device in devices):
        yield note(f"{unknown} of {len(devices)} GPUs give no utilisation, as under MIG, so their jobs' is unknown")
    else:
        yield ok(f"NVML answers for {len(devices)} GPUs")


def _swap() -> Iterator[Finding]:
    tier = swap.tier()
    if tier is None:
        yield note(
            "there is no swap, so no job goes below its demand",
            "For R_opt, add swap on a fast disk, or with no disk run: modprobe zram && "
            "disk=$(zramctl --find --algorithm lz4 --size SIZE_OF_MEMORY) && mkswap $disk && swapon $disk && "
            "sysctl vm.page-cluster=0",
        )
        return
    how = {DISK: "on disk", ZRAM: "compressed in memory by zram"}.get(tier, "on disk, behind zswap")
    yield ok(f"swap: {format_mib(procfs.meminfo()['SwapTotal'] / MIB)}, {how}")
    if tier == ZRAM and swap.zswap_is_on():
        yield note("zswap is on in front of zram, so pages are compressed twice", f"Run: echo 0 >{swap.ZSWAP_SWITCH}")
    if tier == ZRAM and procfs.read("/proc/sys/vm/page-cluster").strip() != b"0":
        yield note("swap reads ahead, which on zram only costs CPU time", "Run: sysctl vm.page-cluster=0")


def _cgroups(site: Site, has_swap: bool) -> Iterator[Finding]:
    points = hierarchy.mounts()
    unified = points.get(hierarchy.UNIFIED)
    if site.node.cgroup == "off":
        yield note("node.cgroup is off: demand comes from /proc, jobs are held by SIGSTOP, and there is no guard")
    elif "memory" in points:
        yield ok("cgroup v1")
        if "freezer" not in points:
            yield problem("the freezer controller is not mounted, so the guard cannot act", "Mount it")
        if has_swap and not (points["memory"] / "memory.memsw.usage_in_bytes").exists():
            yield problem("swap is not accounted to cgroups, so demand would be too low", "Boot with swapaccount=1")
    elif unified and b"memory" in procfs.read(unified / "cgroup.controllers").split():
        yield ok("cgroup v2")
        if not procfs.read("/proc/pressure/memory"):
            yield note("PSI is off, so runs have no pressure figures", "Boot with psi=1")
    else:
        yield problem("no cgroup hierarchy has the memory controller", "Boot with cgroup_enable=memory")
