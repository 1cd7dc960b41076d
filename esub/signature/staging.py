"""The input files of a workflow's task, from where its engine names them."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Callable
from typing import Optional

from esub.signature.engines import Step

MAX_INPUTS = 32
_MAX_CHARS = 16_384  # of a list, which is far more than that many paths take
ReadList = Callable[[str], Optional[str]]

_STAGED = re.compile(r"(?:^[ \t]*|&& )(?:ln|cp)(?: -\w+)* ((?:[^\s\\]|\\.)+) \S", re.M)
_STAGE_FILE = re.compile(r"bash (\S{0,1024}\.command\.stage)")
_PROPERTY = re.compile(r'^# properties = .{0,400}?"input": \[((?:"[^"\n]*"(?:, )?)*)', re.M)
_WAITED = re.compile(r"--wait-for-files(-file)?[ =]")
_WORD = re.compile(r"""'([^'\n]*)'|"([^"\n]*)"|([^\s'"]+|\n)""")
_SNAKEMAKES_OWN = re.compile(r"(?:^|/)\.snakemake/(?!storage/)")
_WORKDIR = re.compile(r"""(?<![^\s'"])(/[^\s'"]{0,1024})/\.snakemake/tmp\.""")
_CD = re.compile(r"""^cd ['"]?([^\s'"]+)['"]? &&""", re.M)
_LOCALISED = re.compile(r"""/inputs/-?\d+/[^\s'"`;|&<>(),]+""")


def inputs_of(step: Step, text: str, script: str, read: ReadList) -> list[str]:
    """`text` is what was submitted and `script` the task's own. A path may be relative to the job's directory."""
    if step.engine == "nextflow":
        paths = _of_nextflow(text, read)
    elif step.engine == "snakemake":
        paths = _of_snakemake(text, read)
    elif step.engine == "cromwell" and step.script:
        # The script may have a container's paths, so only their ends count.
        call = step.script.rpartition("/execution/")[0]
        paths = [call + found[0] for found in itertools.islice(_LOCALISED.finditer(script), 8 * MAX_INPUTS)]
    else:
        paths = []
    return list(dict.fromkeys(paths))[:MAX_INPUTS]


def _of_nextflow(text: str, read: ReadList) -> list[str]:
    """A long list of links is moved from `nxf_stage` to a file of its own."""
    stage = text.partition("nxf_stage() {")[2][: 4 * _MAX_CHARS].partition("\n}")[0]
    if ".command.stage" in stage and (file := _STAGE_FILE.search(stage)):
        stage = read(file[1]) or ""
    return [found[1].replace("\\", "") for found in itertools.islice(_STAGED.finditer(stage), MAX_INPUTS)]


def _of_snakemake(text: str, read: ReadList) -> list[str]:
    """Over 20 files to wait for are listed in a file. The first is a temporary directory, in the workflow's own."""
    waited = _WAITED.search(text)
    listed = text[waited.end() : waited.end() + _MAX_CHARS] if waited else ""
    paths = _words(listed)
    if named := _PROPERTY.search(text[:_MAX_CHARS]):
        paths = named[1].split('"')[1::2]
    elif waited and waited[1] and paths:
        paths = (read(paths[0]) or "")[:_MAX_CHARS].split("\n")
    found = _WORKDIR.search(listed[:2048]) or _CD.search(text)
    wanted = (path for path in paths if path and not _SNAKEMAKES_OWN.search(path))
    return [posixpath.join(found[1] if found else "", path) for path in itertools.islice(wanted, MAX_INPUTS)]


def _words(text: str) -> list[str]:
    """Up to the next option. The whole command may be quoted once more."""
    words: list[str] = []
    for found in _WORD.finditer(text.replace("'\"'\"'", "'").replace("'\\''", "'").replace('\\"', '"')):
        word = found[1] or found[2] or found[3] or ""
        if word.lstrip(" ").startswith(("--", "&&", "||", "\n")) or len(words) > 2 * MAX_INPUTS:
            break
        words.append(word)
    return words
