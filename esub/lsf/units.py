"""Writes the systemd drop-in with which the packaged services can run LSF's commands."""

from __future__ import annotations

import os
import shutil
import stat

from jobcore.errors import JobfitError
from jobcore.schedulers import lsf_configuration

_VARIABLES = ("LSF_ENVDIR", "LSF_BINDIR", "LSF_SERVERDIR", "LSF_LIBDIR", "EGO_CONFDIR")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# For a service that is not root's, each of these implies NoNewPrivileges, or takes away what root would need.
_FOR_SETUID = (
    "# LSF's commands run eauth, which is setuid. The units' own values of these would forbid that.",
    "CapabilityBoundingSet=~",
    "NoNewPrivileges=no",
    "PrivateDevices=no",
    "ProtectClock=no",
    "ProtectHostname=no",
    "ProtectKernelLogs=no",
    "ProtectKernelModules=no",
    "ProtectKernelTunables=no",
    "RestrictAddressFamilies=",
    "RestrictNamespaces=no",
    "RestrictRealtime=no",
    "RestrictSUIDSGID=no",
    "LockPersonality=no",
    "SystemCallArchitectures=",
    "SystemCallErrorNumber=",
    "SystemCallFilter=",
)


def drop_in() -> str:
    """Return the settings for the LSF of this process's environment. Raises JobfitError if that has no LSF."""
    bqueues = shutil.which("bqueues")
    if not (bqueues and lsf_configuration.conf_path().is_file()):
        raise JobfitError(
            "LSF was not found, so the services cannot ask it for its limits and will lower nothing. "
            f"{lsf_configuration.NO_PROFILE}, and run this again"
        )
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    variables["PATH"] = f"{_SYSTEM_PATH}:{os.path.dirname(os.path.abspath(bqueues))}"
    lines = ["[Service]", *(f'Environment="{name}={_escaped(value)}"' for name, value in variables.items())]
    eauth = lsf_configuration.server_directory(lsf_configuration.read_conf()) / "eauth"
    if eauth.is_file() and eauth.stat().st_mode & stat.S_ISUID:
        lines += _FOR_SETUID
    else:
        lines.append("RestrictAddressFamilies=AF_NETLINK")  # with which a program lists its machine's addresses
    return "\n".join(lines) + "\n"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
