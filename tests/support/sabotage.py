"""Ways to break what the hooks depend on."""

import base64
import contextlib
import json
import os
import socket
import threading

from jobcore.service import wire

GARBAGE = [None, b"", b"\xff" * 50, b"00000005abcde", b"00009999status\0ok", wire.pack({"status": "need", "path": "/"})]


@contextlib.contextmanager
def false_service(path, reply):
    """Answers every request with `reply`, or with None, never. Gives the list of its connections."""
    listener, held = socket.socket(socket.AF_UNIX), []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                held.append(listener.accept()[0])
                if reply is not None:
                    held[-1].recv(1 << 20)
                    held[-1].sendall(reply)
                    held[-1].close()

    path.unlink(missing_ok=True)
    with wire.address(path) as address:
        listener.bind(address)
    listener.listen()
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield held
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        for connection in (listener, *held):
            connection.close()
        path.unlink()


def hang(*paths):
    """Whoever opens one of these files waits for good, as on a dead NFS server."""
    for path in paths:
        path.unlink()
        os.mkfifo(path)


def hostile_environment(directory):
    """What a careless conda environment or module file leaves behind. Python cannot start under it."""
    directory.mkdir()
    for name in ("yaml.py", "socket.py", "sitecustomize.py"):
        (directory / name).write_text("raise SystemExit(97)")
    for name in ("libm.so.6", "libz.so.1", *(f"libpython3.{minor}.so.1.0" for minor in range(9, 16))):
        (directory / name).write_text("not a library")
    variables = dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "PATH"), str(directory))
    return {**variables, "LC_ALL": "xx_XX.bogus", "PYTHONIOENCODING": "ascii", "BYTES": "caf\udce9"}


def peek(tag):
    return json.loads(base64.urlsafe_b64decode(tag.split(".")[1] + "=="))
