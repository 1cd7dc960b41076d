"""The digests by which a job is known. None is keyed, so none is stored as it is."""

from __future__ import annotations

import functools
import hashlib
import re

from esub.signature.arguments import mask_place, mask_program

_HOME = re.compile(r"(?<![\w./#*-])(?:(?:/[\w.#-]+){0,3}?/(?:homes?[\d#]*|[Uu]sers?)|/u)(?:/\w(?=/))?/([^/\s\0:]+)")
_OWN_HOME = re.compile(r"\$HOME\b|\$\{HOME\}")


def digest(*tokens: str) -> str:
    """An unkeyed hash of the tokens, in order."""
    return hashlib.blake2b("\0".join(tokens).encode("utf-8", "surrogateescape"), digest_size=12).hexdigest()


def portable_digest(tokens: list[str], cwd: str) -> str:
    """A digest that does not tell in which directory the job runs, or whose home its paths are in."""
    text = "\0".join(tokens)
    if "/" in text:
        for own, neutral in _own_paths(cwd):
            text = text.replace(own, neutral)
        if "/home" in text or "ser" in text or "/u/" in text:
            text = _HOME.sub("~", text)
        if "HOME" in text:
            text = _OWN_HOME.sub("~", text)
    return digest("portable", text)


@functools.lru_cache(maxsize=64)
def _own_paths(cwd: str) -> tuple[tuple[str, str], ...]:
    """The directory and its owner's name, in each way that a token may spell them, with what is to replace them."""
    inside = f"{cwd.rstrip('/')}/"
    paths = [(f"\0{path}", "\0") for path in (inside, mask_place(inside), mask_program(inside)) if len(path) > 1]
    if home := _HOME.match(cwd):
        paths += [(f"/{name}/", "/$USER/") for name in (home[1], mask_place(home[1]))]
    return tuple(dict.fromkeys(paths))
