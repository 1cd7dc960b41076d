"""Netlink sockets, and what the kernel reports over them: each new task, and the record of each thread."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Optional

from jobstarter.kernel import procfs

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
Record = tuple[int, ...]

# Name, format and offset in struct taskstats. A record holds the fields in this order.
_FIELDS = (
    ("exit_status", "I", 4),
    ("cpu_delay", "Q", 24),
    ("blkio_delay", "Q", 40),
    ("swapin_count", "Q", 48),
    ("swapin_delay", "Q", 56),
    ("virtual", "Q", 72),  # cpu_run_virtual_total: the running time that schedstat shows
    ("pid", "I", 128),
    ("user_us", "Q", 152),
    ("system_us", "Q", 160),
    ("high_water_kib", "Q", 200),
    ("read_chars", "Q", 216),
    ("write_chars", "Q", 224),
    ("read_bytes", "Q", 248),
    ("write_bytes", "Q", 256),
    ("freepages_delay", "Q", 320),
    ("thrashing_delay", "Q", 336),  # since version 9
    ("compact_delay", "Q", 360),  # since version 11
)
NAMES = tuple(name for name, _, _ in _FIELDS)
EXIT_STATUS, PID, HIGH_WATER = (NAMES.index(name) for name in ("exit_status", "pid", "high_water_kib"))
COUNTERS = tuple(name for name in NAMES if name not in ("exit_status", "pid", "high_water_kib"))

_NETLINK_GENERIC, _CONTROLLER, _ERROR = 16, 0x10, 2
_REQUEST, _ACKNOWLEDGE = 1, 4
_GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 3, 1, 2
_GET, _BY_PID, _REGISTER, _DEREGISTER = 1, 1, 3, 4
_STATS, _FOR_THREAD = 3, 4
_PAYLOAD = HEADER.size + 4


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


def layout(version: int, length: int, start: int = 0) -> struct.Struct:
    """Return the struct that unpacks a record at `start`, without the last fields if the kernel is too old."""
    # Version 15 (Linux 6.14) put a maximum and a minimum after each delay; version 16 moved them to the end.
    widened = [offset for name, _, offset in _FIELDS if name.endswith("_delay")] if version == 15 else []
    text, position = "=", 0
    for _, code, offset in _FIELDS:
        offset += 16 * sum(offset > delay for delay in widened)
        if offset + struct.calcsize(code) > length:
            break
        text += f"{start + offset - position}x{code}"
        position = start + offset + struct.calcsize(code)
    return struct.Struct(text)


@dataclass(frozen=True)
class Span:
    """Where a struct taskstats lies in a message, and its version."""

    version: int
    start: int
    length: int


def find_record(message: bytes) -> Span:
    """Locate the thread's own record.

    The last thread of a process brings a second one for all threads, which would count twice.
    """
    for kind, start, end in attributes(message, _PAYLOAD, len(message)):
        if kind == _FOR_THREAD:
            for inner, first, last in attributes(message, start, end):
                if inner == _STATS:
                    return Span(int.from_bytes(message[first : first + 2], sys.byteorder), first, last - first)
    raise OSError("taskstats sent no record")


class Taskstats:
    """A connection to taskstats, which needs CAP_NET_ADMIN. Its socket `exits` is readable once a thread has exited."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as cleanup:
            self._queries = cleanup.enter_context(open_socket(_NETLINK_GENERIC))
            self.exits = cleanup.enter_context(open_socket(_NETLINK_GENERIC))
            reply = _request(self._queries, _CONTROLLER, _GET_FAMILY, _FAMILY_NAME, b"TASKSTATS\0")
            start = next(s for kind, s, _ in attributes(reply, _PAYLOAD, len(reply)) if kind == _FAMILY_ID)
            self._family = int.from_bytes(reply[start : start + 2], sys.byteorder)
            span = find_record(self._ask(os.getpid()))
            self.version, self._layout = span.version, layout(span.version, span.length, span.start)
            self._cpus = procfs.read("/sys/devices/system/cpu/possible").strip() + b"\0"
            _request(self.exits, self._family, _GET, _REGISTER, self._cpus, _ACKNOWLEDGE)
            cleanup.pop_all()

    def query(self, tid: int) -> Optional[Record]:
        """Return the counters of a live thread so far, or None if it is gone."""
        try:
            return self._layout.unpack_from(self._ask(tid))
        except OSError:
            return None

    def drain(self) -> tuple[list[Record], bool]:
        """Return the waiting records of threads that have exited, and whether the kernel dropped any."""
        return drain(self.exits, self._layout)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            _request(self.exits, self._family, _GET, _DEREGISTER, self._cpus, _ACKNOWLEDGE)
        self.exits.close()
        self._queries.close()

    def _ask(self, tid: int) -> bytes:
        return _request(self._queries, self._family, _GET, _BY_PID, struct.pack("=I", tid))


def _request(connection: socket.socket, family: int, command: int, kind: int, value: bytes, flags: int = 0) -> bytes:
    """Send a request and return the reply. The kernel answers within the send, so there is no wait."""
    payload = bytes([command, 1, 0, 0]) + attribute(kind, value)
    connection.send(message(family, _REQUEST | flags, payload))
    reply = connection.recv(1 << 13)
    code = -struct.unpack_from("=i", reply, HEADER.size)[0]
    if HEADER.unpack_from(reply)[1] == _ERROR and code:
        raise OSError(code, os.strerror(code))
    return reply
