"""Refuses, before a command starts its work, an output file that would replace an input or a file of jobfit's."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Optional, Union

from esub.policy.model import policy_files
from jobcore.errors import InputError
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.context import ETC, SHIPPED, Context
from jobfit.options.values import OutputPath
from jobfit.output import files

Identity = Union[tuple[int, int], str]  # a file's device and inode, or the real path of one that is not there yet
_STDIN, _STDOUT = Path("/dev/stdin"), Path("/dev/stdout")
_SQLITE = b"SQLite format 3\0"


def check_outputs(context: Context, arguments: Namespace) -> None:
    """Raise InputError unless every option of the type OutputPath may be written. All other paths are inputs."""
    named = [value for value in vars(arguments).values() if isinstance(value, OutputPath)]
    if not named:
        return
    if sum(map(files.is_stdout, named)) + arguments.json > 1:
        raise InputError("only one form can go to standard output; give the others a file")
    taken = {_identity(_STDOUT)}
    for path in named:
        if files.is_stdout(path):
            continue
        if not _is_writable(path):
            raise InputError(f"{path}: the output cannot be written there; choose another file")
        if files.is_stream(path) and not path.is_file():
            continue
        if loss := _loss(path, context, arguments):
            raise InputError(f"{path}: that is {loss}, and would be lost; name another file")
        if not files.is_stream(path):
            if _identity(path) in taken:
                raise InputError(f"{path}: two outputs name one file; give each its own")
            taken.add(_identity(path))
    if plot := getattr(arguments, "plot", None):
        _check_plot(plot)


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs Matplotlib; install jobfit with its [plan] extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: give a .png, .svg or .pdf file in a directory that you can write to")


def _is_writable(path: Path) -> bool:
    try:
        os.stat(path)
    except FileNotFoundError:
        pass
    except OSError:
        return False
    if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
        return False
    return files.is_stream(path) or os.access(os.path.dirname(os.path.realpath(path)), os.W_OK | os.X_OK)


def _loss(path: Path, context: Context, arguments: Namespace) -> Optional[str]:
    """Return a phrase for what writing to the path would destroy, or None."""
    if _identity(path) in map(_identity, _inputs(arguments)):
        return "an input"
    if _is_among(path, list(_own_paths(context, arguments))):
        return "one of jobfit's own files"
    if head := _head(path):
        from jobfit.admin.hook_templates import is_hook  # Jinja2 is slow to import

        if is_hook(path):
            return "one of jobfit's hooks"
        if head == _SQLITE and arguments.command != "backup":
            return "a backup or another database"
    return None


def _inputs(arguments: Namespace) -> Iterator[Path]:
    """Yield the paths that the options name, standard input, and each word of a job's command that names a file."""
    yield _STDIN
    for value in vars(arguments).values():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Path) and not isinstance(each, OutputPath):
                yield each
    for word in getattr(arguments, "words", ()):
        yield from (Path(name) for name in (word, word.partition("=")[2]) if os.path.isfile(name))


def _own_paths(context: Context, arguments: Namespace) -> Iterator[Path]:
    """Yield jobfit's files and directories: those of this command, and the site's if --state or --policy hides them."""
    site = Site()
    with contextlib.suppress(InputError):  # `run` goes on with a broken site.yaml
        site = context.site
    for places in {Places.of(site, arguments.state), Places.of(site)}:
        yield from places.own_paths()
    policies = [context.sources.policy, ETC / "policy.yaml"]
    if arguments.command == "replay" and arguments.compare:
        policies.append(arguments.compare)
    for policy in policies:
        yield policy.parent / "conf.d"
        with contextlib.suppress(OSError):
            yield from policy_files(policy)
    yield from filter(None, [context.sources.site, ETC / "site.yaml"])
    yield from (SHIPPED / "policies", SHIPPED / "etc")


def _is_among(path: Path, own: Iterable[Path]) -> bool:
    """Return whether the path is in `own` or lies below a path in `own`, even through a link."""
    real = Path(os.path.realpath(path))
    if {*map(_identity, (real, *real.parents))} & {*map(_identity, own)}:
        return True
    if not real.exists() or real.stat().st_nlink == 1:
        return False
    below = (Path(directory, name) for each in own for directory, _, names in os.walk(each) for name in names)
    return _identity(real) in map(_identity, below)


def _identity(path: Path) -> Identity:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _head(path: Path) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(_SQLITE))
    return b""
