"""Raises the scheduler's limits on lowered jobs while the sidecar does not answer. It measures and stores nothing."""

from __future__ import annotations

import math
import time
from typing import Optional

from jobcore.service.server import Client, Server
from jobcore.service.wire import Message, prefixed
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter import callers
from jobstarter.schedulers import registry

_POLL_S = 5.0


class LimitsService:
    """Answers a starter in place of the sidecar, and only raises the scheduler's limits on its job."""

    def __init__(self, site: Site, places: Places) -> None:
        self._site, self._tags = site, callers.TagOpener(places)
        self._server = Server(places.limits_socket, self._handle)
        self._keepers = registry.LimitKeepers(site, self._server, lasting=False)
        self._last_busy, self._stopping = time.monotonic(), False

    def stop(self) -> None:
        self._stopping = True
        self._server.call_soon(lambda: None)

    def serve(self, idle_exit_s: float = math.inf) -> None:
        """Answer requests until `stop` is called, or none has come for `idle_exit_s`."""
        try:
            while not self._stopping and time.monotonic() - self._last_busy < idle_exit_s:
                self._server.poll(min(_POLL_S, idle_exit_s))
                self._keepers.forget_ended()
        finally:
            self._server.close()

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        self._last_busy = time.monotonic()
        pid, environment = callers.named_pid(client, message), prefixed(message, "env.")
        if message.get("op") != "start" or not callers.may_register(client, pid):
            return callers.REFUSAL
        name = message.get("as", "")
        issued = registry.issue(
            name, client.uid, pid, environment, self._tags.open(environment, client.uid), self._site
        )
        limits = self._keepers.find(issued.scheduler, pid)
        if limits is None or not limits.is_of_job(issued.job_id):
            return {"status": "ok"}
        limits.keep(issued, environment, lambda kept: self._server.reply(client, kept.reply))
        return None
