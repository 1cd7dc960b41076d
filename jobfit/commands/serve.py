"""`jobfit serve`: runs one of the services in the foreground."""

from __future__ import annotations

import contextlib
import logging
import math
import resource
import signal
import threading
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Optional

from esub.settings import Settings, load_compiled
from jobcache.shared_fs import keys
from jobcache.store import collector
from jobcore.errors import InputError, JobfitError
from jobcore.masking import start_log
from jobfit.context import Context

_KEY_PATIENCE_S = 3.0
_STAND_IN_IDLE_S = 60.0
log = logging.getLogger(__name__)


def execute(context: Context, arguments: Namespace) -> int:
    start_log(arguments.service)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    context.places.prepare()
    if arguments.service == "submit":
        _submit(context)
    elif arguments.service == "sidecar":
        _sidecar(context, context.places.sidecar_socket, arguments.idle_exit or math.inf)
    elif arguments.service == "stand-in":
        _sidecar(context, context.places.stand_in_socket, arguments.idle_exit or math.inf)
    elif arguments.service == "limits":
        _limits(context, arguments.idle_exit or math.inf)
    elif arguments.service == "steward":
        _steward(context, arguments.on)
    else:
        stop = threading.Event()
        _on_termination(stop.set)
        collector.serve(context.places, stop, context.site.retention_s)
    return 0


def _on_termination(stop: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())


def _settings(context: Context) -> Settings:
    try:
        return context.settings
    except InputError as error:
        last_good = load_compiled(context.places.compiled)
        if last_good is None:
            raise
        log.error("%s; starting with the last good policy", error)
        return last_good


def _submit(context: Context) -> None:
    from esub.service.submit_service import SubmitService

    service = SubmitService(context.sources, _settings(context), context.places)
    _on_termination(service.stop)
    service.serve()


def _steward(context: Context, named: Optional[str]) -> None:
    from esub.scheduler import registry
    from jobfit.steward.service import Steward

    settings = _settings(context)
    found = [name for name, each in registry.every().items() if each.is_here(settings.site) and named in (None, name)]
    if len(found) > 1:
        raise InputError(f"the commands of several schedulers are on PATH; add --on {' or --on '.join(found)}")
    if not found:
        raise JobfitError("the steward needs the scheduler's commands; put squeue or bjobs on its PATH")
    steward = Steward(context.sources, settings, context.places, registry.get(found[0]).queue(settings.site))
    _on_termination(steward.stop)
    steward.serve()


def _limits(context: Context, idle_exit_s: float) -> None:
    from jobfit.admin.hook_templates import serve_command
    from jobstarter.limits_service import LimitsService

    service = LimitsService(context.places, serve_command(context, "stand-in", _STAND_IN_IDLE_S))
    _on_termination(service.stop)
    service.serve(idle_exit_s)


def _fetch_key(context: Context) -> None:
    """Try for a few seconds to fetch the site's key, at a node's first start.

    The sidecar serves without the key too, since slurmctld can tell it what a job may use.
    """

    def fetch() -> None:
        with contextlib.suppress(JobfitError, OSError):  # the sidecar goes on trying, and logs why it fails
            keys.shared_key(context.places, create=False)

    fetching = threading.Thread(target=fetch, daemon=True)
    fetching.start()
    fetching.join(_KEY_PATIENCE_S)


def _sidecar(context: Context, socket: Path, idle_exit_s: float) -> None:
    from jobstarter.control import attach
    from jobstarter.kernel import procfs
    from jobstarter.sidecar.service import Sidecar

    site, places = context.site, context.places
    with contextlib.suppress(OSError):  # the sidecar has to outlive a full node, to bring it back to order
        procfs.write("/proc/self/oom_score_adj", -900)
    if keys.local_key(places) is None:
        _fetch_key(context)
    sidecar = Sidecar(site, places, socket, places.node, attach.parent_cgroup(site))
    _on_termination(sidecar.stop)
    sidecar.serve(idle_exit_s)
