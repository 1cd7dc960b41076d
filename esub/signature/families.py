"""The names by which a program counts in a family: the same in any directory, and whatever its arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Optional

from esub.signature.arguments import CODE_SUFFIXES, mask_code
from esub.signature.digests import digest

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


def member(program: str, words: Sequence[str]) -> str:
    """A program's name, with its subcommand where that is clear."""
    if words and (words[0] in _VERBS or (program in _TOOLBOXES and _WORD.fullmatch(words[0]))):
        return f"{program} {words[0]}"
    return program


def of_code(interpreter: str, code: str) -> str:
    """Inline code counts but for its strings and numbers. A string that names a script stays."""

    def mask(literal: re.Match[str]) -> str:
        name = literal[0].strip("'\"").rpartition("/")[2]
        return name if "." in name and name.rpartition(".")[2].lower() in CODE_SUFFIXES else "#"

    return f"{interpreter.rstrip('0123456789.')} {_LITERALS.sub('#', mask_code(_LITERAL.sub(mask, code)))}"


@functools.lru_cache(maxsize=64)
def of_programs(*members: str) -> str:
    """The family of a job that runs these."""
    return digest("family", *members)


def of_step(engine: str, name: str) -> str:
    """The family of a workflow's step."""
    return digest("family", engine, name)


def image_name(image: str) -> str:
    """A container image without its registry, directory and version."""
    return _IMAGE_SUFFIX.sub("", image.rstrip("/")[-256:].rpartition("/")[2]) or "container"


def java_program(words: Sequence[str]) -> Optional[tuple[str, Sequence[str]]]:
    """The jar or the main class that `java` runs with these arguments, and the arguments of that."""
    for position, word in enumerate(words):
        if word[:1] not in "-@" and (position == 0 or words[position - 1] not in _JAVA_VALUED):
            name = word.rpartition("/")[2]
            if "$" not in name:
                return name, words[position + 1 :]
            if words[position - 1] == "-jar":
                break
    return None
