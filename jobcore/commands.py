"""Runs a scheduler's commands, always with a timeout, since a scheduler that is down may never answer."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Optional, Union


def run(command: Sequence[Union[str, bytes]], timeout_s: float, **options: Any) -> subprocess.CompletedProcess[Any]:
    """Run a command and capture what it prints. `options` are those of `subprocess.run`.

    Raises OSError if it cannot be started, and TimeoutError, which is an OSError, if it does not end in time.
    """
    options.setdefault("stdout", subprocess.PIPE)
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    try:
        return subprocess.run(command, stderr=subprocess.PIPE, timeout=timeout_s, check=False, **options)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{command[0]!s} gave no answer in {timeout_s:g} s; check the scheduler") from None


def output_of(
    *command: str, timeout_s: float = 30, environment: Optional[Mapping[str, str]] = None, with_stderr: bool = True
) -> Optional[str]:
    """Run a query and return its stdout, followed by its stderr. Return None if it is missing, fails or hangs."""
    try:
        done = run(command, timeout_s, env=environment)
    except OSError:
        return None
    if done.returncode:
        return None
    printed: bytes = done.stdout + done.stderr if with_stderr else done.stdout
    return printed.decode(errors="replace")
