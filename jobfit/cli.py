"""Runs a command, and is the one place that turns an exception into a line."""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn, Optional

from jobcore.errors import JobfitError
from jobcore.garbage import rare_collections
from jobcore.masking import LogFormatter, MaskedOutput, one_line
from jobfit.options.definitions import build_parser

# Any other command is `execute` in the module of its name. Only the module of the command that runs is imported.
_FUNCTIONS = {
    "backup": "upkeep.back_up_or_restore",
    "restore": "upkeep.back_up_or_restore",
    "rotate-key": "upkeep.rotate_key",
    "tune": "tuning.tune_jobs",
    "profile": "tuning.profile_command",
    "import": "import_.execute",
    "on": "switch.execute",
    "off": "switch.execute",
}


def dispatch(argv: Optional[Sequence[str]] = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    if getattr(arguments, "words", [])[:1] == ["--"]:
        del arguments.words[0]
    module, function = _FUNCTIONS.get(arguments.command, f"{arguments.command}.execute").split(".")
    try:
        with rare_collections():
            from jobfit.context import Context
            from jobfit.overwrites import check_outputs

            execute = getattr(importlib.import_module(f"jobfit.commands.{module}"), function)
        context = Context(arguments.site, arguments.policy, arguments.state)
        check_outputs(context, arguments)
        with contextlib.redirect_stdout(MaskedOutput(sys.stdout)):
            status: int = execute(context, arguments)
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
        where = f"{one_line(str(error.filename))}: " if error.filename else ""
        print(f"jobfit: {where}{error.strerror or error}; check the path and its permissions", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _fill_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, so that no other file takes its descriptor.

    A job of `run` still finds the stream closed.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "w" if descriptor else "r"))


def main() -> NoReturn:
    _fill_closed_streams()
    logging.lastResort.setFormatter(LogFormatter("jobfit: %(message)s"))  # type: ignore[union-attr]
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    status = dispatch()
    gc.freeze()  # or Python would go through every object once more as it exits
    sys.exit(status)
