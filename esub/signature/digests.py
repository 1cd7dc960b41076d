"""Makes the digests by which a job and its family are known. None is keyed, so none is stored as it is.

A program counts in a family under a name that is the same in any directory, and whatever its arguments.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Optional

from esub.signature.arguments import is_code, mask_code, mask_place, mask_program
from esub.signature.shell import basename

_HOME = re.compile(r"(?<![\w./#*-])(?:(?:/[\w.#-]+){0,3}?/(?:homes?[\d#]*|[Uu]sers?)|/u)(?:/\w(?=/))?/([^/\s\0:]+)")
_OWN_HOME = re.compile(r"\$HOME\b|\$\{HOME\}")
# A first word could also be a sample, so it counts only for these programs, or if it is one of these verbs.
_TOOLBOXES = frozenset(
    """samtools bcftools bedtools bamtools sambamba gatk picard picard.jar bwa bwa-mem2 salmon kallisto cellranger
    cellranger-arc cellranger-atac spaceranger diamond mmseqs foldseek seqkit seqtk qiime checkm gtdbtk macs2 macs3
    dorado nanopolish vg jellyfish meryl mash sourmash umi_tools gmx gmx_mpi gmx_d git cargo go bazel dotnet""".split()
)
_VERBS = frozenset(
    """align analyse analyze annotate assemble benchmark build call classify cluster compile convert count decode
    dedup download encode eval evaluate export extract filter finetune fit generate index infer map merge plot
    predict prepare preprocess pretrain quant query render search simulate solve sort split stats test train trim
    validate view""".split()
)
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_-]{1,40}")
_LITERAL = re.compile(r"""'[^'\n]*'|"[^"\n]*"|(?<![A-Za-z_\d])\d[\d.]*(?:e[-+]?\d+)?""")
_LITERALS = re.compile(r"#(?:[ ,]+#)+")
_IMAGE_SUFFIX = re.compile(r"(?:[-_]v?\d+(?:\.\d+)*)?\.(?:sif|simg|img|sqsh)$|[:@].*")
_JAVA_VALUED = frozenset("-cp -classpath --class-path -p --module-path --add-modules --add-opens --add-exports".split())


def digest(*tokens: str) -> str:
    """Return an unkeyed hash of the tokens, in order."""
    return hashlib.blake2b("\0".join(tokens).encode("utf-8", "surrogateescape"), digest_size=12).hexdigest()


def portable_digest(tokens: list[str], cwd: str) -> str:
    """Return a digest that does not tell in which directory the job runs, or whose home its paths are in."""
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
    """Return each way in which a token may spell the directory or its owner's name, with what is to replace it."""
    inside = f"{cwd.rstrip('/')}/"
    paths = [(f"\0{path}", "\0") for path in (inside, mask_place(inside), mask_program(inside)) if len(path) > 1]
    if home := _HOME.match(cwd):
        paths += [(f"/{name}/", "/$USER/") for name in (home[1], mask_place(home[1]))]
    return tuple(dict.fromkeys(paths))


def member(program: str, words: Sequence[str]) -> str:
    """Return a program's name in a family, with its subcommand where that is clear."""
    if words and (words[0] in _VERBS or (program in _TOOLBOXES and _WORD.fullmatch(words[0]))):
        return f"{program} {words[0]}"
    return program


def member_of_code(interpreter: str, code: str) -> str:
    """Return the name of inline code in a family: the code without its numbers, and strings that name no script."""

    def mask(literal: re.Match[str]) -> str:
        name = basename(literal[0].strip("'\""))
        return name if is_code(name) else "#"

    return f"{interpreter.rstrip('0123456789.')} {_LITERALS.sub('#', mask_code(_LITERAL.sub(mask, code)))}"


@functools.lru_cache(maxsize=64)
def family_of_programs(*members: str) -> str:
    """Return the family of a job that runs these programs."""
    return digest("family", *members)


def family_of_step(engine: str, name: str) -> str:
    """Return the family of a workflow's step."""
    return digest("family", engine, name)


def image_name(image: str) -> str:
    """Return the name of a container image, without its registry, directory and version."""
    return _IMAGE_SUFFIX.sub("", basename(image.rstrip("/")[-256:])) or "container"


def java_program(words: Sequence[str]) -> Optional[tuple[str, Sequence[str]]]:
    """Return the jar or the main class that `java` runs with these arguments, and the words after it."""
    for position, word in enumerate(words):
        if word[:1] not in "-@" and (position == 0 or words[position - 1] not in _JAVA_VALUED):
            name = basename(word)
            if "$" not in name:
                return name, words[position + 1 :]
            if words[position - 1] == "-jar":
                break
    return None
