"""Shows lines on the whole terminal, and renews them until the user leaves."""

from __future__ import annotations

import contextlib
import curses
import sys
from collections.abc import Callable

_RENEW_MS = 5000
_LEAVE = (ord("q"), ord("Q"))


def is_possible() -> bool:
    """Return whether the command runs at a terminal whose cursor can be moved."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    try:
        curses.setupterm()
    except curses.error:
        return False
    return curses.tigetstr("cup") is not None


def show(make_lines: Callable[[int], list[str]]) -> None:
    """Show what `make_lines` returns for the number of lines that fit. Any key renews it, and q leaves."""

    def loop(window: curses.window) -> None:
        window.timeout(_RENEW_MS)
        with contextlib.suppress(curses.error):  # not every terminal can
            curses.use_default_colors()
            curses.curs_set(0)
        while True:
            height, width = window.getmaxyx()
            lines = [*make_lines(height - 1)[: height - 1], "Press q to leave"]
            window.erase()
            for number, line in enumerate(lines):
                with contextlib.suppress(curses.error):  # the window has just shrunk
                    window.addnstr(number, 0, line, width - 1)
            if window.getch() in _LEAVE:
                return

    curses.wrapper(loop)
