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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Optional, TypeVar

from filelock import FileLock, Timeout

from jobcore.errors import JobfitError
from jobcore.service import background, wire

T = TypeVar("T")
_HALF_LIFE_S = 5.0

CLIENT_PATIENCE_S = 10.0
MAX_CLIENTS = 800
MAX_CLIENTS_PER_USER = 200
MAX_BUFFERED_BYTES = 32 << 20
_CREDENTIALS = struct.Struct("iII")
_SYSTEMD_SOCKET = 3
_ACCEPTS = 64  # in one round of the loop
_TIME_TO_SPEAK_S = 1.0
_LARGE_PIECE = 16 << 10
_PROGRESS_S = 0.04  # between the signs of progress that a waiting client gets
_SEND = socket.MSG_NOSIGNAL.value | socket.MSG_DONTWAIT.value
_RECEIVE = socket.MSG_DONTWAIT.value
log = logging.getLogger(__name__)


class Turns(Generic[T]):
    """A queue for each user. The user who has lately taken the least of the service's time goes first."""

    def __init__(self) -> None:
        self._queues: dict[int, collections.deque[T]] = {}
        self._taken_s: dict[int, float] = {}
        self._halved = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[T]:
        return (item for queue in self._queues.values() for item in queue)

    def add(self, uid: int, item: T) -> None:
        self._queues.setdefault(uid, collections.deque()).append(item)

    def take(self) -> T:
        """Remove and return the item whose turn it is."""
        uid = min(self._queues, key=self.taken_s) if len(self._queues) > 1 else next(iter(self._queues))
        item = self._queues[uid].popleft()
        if not self._queues[uid]:
            del self._queues[uid]
        return item

    def taken_s(self, uid: int) -> float:
        """Return the time spent on this user, of which half is forgotten every few seconds."""
        return self._taken_s.get(uid, 0.0)

    def charge(self, uid: int, seconds: float) -> None:
        """Count time that was spent on this user."""
        if halvings := (time.monotonic() - self._halved) // _HALF_LIFE_S:
            self._halved += halvings * _HALF_LIFE_S
            self._taken_s = {user: taken * 0.5**halvings for user, taken in self._taken_s.items() if taken > 0.001}
        self._taken_s[uid] = self._taken_s.get(uid, 0.0) + seconds


@dataclass(eq=False)
class Client:
    """One connection, and the process at its other end."""

    pid: int
    uid: int
    gid: int
    connection: socket.SocketType  # the plain type, which is quicker to open and close
    since: float
    received: bytearray
    unsent: Optional[memoryview] = None
    waiting: bool = False  # for us: its request is whole, and the handler will reply later
    hears_progress: bool = False


Handler = Callable[[Client, wire.Message], Optional[Mapping[str, str]]]


def _health() -> wire.Message:
    """Return the reply to a ping. Only the service knows what it can reach: it has its own account and mounts."""
    troubles = background.troubles()
    return {"status": "ok", "trouble": "; ".join(troubles)} if troubles else {"status": "ok"}


