"""Fork events from the kernel's process connector, for processes and threads alike."""

from __future__ import annotations

import contextlib
import ctypes
import socket
import struct

from jobstarter.kernel import netlink

Fork = tuple[int, ...]  # the parent's process id, the new task's id, the new task's process id

_NETLINK_CONNECTOR, _PROCESS_EVENTS, _DONE = 11, 1, 3
_LISTEN, _IGNORE, _FORK = 1, 2, 1
_EVENT = netlink.HEADER.size + 20  # after struct cn_msg
_LAYOUT = struct.Struct(f"={_EVENT + 20}xIII")
_SO_ATTACH_FILTER = 26


class Connector:
    """A subscription to the node's fork events. The socket `events` becomes readable when some wait."""

    def __init__(self) -> None:
        self.events = netlink.open_socket(_NETLINK_CONNECTOR, _PROCESS_EVENTS)
        try:
            _keep_only_forks(self.events)
            self._control(_LISTEN)
        except OSError:
            self.events.close()
            raise

    def drain(self) -> tuple[list[Fork], bool]:
        """The waiting fork events, and whether the kernel dropped any."""
        return netlink.drain(self.events, _LAYOUT)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control(_IGNORE)
        self.events.close()

    def _control(self, operation: int) -> None:
        self.events.send(netlink.message(_DONE, 0, struct.pack("=IIIIHHI", _PROCESS_EVENTS, 1, 0, 0, 4, 0, operation)))


def _keep_only_forks(connection: socket.socket) -> None:
    """Attach a classic BPF filter that drops exec and exit events, which would double the work and add nothing."""
    load_word, jump_if_equal, give = 0x20, 0x15, 0x06
    program = [
        (load_word, 0, 0, _EVENT),
        (jump_if_equal, 0, 1, socket.htonl(_FORK)),
        (give, 0, 0, 0xFFFF),
        (give, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    connection.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
