"""Runs a command, and is the one place that turns an exception into a line."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn, Optional

from jobcache.errors import JobfitError
from jobfit.context import Context
from jobfit.parser import build_parser as build_parser

_MODULES = {"on": "switch", "off": "switch", "import": "import_", "restore": "backup", "rotate-key": "rotate_key"}


def dispatch(argv: Optional[Sequence[str]] = None) -> int:
    arguments = build_parser().parse_args(argv)
    if getattr(arguments, "words", [])[:1] == ["--"]:
        del arguments.words[0]
    name = _MODULES.get(arguments.command, arguments.command)
    try:
        context = Context(arguments.site, arguments.policy, arguments.state)
        status: int = importlib.import_module(f"jobfit.commands.{name}").execute(context, arguments)
        sys.stdout.flush()
    except JobfitError as error:
        print(f"jobfit: {error}", file=sys.stderr)
        return error.exit_status
    except ModuleNotFoundError as error:
        print(f"jobfit: {error.name} is missing; install jobfit-plan, or pip install 'jobfit[plan]'", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"jobfit: {where}{error.strerror or error}; check the path and its permissions", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(dispatch())
