"""Messages on the local sockets, simple enough for a hook that imports nothing and for Lua.

A message is its length as eight ASCII digits, then names and values, all separated by NUL. A client whose
first name is `waits` gets a PROGRESS byte now and then until its reply comes, and so tells busy from hung.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

HEADER = 8
MAX_REQUEST_BYTES = 1 << 20
MAX_FIELDS = 1000
WAITS, PROGRESS = b"waits\0", b"."
Message = dict[str, str]


def pack(message: Mapping[str, str]) -> bytes:
    """Encode a message, with its length before it."""
    body = "\0".join(map("\0".join, message.items())).encode("utf-8", "surrogateescape")
    return b"%08d%b" % (len(body), body)


def unpack(body: bytes) -> Message:
    """Decode a message from which the length has been taken off."""
    parts = body.decode("utf-8", "surrogateescape").split("\0")
    return dict(zip(parts[::2], parts[1::2]))


def prefixed(message: Mapping[str, str], prefix: str) -> Message:
    """Return the fields whose names start with the prefix, with the prefix taken off."""
    found, length = {}, len(prefix)
    for name in message:
        if prefix in name and name[:length] == prefix:  # the first test is the quicker
            found[name[length:]] = message[name]
    return found


@contextlib.contextmanager
def address(path: Path) -> Iterator[str]:
    """Yield a name for the socket that fits the kernel's 108 bytes, however deep its directory lies."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def call(path: Path, message: Mapping[str, str], timeout_s: float | None) -> Message:
    """Send a message to a service and return its reply. Raises OSError unless a whole reply comes."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        with address(path) as name:
            connection.connect(name)
        connection.sendall(pack(message))
        data = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    if data[:HEADER] != b"%08d" % (len(data) - HEADER):
        raise ConnectionError(f"{path}: no proper reply")
    return unpack(data[HEADER:])


def answers(path: Path) -> bool:
    """Return whether a service answers a ping on this socket."""
    try:
        return call(path, {"op": "ping"}, 2.0).get("status") == "ok"
    except OSError:
        return False


def from_fields(fields: Mapping[bytes, bytes]) -> Message:
    """Decode a message that a hook holds as bytes."""
    return unpack(b"\0".join(part for pair in fields.items() for part in pair))


def to_fields(message: Message) -> dict[bytes, bytes]:
    """Encode a message's names and values as the bytes that a hook holds."""
    return {
        name.encode("utf-8", "surrogateescape"): value.encode("utf-8", "surrogateescape")
        for name, value in message.items()
    }
