"""Renders the scheduler's hooks, bound to this interpreter, site, policy and state."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import jinja2

from jobcore import hook_client
from jobcore.schedulers import slurm_commands
from jobfit.context import SHIPPED, Context

MARKER = "Written by `jobfit install`, which overwrites it."
_PACKAGES = ("jobcore", "yaml", "psutil", "cachetools", "filelock", "ClusterShell")
_IDLE_EXIT_S = 300


def is_hook(path: Path) -> bool:
    """Return whether `jobfit install` wrote this file."""
    with open(path, "rb") as file:
        return MARKER.encode() in file.read(512)


def import_path() -> list[str]:
    """Return the directories that hold jobfit and its libraries. Hooks start without `site`, so they need these."""
    specs = (importlib.util.find_spec(name) for name in _PACKAGES)
    return list(dict.fromkeys(str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin))


def _bootstrap(module: str, call: str = "main(*sys.argv[1:])") -> str:
    return f"import sys;sys.path+={import_path()!a};from {module} import main;{call}"


def _lua(value: object) -> str:
    """Quote a value as a Lua string."""
    safe = frozenset(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in safe else f"\\{byte:03d}" for byte in os.fsencode(str(value))) + '"'


def serve_command(context: Context, service: str, idle_exit_s: float) -> list[str]:
    """Return the command that starts a service where systemd does not."""
    site = ["--site", str(context.sources.site)] if context.sources.site else []
    serve = [*site, "--state", str(context.places.state), "serve", service, "--idle-exit", str(idle_exit_s)]
    return [sys.executable, "-I", "-S", "-c", _bootstrap("jobfit.cli", "main()"), *serve]


def render(template: str, context: Context, **overrides: Any) -> str:
    """Return the text of one template in etc/hooks. `overrides` replace the usual values of its variables."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(SHIPPED / "etc/hooks")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    environment.filters.update(sh=lambda value: shlex.quote(str(value)), lua=_lua)
    values = {
        "marker": MARKER,
        "interpreter": sys.executable,
        "library_path": os.environ.get("LD_LIBRARY_PATH", ""),
        "bootstrap": _bootstrap,
        "variables": hook_client.VARIABLES,
        "site": context.site,
        "sources": context.sources,
        "places": context.places,
        "health_module": Path(__file__).parents[2] / "jobstarter/health.py",
        "slurm_directory": os.path.dirname(slurm_commands.find(context.site, "scontrol") or "/usr/bin/scontrol"),
        "scheduler": "lsf",
        "sidecar_socket": context.places.sidecar_socket,
        "sidecar_command": serve_command(context, "sidecar", _IDLE_EXIT_S),
    }
    return environment.get_template(f"{template}.j2").render({**values, **overrides})
