"""jobfit serve"""

from __future__ import annotations

import contextlib
import logging
import math
import resource
import signal
import threading
from argparse import Namespace
from collections.abc import Callable

from esub.settings import load_compiled
from jobcache import collector, key
from jobcache.errors import InputError
from jobfit.context import Context

log = logging.getLogger(__name__)


def execute(context: Context, arguments: Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format=f"jobfit {arguments.service}: %(message)s")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    context.places.prepare()
    if arguments.service == "submit":
        _submit(context)
    elif arguments.service == "sidecar":
        _sidecar(context, arguments.idle_exit or math.inf)
    else:
        stop = threading.Event()
        _on_termination(stop.set)
        collector.serve(context.places, stop)
    return 0


def _on_termination(stop: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())


def _submit(context: Context) -> None:
    from esub.service import SubmitService

    try:
        settings = context.settings
    except InputError as error:
        last_good = load_compiled(context.places.compiled)
        if last_good is None:
            raise
        log.error("%s; starting with the last good policy", error)
        settings = last_good
    service = SubmitService(context.sources, settings, context.places)
    _on_termination(service.stop)
    service.serve()


def _sidecar(context: Context, idle_exit_s: float) -> None:
    from jobstarter import attach, procfs
    from jobstarter.sidecar import Sidecar

    site, places = context.site, context.places
    with contextlib.suppress(OSError):  # it is what brings a full node back to order
        procfs.write("/proc/self/oom_score_adj", -900)
    if key.local_key(places) is None:
        key.shared_key(places)
    sidecar = Sidecar(site, places, places.sidecar_socket, places.node, attach.parent_cgroup(site))
    _on_termination(sidecar.stop)
    sidecar.serve(idle_exit_s)
