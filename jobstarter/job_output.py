"""Tells a job's user, in the job's own error output, what jobfit or a full node did to it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
from typing import Any, Optional

from jobcore.masking import one_line
from jobstarter.kernel import procfs

OPT_OUT = "To keep a job's own request, put `#JOBFIT opt-out` in its script or set JOBFIT_OPT_OUT=1."
_APPEND = ["/bin/dd", "conv=notrunc,nocreat", "oflag=append,nonblock", "status=none"]
_PATIENCE_S = 2.0


class ErrorOutput:
    """A handle on a process's stderr that outlives it, and does not count as a writer of a pipe."""

    def __init__(self, pid: int) -> None:
        self._pid, self._closed = pid, False
        self._handle: Optional[int] = None
        self._lock = threading.Lock()
        self._owner: dict[str, Any] = {}
        self._opener = threading.Thread(target=self._open, daemon=True)  # its file may be on a server that hangs
        self._opener.start()

    def _open(self) -> None:
        with contextlib.suppress(OSError, IndexError):
            if os.geteuid() == 0:
                uid, gid, groups = procfs.credentials(self._pid)
                self._owner = {"user": uid, "group": gid, "extra_groups": groups}
            handle = os.open(f"/proc/{self._pid}/fd/2", os.O_PATH | os.O_CLOEXEC)
            with self._lock:
                if self._closed:
                    os.close(handle)
                else:
                    self._handle = handle

    def tell(self, text: str) -> None:
        """Append a line. A process of the job's user writes it, since the job chooses what its stderr is."""
        self._opener.join(_PATIENCE_S)
        if self._handle is None:
            return
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            writer = subprocess.Popen(
                [*_APPEND, f"of=/proc/self/fd/{self._handle}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._handle],
                env={},
                cwd="/",
                **self._owner,
            )
            writer.communicate(f"jobfit: {one_line(text)}\n".encode(), _PATIENCE_S)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._handle is not None:
                os.close(self._handle)
                self._handle = None
