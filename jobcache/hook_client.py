"""The client side of `wire` for the esub and the starter, whose every import is paid by every job."""

import _socket
import posix

TYPE_CHECKING = False  # importing it from typing would double the start-up time
if TYPE_CHECKING:
    from collections.abc import Callable

Fields = dict[bytes, bytes]
# The user's variables that a decision reads. Every scheduler's hook passes them on, along with its own.
VARIABLES = (
    "JOBFIT_TAG",
    "JOBFIT_OPT_OUT",
    "JOBFIT_SIGNATURE",
    "JOBFIT_PROBE",
    "JOBFIT_RERUN",
    "JAVA_TOOL_OPTIONS",
    "_JAVA_OPTIONS",
    "JAVA_OPTS",
    "NODE_OPTIONS",
)
MAX_SCRIPT_BYTES = 64 << 10
_MAX_REPLY_BYTES = 1 << 20
_MAX_ROUNDS = 8
_HEADER = 8
_MAX_ADDRESS = 100


def ask(path: str, request: Fields, timeout_s: float) -> Fields:
    """Raises OSError unless a whole reply comes in time."""
    body = b"\0".join([part for pair in request.items() for part in pair])
    if len(path) > _MAX_ADDRESS // 2 and len(path.encode("utf-8", "surrogateescape")) > _MAX_ADDRESS:
        directory, _, name = path.rpartition("/")
        path = f"/proc/self/fd/{posix.open(directory, posix.O_PATH)}/{name}"
    end = posix.times().elapsed + timeout_s
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(timeout_s)
        connection.connect(path)
        connection.sendall(b"%08d%b" % (len(body), body))
        data = b""
        while len(data) < _MAX_REPLY_BYTES and (more := connection.recv(1 << 16)):
            data += more
            if data[:_HEADER] == b"%08d" % (len(data) - _HEADER):
                parts = data[_HEADER:].split(b"\0")
                return dict(zip(parts[::2], parts[1::2]))
            connection.settimeout(max(end - posix.times().elapsed, 0))
    finally:
        connection.close()
    raise OSError("no proper reply")


def converse(request: Fields, service: "Callable[[Fields], Fields]") -> Fields:
    """Ask the service, and again with each file or size that it needs. Only the hook runs as the user."""
    for _ in range(_MAX_ROUNDS):
        reply = service(request)
        if reply.get(b"status") != b"need":
            return reply
        if b"path" in reply:
            request[b"file." + reply[b"path"]] = read_script(reply[b"path"])
        else:
            request[b"input_bytes"] = b"%d" % total_size(reply.get(b"sizes", b""))
    raise OSError("no proper reply")


def read_script(path: bytes) -> bytes:
    """The start of a text file. Empty for anything else, and a pipe or a device is not even opened."""
    try:
        if posix.stat(path).st_mode & 0o170000 != 0o100000:
            return b""
        with open(path, "rb", 0) as file:
            text = file.read(MAX_SCRIPT_BYTES)
    except (OSError, ValueError):
        return b""
    return b"" if b"\0" in text else text


def total_size(paths: bytes) -> int:
    """Of the regular files among these paths, one on each line."""
    total = 0
    for path in paths.split(b"\n"):
        try:
            status = posix.stat(path)
        except (OSError, ValueError):
            continue
        total += status.st_size if status.st_mode & 0o170000 == 0o100000 else 0
    return total


def count_fault(directory: str, kind: str) -> None:
    """See `jobcache.service.faults`. The service that finds the count also logs it."""
    flags = posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND | posix.O_NOFOLLOW | posix.O_NONBLOCK
    try:
        descriptor = posix.open(f"{directory}/{kind}.{posix.getuid()}", flags, 0o600)
        posix.write(descriptor, b".")
        posix.close(descriptor)
    except OSError:
        return
