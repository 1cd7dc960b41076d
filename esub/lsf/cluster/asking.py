"""Asks the running LSF for its settings, its queues and their limits, so that site.yaml need not state them."""

from __future__ import annotations

import shutil
from dataclasses import replace
from typing import Optional

from esub.lsf import configuration
from esub.lsf.cluster.limits import parse_applications, parse_hosts, parse_queues, parse_users
from esub.lsf.syntax.resreq import bare_unit_mib
from esub.scheduler.client import call
from jobcore.commands import output_of
from jobcore.errors import JobfitError
from jobcore.schedulers.traits import LSF
from jobcore.site.bounds import Unread
from jobcore.site.cluster import Cluster, LsfConfig

RUN_INSTALL = "With the cluster's profile sourced, run `jobfit install lsf` again, and restart the services"
_PATIENCE_S = 30
_NO_GROUPS = "group defined in the system"


class _NotRead(Exception):
    """LSF has not told something that jobfit needs. Its argument is an Unread."""


def ask_cluster() -> Optional[Cluster]:
    """Return what LSF says of itself, or why it could not be read. None on a machine with no trace of LSF."""
    if not (shutil.which("bqueues") or configuration.conf_path().is_file()):
        return None
    cluster = Cluster(LSF.name, selects_hosts=True)
    try:
        if not shutil.which("bqueues"):
            raise _NotRead(Unread("LSF's commands are not on PATH", RUN_INSTALL))
        conf, ibm = _read_conf(), configuration.is_ibm(_ask("lsid"))
        parameters = configuration.ask_parameters(ibm=ibm)
        if parameters is None:
            raise _NotRead(_failure("bparams", "no answer"))
        config = configuration.config_of(conf, parameters, ibm=ibm)
        cluster = replace(cluster, lsf_config=config)
        return _with_limits(cluster, config, parameters.get("DEFAULT_APPLICATION"))
    except _NotRead as error:
        return replace(cluster, unread=error.args[0])
    except ValueError as error:
        remedy = "Report this to jobfit's maintainers, with the output of lshosts -w, bhosts -w and busers all"
        return replace(cluster, unread=Unread(f"jobfit cannot read a list of LSF's hosts or users: {error}", remedy))


def _with_limits(cluster: Cluster, config: LsfConfig, default_application: Optional[str]) -> Cluster:
    """Return the cluster with its queues, application profiles and users. Raises _NotRead or ValueError."""
    unit_mib = bare_unit_mib(config.unit)
    hosts = parse_hosts(
        _ask("lshosts", "-w"),
        _ask("bhosts", "-w", *(["-X"] if config.ibm else [])),  # or a condensed group stands in for its hosts
        _ask("bmgroup", "-r", "-w", none=_NO_GROUPS),
        unit_mib,
    )
    queues = parse_queues(_ask("bqueues", "-l"), unit_mib, hosts)
    if not queues:
        raise _NotRead(_failure("bqueues -l", "it shows no queue"))
    # bapp fails where there are no profiles, and Volclava lacks it. A job whose profile is missing is not lowered.
    applications = parse_applications(output_of("bapp", "-l") or "", unit_mib, default_application)
    if default_application and not any(each.default for each in applications):
        raise _NotRead(_failure("bapp -l", f"it does not show the default profile {default_application}"))
    return replace(
        cluster,
        queues=queues,
        applications=applications,
        users=parse_users(_ask("busers", "all"), _ask("bugroup", "-r", "-w", none=_NO_GROUPS)),
    )


def _read_conf() -> dict[str, str]:
    try:
        return configuration.read_conf()
    except OSError as error:
        raise _NotRead(Unread(f"lsf.conf cannot be read: {error}", RUN_INSTALL)) from None


def _ask(*command: str, none: str = "\0") -> str:
    """Return what one of LSF's queries prints. `none` is its message for an empty list. Raises _NotRead."""
    try:
        return call(command, fine=none, timeout_s=_PATIENCE_S)
    except JobfitError as error:
        raise _NotRead(_failure(" ".join(command), str(error))) from None


def _failure(command: str, cause: str) -> Unread:
    remedy = f"Run `{command}` as the jobfit account. If that works, the service lacks LSF's settings. {RUN_INSTALL}"
    return Unread(f"LSF does not answer `{command}` ({cause})", remedy)
