"""Writes the files that a command's options name, so that a write that fails leaves the earlier file whole."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Optional, Union

from jobcore.errors import JobfitError
from jobcore.files import write_atomic
from jobcore.masking import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/[^/]+)/fd/\d+")


def is_stdout(path: Optional[Path]) -> bool:
    return str(path) == "-"


def is_stream(path: Path) -> bool:
    """Return whether the path is a device, a pipe or an open descriptor, which is written to and never replaced."""
    return bool(_DESCRIPTOR.fullmatch(os.path.abspath(path))) or (path.exists() and not path.is_file())


def write(path: Path, data: Union[bytes, Iterable[bytes]], mode: Optional[int] = 0o600) -> None:
    """Write to a file, or for `-` to standard output. A file that is there keeps its mode and its owner.

    A new one is private, since most name other users' jobs. With a `mode` of None, the umask decides.
    """
    pieces = [data] if isinstance(data, bytes) else data
    if is_stdout(path):
        sys.stdout.flush()
        sys.stdout.buffer.writelines(pieces)
    elif is_stream(path):
        with open(path, "ab") as stream:
            stream.writelines(pieces)
    else:
        try:
            _replace(Path(os.path.realpath(path)), pieces, mode)
        except OSError as error:
            raise JobfitError(f"{path}: {error.strerror}, so it is left as it was; choose another place") from None


def write_plot(path: Path, figure: Figure, dpi: int = 100) -> None:
    """Write a figure in the format that the file's name ends in."""
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=dpi)
    write(path, picture.getvalue(), mode=None)


def _replace(path: Path, pieces: Iterable[bytes], mode: Optional[int]) -> None:
    if path.exists():
        earlier = path.stat()
        write_atomic(path, pieces, earlier.st_mode & 0o777, owner=(earlier.st_uid, earlier.st_gid))
    else:
        write_atomic(path, pieces, 0o666 & ~_umask() if mode is None else mode)


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _cell(value: object) -> object:
    """Format a value, with a ' before any text that a spreadsheet would run as a formula.

    That includes text after a semicolon, since some spreadsheets split cells there.
    """
    if isinstance(value, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", one_line(value))
    return f"{value:.6f}" if isinstance(value, float) else value


def csv_lines(rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """Yield each row as a line of CSV that is safe to open in a spreadsheet."""
    import csv  # every command loads this module, and few write CSV

    for row in rows:
        text = io.StringIO()
        csv.writer(text).writerow(map(_cell, row))
        yield text.getvalue().encode("utf-8", "replace")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write the rows to `path`, or to standard output if that is `-`."""
    write(path, csv_lines(rows))
