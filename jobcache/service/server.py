"""The socket loop of the submit service and the sidecar. It never waits for any one client."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from filelock import FileLock, Timeout

from jobcache.errors import JobfitError
from jobcache.service import wire

CLIENT_PATIENCE_S = 10.0
MAX_CLIENTS = 800
MAX_CLIENTS_PER_USER = 200
MAX_BUFFERED_BYTES = 32 << 20
_CREDENTIALS = struct.Struct("iII")
_SYSTEMD_SOCKET = 3
_ACCEPTS = 16  # in one round of the loop
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Client:
    pid: int
    uid: int
    gid: int
    connection: socket.socket
    since: float
    received: bytearray = field(default_factory=bytearray)
    unsent: Optional[memoryview] = None
    waiting: bool = False  # for us: its request is whole, and the handler will reply later


Handler = Callable[[Client, wire.Message], Optional[Mapping[str, str]]]


class Server:
    """One request and one reply for each connection. A handler that returns None calls `reply` later."""

    def __init__(self, path: Path, handler: Handler) -> None:
        self._path, self._handler = path, handler
        self._lock = FileLock(path.with_suffix(".lock"), timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise JobfitError(f"{path}: another service is listening there; stop that one first") from None
        self._inherited = os.environ.get("LISTEN_PID") == str(os.getpid())
        self._listener = socket.socket(fileno=_SYSTEMD_SOCKET) if self._inherited else _listen(path)
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._clients: dict[int, Client] = {}  # oldest first
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._buffered = 0
        self.watch(self._listener.fileno(), self._accept)
        self.watch(self._wake.fileno(), self._run_calls)

    def watch(self, descriptor: int, reader: Callable[[], None]) -> None:
        self._readers[descriptor] = reader
        self._epoll.register(descriptor, select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def call_soon(self, function: Callable[[], None]) -> None:
        """Run it in the loop. This is the one method for other threads and signal handlers."""
        self._calls.append(function)
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def poll(self, timeout_s: float) -> None:
        for descriptor, _ in self._epoll.poll(max(timeout_s, 0)):
            if reader := self._readers.get(descriptor):
                reader()
            elif client := self._clients.get(descriptor):
                self._serve(client)
        if self._clients:
            stale = time.monotonic() - CLIENT_PATIENCE_S
            for client in [client for client in self._clients.values() if client.since < stale and not client.waiting]:
                self._drop(client)

    def reply(self, client: Client, message: Mapping[str, str]) -> None:
        if client.connection.fileno() >= 0:
            client.waiting, client.since, client.unsent = False, time.monotonic(), memoryview(wire.pack(message))
            self._serve(client)

    def close(self) -> None:
        if not self._inherited:
            self._path.unlink(missing_ok=True)
        for client in list(self._clients.values()):
            self._drop(client)
        for resource in (self._listener, self._wake, self._waker, self._epoll):
            resource.close()
        self._lock.release()

    def _run_calls(self) -> None:
        self._wake.recv(4096)
        while self._calls:
            self._calls.popleft()()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS):
            try:
                connection, _address = self._listener.accept()
            except OSError:
                return
            connection.setblocking(False)
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, gid = _CREDENTIALS.unpack(credentials)
            # Most requests are already whole, and never need the epoll set.
            self._serve(Client(pid, uid, gid, connection, time.monotonic()))

    def _serve(self, client: Client) -> None:
        try:
            if client.unsent is None:
                self._receive(client)
            else:
                client.unsent = client.unsent[client.connection.send(client.unsent, socket.MSG_NOSIGNAL) :]
                if client.unsent:
                    self._park(client, select.EPOLLOUT)
                else:
                    self._drop(client)
        except BlockingIOError:
            self._park(client, select.EPOLLIN if client.unsent is None else select.EPOLLOUT)
        except OSError:
            self._drop(client)

    def _receive(self, client: Client) -> None:
        data = client.connection.recv(1 << 16)
        if not data or client.waiting:
            self._drop(client)
            return
        client.received += data
        self._buffered += len(data)
        header = client.received[: wire.HEADER]
        if not header.isdigit() or int(header) > wire.MAX_REQUEST_BYTES:
            self.reply(client, {"status": "error", "error": "not a request, or a request over 1 MiB"})
        elif len(client.received) < wire.HEADER + int(header):
            self._park(client, select.EPOLLIN)
        else:
            self._dispatch(client, wire.unpack(bytes(client.received[wire.HEADER : wire.HEADER + int(header)])))

    def _dispatch(self, client: Client, request: wire.Message) -> None:
        client.waiting = True
        try:
            answer = {"status": "ok"} if request.get("op") == "ping" else self._handler(client, request)
        except Exception:  # one bad request must not end the service
            log.exception("failed on a %.20r request of uid %d", request.get("op"), client.uid)
            answer = {"status": "error", "error": "internal error; see the service's log"}
        if answer is not None:
            self.reply(client, answer)
        elif client.waiting:
            self._park(client, select.EPOLLIN)

    def _park(self, client: Client, events: int) -> None:
        descriptor = client.connection.fileno()
        if descriptor in self._clients:
            self._epoll.modify(descriptor, events)
        else:
            self._clients[descriptor] = client
            self._epoll.register(descriptor, events)
        if len(self._clients) > MAX_CLIENTS_PER_USER or self._buffered > MAX_BUFFERED_BYTES:
            self._shed()

    def _shed(self) -> None:
        """Make room at the cost of the user who holds the most connections."""
        uid, held = collections.Counter(client.uid for client in self._clients.values()).most_common(1)[0]
        if held > MAX_CLIENTS_PER_USER or len(self._clients) > MAX_CLIENTS or self._buffered > MAX_BUFFERED_BYTES:
            self._drop(next(client for client in self._clients.values() if client.uid == uid))

    def _drop(self, client: Client) -> None:
        descriptor = client.connection.fileno()
        if self._clients.pop(descriptor, None):
            self._epoll.unregister(descriptor)
        self._buffered -= len(client.received)
        client.received.clear()
        client.connection.close()


def _listen(path: Path) -> socket.socket:
    """The socket gets its name only once it accepts everybody."""
    listener = socket.socket(socket.AF_UNIX)
    fresh = path.with_suffix(".new")
    fresh.unlink(missing_ok=True)
    with wire.address(fresh) as name:
        listener.bind(name)
    fresh.chmod(0o666)
    listener.listen(4096)
    fresh.replace(path)
    return listener
