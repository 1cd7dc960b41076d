"""Reduces a command's arguments to what can bear on its memory.

What varies across a sweep is masked: file names, sample names, seeds, rates, temporary paths. What may set the
size of the work is kept. A word that could be either is kept, since a wrong split only loses a saving.

Released signatures depend on these rules, so further ones go into `details.py`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

CODE_SUFFIXES = frozenset(
    """py pyc r rmd qmd ipynb jl pl rb lua m tcl do sas jar js sh bash csh tcsh ksh zsh smk nf wdl cwl
    mk awk sif simg img exe x""".split()
)
_NEUTRAL = frozenset(
    """seed seeds rng random id ids uuid name label tag prefix suffix out output outputs outdir outfile
    outprefix log logs logdir logfile tmp temp tmpdir scratch workdir sample subject patient donor
    specimen accession rep replicate repeat trial fold run task job index idx chunk shard part port
    host url date comment rg lr o""".split()
)
_SIZING = frozenset(
    """size sizes mem memory ram heap buffer cache threads thread nthreads cores ncores cpus ncpus
    procs nprocs processes workers jobs parallel batch batchsize bs dim dims dimension width height
    depth layers hidden grid mesh resolution res length len count num number samples particles atoms
    cells points rows cols columns kmer window max limit scale np nx ny nz n k t p j m c @""".split()
)
_NAMING = frozenset(
    """model arch architecture backbone method mode algorithm algo solver dataset genome ref reference
    db database basis design top block""".split()
)
_RANDOM = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![a-z])(?:tmp|temp)[._-]?[a-z0-9_]{6,}"
    r"|(?<![a-z0-9])(?=[a-f]{0,64}\d)[0-9a-f]{7,}(?![a-z0-9])",
    re.I,
)
_MAY_BE_RANDOM = re.compile(r"[0-9a-fA-F]{7}|[mM][pP]")  # much quicker than _RANDOM
_SEED = re.compile(r"(?i)(seed\W{1,3})\d+")
_DIGITS = re.compile(r"\d+")
_DIGITS_OUTSIDE_VERSIONS = re.compile(r"(\d+(?:\.\d+)+)|\d+")
FRACTION = re.compile(r"[-+]?(?:\d+\.\d*|\.\d+|\d+(?=e-))(?:e[-+]?\d+)?", re.I)
_QUANTITY = re.compile(r"\d+(?:\.\d+)?(?:[kmgt]i?b?|e\+?\d+)|\d+(?:x\d+)+", re.I)
_IDENTIFIER = re.compile(r"\d{3}|^[A-Z]{1,3}[-_]?\d+$|(?:sample|rep|run|seed|chr|part|lane|id)[-_]?\d|[-_]\d+$")
_REGION = re.compile(r"[\w.]+:\d[\d,]*-\d[\d,]*")
_SUFFIX = re.compile(r"\.([A-Za-z][A-Za-z0-9]{0,7})(\.(?:gz|bz2|xz|zst))?$")
_SUBSTITUTION = re.compile(r"(\$\(|`)\s*([^\s()`]*).*", re.S)
_SETTING = re.compile(r"(\+{0,2}[A-Za-z_][\w.-]*|-{1,2}[A-Za-z@][\w.:-]*)=(.*)", re.S)
_GLUED = re.compile(r"(-[A-Za-z@])(\d.*|[^/\n]*/.*)")
_WRITTEN = re.compile(r"(?i)^-*o$|out|log|tmp|temp|dest|result|report|checkpoint")
_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|@")


def is_code(name: str) -> bool:
    """Return whether a file's suffix is that of a script or a program."""
    return "." in name and name.rpartition(".")[2].lower() in CODE_SUFFIXES


def mask_random(text: str) -> str:
    """Put a star in place of each UUID, hash and temporary name."""
    return _RANDOM.sub("*", text) if _MAY_BE_RANDOM.search(text) else text


@functools.lru_cache(maxsize=256)
def mask_place(path: str) -> str:
    """Mask a directory's numbers. Its words stay, since they may name the design or the project."""
    return _DIGITS.sub("#", mask_random(path))


