"""Another user, who keeps the submit service as busy as one can: `python -m support.flood SOCKET UID`."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys

from jobcore.service import wire
from support import costly
from support.rig import ROOT

AT_A_TIME = 8


@contextlib.contextmanager
def flooding(path, uid, every=1):
    """It sends one in `every` of the costly requests, round and round, and has had an answer when this begins."""
    command = [sys.executable, "-m", "support.flood", str(path), str(uid), str(every)]
    with subprocess.Popen(command, cwd=ROOT / "tests", stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(1) == b"."
            yield
            assert process.poll() is None
        finally:
            process.kill()


def main(path, uid, every):
    requests = list(map(wire.pack, itertools.islice(costly.messages(), 0, None, int(every))))
    random.Random(1).shuffle(requests)
    os.chdir(os.path.dirname(path))
    os.setuid(int(uid))
    waiting = []
    for number, request in enumerate(itertools.cycle(requests)):
        waiting.append(socket.socket(socket.AF_UNIX))
        waiting[-1].connect(os.path.basename(path))
        with contextlib.suppress(ConnectionError):  # the service may drop it, and a flood goes on
            waiting[-1].sendall(request)
        if len(waiting) > AT_A_TIME:
            with waiting.pop(0) as oldest, contextlib.suppress(ConnectionError):
                oldest.recv(1 << 16)
        if number == AT_A_TIME:
            print(".", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
