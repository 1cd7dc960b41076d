"""The client side of `wire` for the esub and the starter, whose every import is paid by every job."""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys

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
_UNCROWDED = 3  # processes that want each CPU
_SEPARATORS = bytes.maketrans(b"\"'=<()\t;|&", b"       \n\n\n")
_MAX_GUESSED_BYTES, _MAX_GUESSED_SIZES, _MAX_GUESSED_SCRIPTS = 16 << 10, 16, 2


class Busy(OSError):
    """The service made progress all along, and still had not come to this request when the hook's patience ended."""


def crowding() -> float:
    """Return the factor by which deadlines stretch on a crowded machine, where every process is slow."""
    try:
        with open("/proc/loadavg", "rb", 0) as file:
            runnable = int(file.read(100).split()[3].partition(b"/")[0])
    except (OSError, ValueError, IndexError):
        return 1.0
    return max(runnable / len(posix.sched_getaffinity(0)) / _UNCROWDED, 1.0)


def ask(path: str, request: Fields, timeout_s: float, patience_s: float = 0.0) -> Fields:
    """Send a request to a service and return its reply. Raises OSError unless a whole reply comes in time.

    With `patience_s` it waits that long for a service that shows progress, and `timeout_s` for each sign of it.
    """
    parts = [part for pair in request.items() for part in pair]
    body = b"\0".join([b"waits", b"1", *parts] if patience_s else parts)
    if len(path) > _MAX_ADDRESS // 2 and len(path.encode("utf-8", "surrogateescape")) > _MAX_ADDRESS:
        directory, _, name = path.rpartition("/")
        path = f"/proc/self/fd/{posix.open(directory, posix.O_PATH)}/{name}"
    end = posix.times().elapsed + max(timeout_s, patience_s)
    while True:
        reply = _exchange(path, b"%08d%b" % (len(body), body), timeout_s, end)
        if reply.get(b"status") != b"busy":
            return reply
        if posix.times().elapsed > end:
            raise Busy
        _signal.sigtimedwait([], timeout_s)


def _exchange(path: str, request: bytes, silence_s: float, end: float) -> Fields:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        # With a timeout of Python's, connect() would fail at once where the listener's backlog is full.
        wait_us = int(silence_s * crowding() * 1e6) + 1
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, _timeval(wait_us))
        connection.connect(path)
        connection.sendall(request)
        data, progressed = b"", False
        while len(data) < _MAX_REPLY_BYTES and (more := _receive(connection, silence_s, end, progressed)):
            progressed |= more[:1] == b"."
            data = (data + more).lstrip(b".")
            if data[:_HEADER] == b"%08d" % (len(data) - _HEADER):
                parts = data[_HEADER:].split(b"\0")
                return dict(zip(parts[::2], parts[1::2]))
    finally:
        connection.close()
    raise OSError("no proper reply")


def _timeval(microseconds: int) -> bytes:
    return b"".join([part.to_bytes(8, sys.byteorder) for part in divmod(microseconds, 1_000_000)])


def _receive(connection: "_socket.socket", silence_s: float, end: float, progressed: bool) -> bytes:
    """Return the next bytes from the service, or raise if it stays silent for `silence_s` or until `end`.

    The silence is stretched by the most crowding seen during it, since the service waits for a CPU too.
    """
    began, stretch, wait_s = posix.times().elapsed, crowding(), silence_s
    while True:
        connection.settimeout(max(min(wait_s, end - posix.times().elapsed), 0.001))
        try:
            more = connection.recv(1 << 16)
        except _socket.timeout:
            more = None
        now = posix.times().elapsed
        if more is not None and (now < end or more.strip(b".") or not more):
            return more
        if now >= end and progressed:
            raise Busy
        stretch = max(stretch, crowding())
        if now >= end or stretch == 1 or now - began >= silence_s * stretch:
            raise TimeoutError("no reply in time")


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


def guess_needs(command: bytes, cwd: bytes) -> Fields:
    """Return the scripts and file sizes that the service is likely to need, so that one round trip will do.

    A guess changes no decision: the service uses only what it would have asked for, and asks for what is missing.
    """
    scripts: Fields = {}
    sizes: Fields = {}
    texts = [command]
    for text in texts:
        for line in text[:_MAX_GUESSED_BYTES].translate(_SEPARATORS).split(b"\n"):
            before, words = b"", line.partition(b"#")[0].split()
            for position, word in enumerate(words, 1):
                if (b"." in word or b"/" in word) and b"$" not in word and not _is_output(before, word):
                    path = word if word[:1] == b"/" else cwd.rstrip(b"/") + b"/" + word
                    if (before or b"/" not in word) and not word.endswith(b".sh"):
                        if len(sizes) < _MAX_GUESSED_SIZES:
                            sizes[b"size." + path] = b"%d" % total_size(path)
                    elif len(scripts) < _MAX_GUESSED_SCRIPTS and not path.startswith((b"/bin/", b"/usr/bin/")):
                        script = scripts[b"file." + path] = read_script(path)
                        if b"sh" in script.partition(b"\n")[0]:
                            texts.append(_with_parameters(script[:_MAX_GUESSED_BYTES], words[position:]))
                before = word
    return {**scripts, **sizes}


def _with_parameters(script: bytes, parameters: list[bytes]) -> bytes:
    for number, parameter in enumerate(parameters[:9], 1):
        if len(script) <= _MAX_GUESSED_BYTES:
            script = script.replace(b"${%d}" % number, parameter[:256]).replace(b"$%d" % number, parameter[:256])
    return script


def _is_output(before: bytes, word: bytes) -> bool:
    return b">" in before or b">" in word or before == b"-o" or (before[:1] == b"-" and b"out" in before)


def read_script(path: bytes) -> bytes:
    """Return the start of a text file, or no bytes for anything else. A pipe or a device is not even opened."""
    try:
        if posix.stat(path).st_mode & 0o170000 != 0o100000:
            return b""
        with open(path, "rb", 0) as file:
            text = file.read(MAX_SCRIPT_BYTES)
    except (OSError, ValueError):
        return b""
    return b"" if b"\0" in text else text


def total_size(paths: bytes) -> int:
    """Return the total size of the regular files among these paths, which are one on each line."""
    total = 0
    for path in paths.split(b"\n"):
        try:
            status = posix.stat(path)
        except (OSError, ValueError):
            continue
        if status.st_mode & 0o170000 == 0o100000:
            total += status.st_size
    return total


def count_fault(directory: str, kind: str) -> None:
    """Count a fault by appending a byte to this user's file for its kind, for `jobcore.service.faults` to find."""
    flags = posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND | posix.O_NOFOLLOW | posix.O_NONBLOCK
    try:
        descriptor = posix.open(f"{directory}/{kind}.{posix.getuid()}", flags, 0o600)
        posix.write(descriptor, b".")
        posix.close(descriptor)
    except OSError:
        return
