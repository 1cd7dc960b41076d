"""The submit service's further processes, which take turns with the first at its socket."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Optional

from esub.settings import Sources, load_compiled
from jobcore.errors import InputError
from jobcore.masking import start_log
from jobcore.service.background import PeriodicTask
from jobcore.service.server import Server
from jobcore.site.paths import Places

CPUS_A_WORKER, MOST_BY_DEFAULT = 8, 4
log = logging.getLogger(__name__)


class Workers:
    """Keeps workers running, `count` with this process. With no count, the machine's CPUs decide."""

    def __init__(self, sources: Sources, places: Places, server: Server, count: Optional[int]) -> None:
        count = count or min(max(len(os.sched_getaffinity(0)) // CPUS_A_WORKER, 1), MOST_BY_DEFAULT)
        self._processes: list[Optional[subprocess.Popen[bytes]]] = [None] * (count - 1)
        self._listener = server.share_listener() if count > 1 else -1
        code = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import main; main(*sys.argv[1:])"
        paths = (sources.site or "", sources.policy, places.state, places.shared, places.run)
        self._command = [sys.executable, "-I", "-S", "-c", code, str(self._listener), *map(str, paths)]
        self._lock, self._stopping = threading.Lock(), False

    def start(self, interval_s: float) -> None:
        if self._processes:
            PeriodicTask("start a worker", self._replace_ended, interval_s)

    def stop(self) -> None:
        """Stop the workers, and wait until they have written their last decisions."""
        with self._lock:
            self._stopping = True
        running = list(filter(None, self._processes))
        for process in running:
            process.terminate()
        for process in running:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()

    def _replace_ended(self) -> None:
        with self._lock:
            for number, process in enumerate(() if self._stopping else self._processes):
                if process is None or process.poll() is not None:
                    if process:
                        log.error("a worker ended with status %d; starting another", process.returncode)
                    self._processes[number] = subprocess.Popen(
                        self._command, stdin=subprocess.PIPE, pass_fds=[self._listener]
                    )


def main(listener: str, site: str, policy: str, state: str, shared: str, run: str) -> None:
    """Run a worker. It ends with the first process, which holds the other end of its standard input."""
    from esub.service.submit_service import SubmitService

    start_log("submit")
    sources = Sources(Path(site) if site else None, Path(policy))
    places = Places(Path(state), Path(shared), Path(run))
    last_good = load_compiled(places.compiled)
    try:
        settings = last_good if last_good and last_good.stamps == sources.stamps() else sources.load()
    except InputError:
        if last_good is None:
            raise
        settings = last_good
    service = SubmitService(sources, settings, places, int(listener))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stop())

    def end_with_the_first() -> None:
        os.read(0, 1)
        service.stop()

    threading.Thread(target=end_with_the_first, daemon=True).start()
    service.serve()
