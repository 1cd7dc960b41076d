"""Netlink sockets and messages, and the process connector, which reports every new process and thread over them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import socket
import struct
from collections.abc import Iterator

HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 32 << 20  # a bound on the kernel's memory, taken only while events wait
_MAX_BATCH = 200_000
Fork = tuple[int, ...]  # the parent's process id, the new task's id, the new task's process id

_NETLINK_CONNECTOR, _PROCESS_EVENTS, _DONE = 11, 1, 3
_LISTEN, _IGNORE, _FORK = 1, 2, 1
_EVENT = HEADER.size + 20  # after struct cn_msg
_LAYOUT = struct.Struct(f"={_EVENT + 20}xIII")
_SO_ATTACH_FILTER = 26


def open_socket(protocol: int, groups: int = 0) -> socket.socket:
    """Open a non-blocking socket with a large receive buffer, which needs CAP_NET_ADMIN."""
    connection = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, protocol)
    try:
        connection.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        connection.bind((0, groups))
    except OSError:
        connection.close()
        raise
    connection.setblocking(False)
    return connection


def message(kind: int, flags: int, payload: bytes) -> bytes:
    """Pack a payload behind a netlink header."""
    return HEADER.pack(HEADER.size + len(payload), kind, flags, 0, 0) + payload


def attribute(kind: int, value: bytes) -> bytes:
    """Pack an attribute, padded to a multiple of four bytes."""
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + b"\0" * (-len(value) % 4)


def attributes(data: bytes, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the kind of each attribute, and where its value starts and ends."""
    while start + _ATTRIBUTE.size <= end:
        length, kind = _ATTRIBUTE.unpack_from(data, start)
        if length < _ATTRIBUTE.size:
            return
        yield kind & 0x3FFF, start + _ATTRIBUTE.size, start + length
        start += (length + 3) & ~3


def drain(connection: socket.socket, layout: struct.Struct) -> tuple[list[tuple[int, ...]], bool]:
    """Return every waiting message unpacked, and whether the kernel dropped any."""
    buffer = bytearray(layout.size)  # the rest of a longer message is cut off
    records: list[tuple[int, ...]] = []
    receive, unpack, add, size, lost = connection.recv_into, layout.unpack, records.append, layout.size, False
    while len(records) < _MAX_BATCH:
        try:
            for _ in range(_MAX_BATCH):
                if receive(buffer) == size:
                    add(unpack(buffer))
        except BlockingIOError:
            break
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            lost = True
    return records, lost


class Connector:
    """A subscription to the node's fork events. The socket `events` becomes readable when some wait."""

    def __init__(self) -> None:
        self.events = open_socket(_NETLINK_CONNECTOR, _PROCESS_EVENTS)
        try:
            _keep_only_forks(self.events)
            self._control(_LISTEN)
        except OSError:
            self.events.close()
            raise

    def drain(self) -> tuple[list[Fork], bool]:
        """Return the waiting fork events, and whether the kernel dropped any."""
        return drain(self.events, _LAYOUT)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control(_IGNORE)
        self.events.close()

    def _control(self, operation: int) -> None:
        self.events.send(message(_DONE, 0, struct.pack("=IIIIHHI", _PROCESS_EVENTS, 1, 0, 0, 4, 0, operation)))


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
