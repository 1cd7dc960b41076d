"""Mounts the covers over lowered jobs' limits, and starts a stand-in for the sidecar while that is down."""

from __future__ import annotations

import logging
import math
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Optional

from jobcore.service import wire
from jobcore.service.server import Client, Server
from jobcore.service.wire import Message
from jobcore.site.paths import Places
from jobstarter.cgroups import covers
from jobstarter.sidecar import duty

_WATCHFUL_POLL_S, _POLL_S, _SWEEP_S = 0.1, 1.0, 5.0
_PAUSE_S = 5.0  # after a stand-in has ended, so that the sidecar which it made way for can take over
log = logging.getLogger(__name__)


class LimitsService:
    """The one part of jobfit that mounts. It stays for as long as the node has lowered jobs or covers."""

    def __init__(self, places: Places, stand_in_command: Sequence[str]) -> None:
        self._places, self._command = places, stand_in_command
        self._server = Server(places.limits_socket, self._handle)
        self._stand_in: Optional[subprocess.Popen[bytes]] = None
        self._callers: list[Client] = []  # starters that wait for the stand-in
        self._next_launch = self._next_sweep = 0.0
        self._last_busy, self._stopping = time.monotonic(), False

    def stop(self) -> None:
        self._stopping = True
        self._server.call_soon(lambda: None)

    def serve(self, idle_exit_s: float = math.inf) -> None:
        """Run until `stop` is called, or there has been nothing to do for `idle_exit_s`."""
        try:
            while not self._stopping and time.monotonic() - self._last_busy < idle_exit_s:
                self._work(is_needed=bool(self._callers) or self._places.lending.exists())
                self._server.poll(min(_WATCHFUL_POLL_S if self._callers else _POLL_S, idle_exit_s))
        finally:
            self._server.close()
            if self._stand_in:
                self._stand_in.terminate()

    def _work(self, *, is_needed: bool) -> None:
        now = time.monotonic()
        if self._stand_in and self._stand_in.poll() is not None:
            was_killed = self._stand_in.returncode < 0
            self._stand_in, self._next_launch = None, now + (0 if was_killed else _PAUSE_S)
        is_vacant = is_needed and duty.is_vacant(self._places.node)
        if is_vacant and not self._stand_in and now >= self._next_launch:
            log.warning("the sidecar is down, so a stand-in looks after the lowered jobs")
            self._stand_in = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, cwd="/")
        if self._callers and not is_vacant and (not self._stand_in or wire.answers(self._places.stand_in_socket)):
            while self._callers:
                self._server.reply(self._callers.pop(), {"status": "ok"})
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_S
            if covers.sweep() or is_needed or self._stand_in:
                self._last_busy = now

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        self._last_busy = time.monotonic()
        if message.get("op") == "stand-in":
            self._callers.append(client)
            return None
        if message.get("op") != "cover" or client.uid != 0 or message.get("controller") not in covers.FILES:
            return {"status": "error", "error": "unknown request"}
        try:
            covers.cover(Path(message.get("directory", "")), message["controller"])
        except OSError as error:
            return {"status": "error", "error": str(error.strerror or error)}
        return {"status": "ok"}
