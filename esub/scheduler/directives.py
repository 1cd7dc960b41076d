"""Splits a #BSUB, #SBATCH or #PBS line into words. Nothing in it is expanded."""

from __future__ import annotations

import re

from esub.request import Unreadable

_WORD = re.compile(r"""\s*(?:(#.*)|((?:[^\s'"\\]|\\.?|'[^']*'|"[^"]*")+)|(['"]))""")


def directive_words(line: str) -> list[str]:
    """Split a line as a shell would, without its comment. Raises Unreadable for an unclosed quote."""
    words = []
    for _comment, word, stray_quote in _WORD.findall(line):
        if stray_quote:
            raise Unreadable("a directive has an unclosed quote")
        if word:
            words.append(re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", r"\1\2\3", word))
    return words
