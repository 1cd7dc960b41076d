"""Makes sure that one sidecar at a time is on duty for a node, and that systemd restarts one that hangs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
from pathlib import Path
from typing import Optional

from jobcore.errors import JobfitError
from jobcore.service import wire

_HANDOVER_S = 60.0


def take(home: Path, stand_in_socket: Optional[Path]) -> int:
    """Lock the sidecar's directory, and return the descriptor that holds the lock.

    Given its socket, a stand-in that has the lock is asked to make way. Raises JobfitError if the lock stays taken.
    """
    end = time.monotonic() + (_HANDOVER_S if stand_in_socket else 0.5)  # `is_vacant` has it for a moment
    while (descriptor := _lock(home)) is None:
        if time.monotonic() > end:
            raise JobfitError(f"{home}: another sidecar is on duty; stop that one first")
        if stand_in_socket:
            with contextlib.suppress(OSError):
                wire.call(stand_in_socket, {"op": "make-way"}, 2.0)
        time.sleep(0.05)
    return descriptor


def is_vacant(home: Path) -> bool:
    """Return whether no sidecar is on duty."""
    try:
        descriptor = _lock(home)
    except FileNotFoundError:
        return True
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def show_life() -> None:
    """Tell systemd's watchdog that this service has not hung."""
    address = os.environ.get("NOTIFY_SOCKET")
    if address and os.environ.get("WATCHDOG_PID") == str(os.getpid()):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, address.replace("@", "\0", 1))


def wake(socket_path: Path) -> None:
    """Have systemd start the service of this socket, if it does not run. It does not wait for that."""
    with contextlib.suppress(OSError):
        wire.call(socket_path, {"op": "ping"}, 0.005)


def _lock(home: Path) -> Optional[int]:
    descriptor = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