class Server:
    """Serves one request and one reply on each connection. A handler that returns None calls `reply` later."""

    def __init__(self, path: Path, handler: Handler, listener: Optional[int] = None) -> None:
        """Listen at `path`, or share the clients of another process's Server, whose descriptor is `listener`."""
        self._path, self._handler = path, handler
        self._lock = FileLock(path.with_suffix(".lock"), timeout=0)
        if listener is None:
            try:
                self._lock.acquire()
            except Timeout:
                raise JobfitError(f"{path}: another service is listening there; stop that one first") from None
            listener = _SYSTEMD_SOCKET if os.environ.get("LISTEN_PID") == str(os.getpid()) else None
        self._inherited = listener is not None
        self._listener = _listen(path) if listener is None else socket.socket(fileno=listener)
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._backlog = select.poll()
        self._backlog.register(self._listener, select.POLLIN)
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._clients: dict[int, Client] = {}  # oldest first
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._turns: Turns[Client] = Turns()
        self._current: Optional[Client] = None  # the one that is being answered
        self._alone: Optional[Client] = None  # the only one in `_turns`, which is not in `_clients`
        self._buffered, self._shares_listener = 0, False
        self._told = self._swept = time.monotonic()
        self.watch(self._listener.fileno(), self._accept)
        self.watch(self._wake.fileno(), self._run_calls)

    def share_listener(self) -> int:
        """Take turns with the other processes that accept on this socket. Returns its descriptor."""
        self._shares_listener = True
        self._queue_up_for_clients()
        return self._listener.fileno()

    def _queue_up_for_clients(self) -> None:
        """Go to the end of the kernel's list of processes to wake, since it wakes the first idle one."""
        self._epoll.unregister(self._listener)
        self._epoll.register(self._listener, select.EPOLLIN | select.EPOLLEXCLUSIVE)

    def watch(self, descriptor: int, reader: Callable[[], None]) -> None:
        """Call `reader` in the loop whenever the descriptor can be read."""
        self._readers[descriptor] = reader
        self._epoll.register(descriptor, select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def call_soon(self, function: Callable[[], None]) -> None:
        """Run a function in the loop. This is the one method that other threads and signal handlers may call."""
        self._calls.append(function)
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def poll(self, timeout_s: float) -> None:
        """Wait for at most so long, take in what has come, and answer the request whose turn it is."""
        for descriptor, _ in self._epoll.poll(0 if self._turns else max(timeout_s, 0)):
            if reader := self._readers.get(descriptor):
                reader()
            elif client := self._clients.get(descriptor):
                self._serve(client)
        if self._turns:
            self._dispatch(self._turns.take())
        if self._clients:
            self.show_progress()
            self._drop_stale()

    def show_progress(self) -> None:
        """Tell the clients that wait that the service is busy, and not hung. It may be called within a handler."""
        if (now := time.monotonic()) > self._told + _PROGRESS_S:
            self._told = now
            self._accept()
            for client in {*self._clients.values(), *self._turns, *filter(None, [self._current])}:
                if client.hears_progress and client.waiting:
                    with contextlib.suppress(OSError):
                        client.connection.send(wire.PROGRESS, _SEND)

    def _drop_stale(self) -> None:
        if (now := time.monotonic()) > self._swept + CLIENT_PATIENCE_S / 10:
            self._swept, stale = now, now - CLIENT_PATIENCE_S
            for client in [client for client in self._clients.values() if client.since < stale and not client.waiting]:
                self._drop(client)

    def reply(self, client: Client, message: Mapping[str, str]) -> None:
        """Send the reply to a client, unless it has gone."""
        if client.connection.fileno() >= 0:
            client.waiting, client.since, client.unsent = False, time.monotonic(), memoryview(wire.pack(message))
            self._serve(client)

    def close(self) -> None:
        if not self._inherited:
            self._path.unlink(missing_ok=True)
        for client in {*self._clients.values(), *self._turns}:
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
                # socket.accept() spends more on turning numbers into enums than the kernel does on the connection.
                descriptor, _address = self._listener._accept()  # type: ignore[attr-defined]
            except OSError:
                break
            connection = socket.SocketType(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, gid = _CREDENTIALS.unpack(credentials)
            self._serve(Client(pid, uid, gid, connection, time.monotonic(), bytearray()))
            if not self._backlog.poll(0):  # far cheaper than an accept that fails
                break
        if self._shares_listener:
            self._queue_up_for_clients()

    def _serve(self, client: Client) -> None:
        try:
            if client.unsent is None:
                self._receive(client)
            else:
                client.unsent = client.unsent[client.connection.send(client.unsent, _SEND) :]
                if client.unsent:
                    self._park(client, select.EPOLLOUT)
                else:
                    self._drop(client)
        except BlockingIOError:
            self._park(client, select.EPOLLIN if client.unsent is None else select.EPOLLOUT)
        except OSError:
            self._drop(client)

    def _receive(self, client: Client) -> None:
        data = client.connection.recv(1 << 16, _RECEIVE)
        if not data or client.waiting:
            self._drop(client)
            return
        client.received += data
        if len(data) > _LARGE_PIECE:  # a long request is slow because the service is busy, and is not stale
            client.since = time.monotonic()
        self._buffered += len(data)
        header = client.received[: wire.HEADER]
        if not header.isdigit() or int(header) > wire.MAX_REQUEST_BYTES:
            self.reply(client, {"status": "error", "error": "not a request, or a request over 1 MiB"})
        elif len(client.received) < wire.HEADER + int(header):
            self._park(client, select.EPOLLIN)
        else:
            client.waiting, client.hears_progress = True, client.received.startswith(wire.WAITS, wire.HEADER)
            self._line_up(client)

    def _line_up(self, client: Client) -> None:
        """Queue a client whose request is whole. One that finds nobody else waiting skips the epoll set."""
        if self._turns:
            if self._alone and self._alone.waiting:
                self._park(self._alone, select.EPOLLIN)
            self._alone = None
            self._park(client, select.EPOLLIN)
        else:
            self._alone = client
        self._turns.add(client.uid, client)

    def _dispatch(self, client: Client) -> None:
        if client is self._alone:
            self._alone = None
        if client.connection.fileno() < 0:  # it has given up
            return
        self._current, began = client, time.monotonic()
        if not self._clients:
            self._told = began
        self._answer(client)
        self._current = None
        self._turns.charge(client.uid, time.monotonic() - began)

    def _answer(self, client: Client) -> None:
        body = client.received[wire.HEADER : wire.HEADER + int(client.received[: wire.HEADER])]
        if body.count(0) > 2 * wire.MAX_FIELDS:
            self.reply(client, {"status": "error", "error": f"a request may have {wire.MAX_FIELDS} fields"})
            return
        request = wire.unpack(bytes(body))
        try:
            answer = _health() if request.get("op") == "ping" else self._handler(client, request)
        except Exception:  # one bad request must not end the service
            log.exception("failed on a %.20r request of uid %d", request.get("op"), client.uid)
            answer = {"status": "error", "error": "internal error; see the service's log"}
        if answer is not None:
            self.reply(client, answer)
        elif client.waiting:
            self._park(client, select.EPOLLIN)

    def _park(self, client: Client, events: int) -> None:
        descriptor = client.connection.fileno()
        if descriptor < 0:
            return
        if descriptor in self._clients:
            self._epoll.modify(descriptor, events)
        else:
            self._clients[descriptor] = client
            self._epoll.register(descriptor, events)
        if len(self._clients) > MAX_CLIENTS_PER_USER or self._buffered > MAX_BUFFERED_BYTES:
            self._shed()

    def _shed(self) -> None:
        """Make room at the cost of the user who holds the most. A hook that is sent away comes again."""
        short_of_memory = self._buffered > MAX_BUFFERED_BYTES
        held: collections.Counter[int] = collections.Counter()
        for client in self._clients.values():
            held[client.uid] += len(client.received) if short_of_memory else 1
        uid, most = held.most_common(1)[0]
        if short_of_memory or most > MAX_CLIENTS_PER_USER or len(self._clients) > MAX_CLIENTS:
            own = [client for client in self._clients.values() if client.uid == uid]
            # One that has only just connected has not said yet that it would come again.
            settled = time.monotonic() - (0 if short_of_memory else _TIME_TO_SPEAK_S)
            idle = [client for client in own if not client.waiting and client.since <= settled]
            waiting = [client for client in own if client.waiting]
            victim = (idle or waiting[-1:] or own)[0]
            if victim.hears_progress:
                with contextlib.suppress(OSError):
                    victim.connection.send(wire.pack({"status": "busy"}), _SEND)
            self._drop(victim)

    def _drop(self, client: Client) -> None:
        descriptor = client.connection.fileno()
        if self._clients.pop(descriptor, None):
            self._epoll.unregister(descriptor)
        self._buffered -= len(client.received)
        client.received.clear()
        client.connection.close()


def _listen(path: Path) -> socket.socket:
    """Return a socket that listens at the path. It gets that name only once it accepts everybody."""
    listener = socket.socket(socket.AF_UNIX)
    fresh = path.with_suffix(".new")
    fresh.unlink(missing_ok=True)
    with wire.address(fresh) as name:
        listener.bind(name)
    fresh.chmod(0o666)
    listener.listen(4096)
    fresh.replace(path)
    return listener
