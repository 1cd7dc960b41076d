"""Where this machine's swapped pages go, and how much memory they still take there."""

from __future__ import annotations

import os
from typing import Optional

from jobcore.records import DISK, ZRAM, ZSWAP
from jobstarter.kernel import procfs

ZSWAP_SWITCH = "/sys/module/zswap/parameters/enabled"
_UNKNOWN_SHARE = 0.5  # zswap shows its pool only in debugfs before Linux 5.19
RESERVE = 0.1  # of swap, which jobfit does not count on


def devices() -> list[str]:
    """Return the swap areas, in the order in which the kernel fills them."""
    rows = [line.split() for line in os.fsdecode(procfs.read("/proc/swaps")).splitlines()[1:]]
    return [row[0] for row in sorted(rows, key=lambda row: -int(row[-1]))]


def is_wanted() -> bool:
    """Return whether vm.swappiness lets the kernel use swap."""
    return procfs.read("/proc/sys/vm/swappiness").strip() != b"0"


def is_zram(device: str) -> bool:
    return device.startswith("/dev/zram")


def zswap_is_on() -> bool:
    return procfs.read(ZSWAP_SWITCH).strip() == b"Y"


def tier() -> Optional[str]:
    """Return where swapped pages go first: DISK, ZSWAP or ZRAM, or None with no swap."""
    areas = devices()
    if not areas:
        return None
    if is_zram(areas[0]):
        return ZRAM
    return ZSWAP if zswap_is_on() else DISK


def zram_bytes() -> tuple[int, int]:
    """Return the bytes that the zram swap devices hold, and the memory that they take for it."""
    stats = [procfs.read(f"/sys/block/{os.path.basename(name)}/mm_stat").split() for name in devices() if is_zram(name)]
    return sum(int(stat[0]) for stat in stats if stat), sum(int(stat[2]) for stat in stats if stat)


def pool_share(of_tier: Optional[str]) -> float:
    """Return the memory that a swapped page still takes, as a share of a page, over the whole machine."""
    if of_tier == ZRAM:
        held, taken = zram_bytes()
    elif of_tier == ZSWAP:
        machine = procfs.meminfo()
        if "Zswap" not in machine:
            return _UNKNOWN_SHARE
        held, taken = machine["SwapTotal"] - machine["SwapFree"], machine["Zswap"]
    else:
        return 0.0
    return min(taken / held, 1.0) if held else 0.0
