"""Walks the command line's own parser, so that the man page and the completion cannot drift from it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from jobfit.options.definitions import build_parser  # noqa: E402


def subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return next(
        (dict(action.choices) for action in parser._actions if isinstance(action, argparse._SubParsersAction)), {}
    )


def arguments(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in parser._actions if not isinstance(action, argparse._SubParsersAction)]


def walk(
    parser: argparse.ArgumentParser | None = None, words: str = "jobfit"
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Yield each command and subcommand with its parser, starting with jobfit itself."""
    parser = parser or build_parser()
    yield words, parser
    for name, child in subcommands(parser).items():
        yield from walk(child, f"{words} {name}")