@functools.lru_cache(maxsize=256)
def mask_program(path: str) -> str:
    """Mask the numbers in a program's directory, but for versions. The digits of its name stay."""
    directory, slash, name = mask_random(path.removeprefix("./")).rpartition("/")
    return _DIGITS_OUTSIDE_VERSIONS.sub(lambda match: match[1] or "#", directory) + slash + name


def mask_word(word: str) -> str:
    """Mask the numbers of a word that looks like one of a series, such as `S0041` or `case_7`, but not `stage2`."""
    return mask_place(word) if _IDENTIFIER.search(word) else mask_random(word)


def mask_code(text: str) -> str:
    """Mask the seeds and random names in code, and drop its layout."""
    if not text:
        return ""
    return " ".join(_SEED.sub(r"\1#", mask_random(text)).split())


def reduce_arguments(words: Sequence[str]) -> list[str]:
    """Return the options as they are, each with its value reduced."""
    stems = {word.rpartition("/")[2].partition(".")[0] for word in words if "/" in word or "." in word}
    reduced, option = [], ""
    for position, word in enumerate(words):
        if setting := ("=" in word and _SETTING.fullmatch(word)) or (word[:1] == "-" and _GLUED.fullmatch(word)):
            reduced += [setting[1], reduce_value(setting[1], setting[2])]
            option = ""
        elif word[:1] == "-" and not word[1:2].isdigit():
            option = word
            reduced.append(word)
        else:
            # The first word may be a subcommand; later, a word that also names a file is a sample.
            sample = position > 0 and word in stems and _role(option) != "naming"
            reduced.append("*" if sample else reduce_value(option, word))
            option = ""
    return reduced


def data_files(words: Sequence[str]) -> Iterator[str]:
    """Yield the words that may name a file which the program reads."""
    option = ""
    for word in words:
        if word[:1] == "-" and "=" not in word:
            option = word
            continue
        if "=" in word:
            option, _, word = word.partition("=")
        suffix = _SUFFIX.search(word[-16:]) if "." in word else None
        named = suffix[1].lower() not in CODE_SUFFIXES if suffix else "/" in word
        if named and not _WRITTEN.search(option):
            yield word
        option = ""


@functools.lru_cache(maxsize=512)
def reduce_value(option: str, value: str) -> str:
    """Return a value as it counts in a signature: itself, or a mask for its kind."""
    role = _role(option)
    suffix = _SUFFIX.search(value[-16:]) if "." in value else None
    if suffix and suffix[1].lower() in CODE_SUFFIXES and " " not in value:
        return mask_program(value)
    if "(" in value or "`" in value:
        return mask_code(_SUBSTITUTION.sub(r"\1\2", value))
    if value[:1].isdigit() and _QUANTITY.fullmatch(value) and role != "neutral":
        return value.lower()
    if role == "neutral" or value.startswith("@RG") or (":" in value and _REGION.fullmatch(value)):
        return "*"
    if role == "naming":
        return mask_random(value)
    return _reduce_by_form(option, value, suffix[1] if suffix else "", is_size=role == "sizing")


def _reduce_by_form(option: str, value: str, suffix: str, *, is_size: bool) -> str:
    """Reduce a value by what it looks like: a number, several words, a file, a directory or a name."""
    if value.lstrip("-").isdigit():
        # An unnamed number may be a seed or a size, so only numbers of like magnitude are taken as one kind.
        return value if is_size else "#" * max(len(value), 2)
    if FRACTION.fullmatch(value):
        return value if is_size and len(option) > 2 else "#.#"
    if " " in value:
        return " ".join(reduce_arguments(value.split()))
    if suffix:
        return f"*.{suffix.lower()}"
    if "/" in value:
        return "*/"
    return mask_word(value)


@functools.lru_cache(maxsize=2048)
def _role(option: str) -> str:
    """Return what an option's name says of its value. The last word counts, as in `--sample-size`."""
    name = option[:64].lstrip("-+")
    parts = [part.lower() for part in _PARTS.findall(name)]
    if len(parts) > 1 and parts[0] in ("n", "num", "max"):
        return "sizing"
    for part in reversed(parts):
        if part in _NEUTRAL:
            return "neutral"
        if part in _SIZING:
            return "sizing"
        if part in _NAMING:
            return "naming"
    return "neutral" if "seed" in name.lower() else ""
