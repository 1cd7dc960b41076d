"""Takes a second look at the values that `arguments.py` masks.

A value that names the model, design, reference or size is *telling*, and goes back into the signature. One that names
the job's *data* goes into its variant. Seeds, outputs and temporary names go into neither.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple, Optional

from esub.signature.arguments import FRACTION, mask_place, mask_random, reduce_value
from esub.signature.choices import is_written, script_name


class Role(enum.IntEnum):
    """What the name of an option or a variable says of its value."""

    NONE = enum.auto()
    INCIDENTAL = enum.auto()  # a seed, an output or a label
    SAMPLE = enum.auto()
    SIZE = enum.auto()
    SUBJECT = enum.auto()  # the model, design or reference, or the file that says what to run
    SUBJECT_OR_SAMPLE = enum.auto()  # a subject if a word or a directory, a sample if a number or a file


class Details(NamedTuple):
    """What some arguments add to a job's signature, and to its variant."""

    telling: Sequence[str]
    data: Sequence[str]
    files: Sequence[str] = ()  # that may be scripts; see `choices.py`


_WRITTEN = frozenset("out output outputs outdir outfile outprefix o save dest result results report".split())
_ROLES = {
    **dict.fromkeys(
        """seed seeds rng random uuid log logs logdir logfile tmp temp tmpdir scratch workdir cache rep replicate
        repeat trial run job exp label port host addr url endpoint date comment lr rank rg wandb rdzv""".split(),
        Role.INCIDENTAL,
    ),
    **dict.fromkeys("sample subject patient donor specimen accession fold chunk shard part idx".split(), Role.SAMPLE),
    **dict.fromkeys(
        """model models arch architecture backbone encoder decoder net network pretrained weights tokenizer method
        algorithm algo solver dataset datasets benchmark genome genomedir transcriptome ref refs reference species
        organism assembly gtf db dbs database basis design top block dut testbench tb netlist filelist flist config
        configs configfile cfg conf params paramfile recipe deck makefile mesh grid topology class llm repo
        checkpoint ckpt parameters settings""".split(),
        Role.SUBJECT,
    ),
    **dict.fromkeys("index task data datadir experiment case bfile".split(), Role.SUBJECT_OR_SAMPLE),
}
_SAMPLE_WORDS = frozenset({"name", "id", "ids", "tag", "prefix"})  # unless another word says of what
_SIZE_WORD = re.compile(
    r"\w*(?:mem|memory|size|threads?|cores|cpus|gpus|procs?|nodes|tasks|ranks|workers|batch|dims?|len|length)(?:[kmg]b)?"
    r"|ram|heap|[kmg]i?b|layers|hidden|heads|width|height|depth|resolution|ecut|cutoff|elements|bodies|tokens|n|num|max"
    r"|levels?|refine|refinements?|order|degree"
    r"|n(?:atoms?|bod(?:y|ies)|cells?|cols?|elems?|grid|part(?:icles)?|points?|pts|rows?|samples?|sites?)"
)
_JAVA_PROPERTY = re.compile(r"^-D(?=\w)")
_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

# Options whose names say nothing, by the programs for which they name the subject or a size.
_OWN_OPTIONS = {
    program: frozenset(options.split())
    for programs, options in (
        ("bowtie bowtie2 hisat2 centrifuge", "-x"),
        ("salmon kallisto", "-i"),
        ("diamond", "-d"),
        ("freebayes", "--fasta"),
        ("make gmake ninja scons", "-C -f --directory --file"),
        ("cmake", "--build -S"),
        ("xrun irun ncverilog vcs vlog vcom vlogan qrun verilator iverilog xvlog", "-f -F -c -file"),
        ("dc_shell pt_shell icc2_shell fm_shell genus innovus tempus vivado", "-f -file -files -init -source"),
        ("gmx gmx_mpi gmx_d mdrun", "-s -deffnm"),
        ("pmemd pmemd.cuda pmemd.MPI sander", "-p"),
        ("abaqus", "job input inp"),
        ("llama-cli llama-bench", "-m"),
        ("jsrun", "-r -a -g"),
        ("aprun", "-d"),
    )
    for program in programs.split()
}
_TAKES_REFERENCE_FIRST = frozenset(
    "bwa bwa-mem2 minimap2 bowtie blat lastz winnowmap ngmlr pbmm2 nucmer hmmsearch hmmscan vllm".split()
)
_READS_DECKS = re.compile(
    r"g(?:03|09|16)|orca|nwchem|psi4|molpro|qchem|rungms|(?:pw|ph|cp|neb)\.x|cp2k\S*|abinit|siesta|castep\S*"
    r"|lmp\S*|lammps|namd\d?|mcnp\d?|ls-?dyna\S*|fluent|nastran|ansys\d*|mapdl|comsol|calibre"
)
_DECK_SUFFIXES = frozenset(
    """yaml yml toml ini cfg conf config gin nml prm par param params inp com gjf nw mdp tpr namd lmp jou fds msh f
    flist vc v sv vhd vhdl sdc xdc ys sby mak i mph gguf onnx safetensors""".split()
)
_DECK_STEMS = frozenset({"Makefile", "makefile", "GNUmakefile", "namelist"})
_NUMBERED_SUFFIXES = frozenset({"in", "pt", "pth", "ckpt"})  # of files that a sweep may have one of for each job
_SETTINGS = re.compile(r"conf|cfg|param|setting")
_FASTA = re.compile(r"\.(?:fa|fasta|fna|mmi|2bit)(?:\.gz)?$")
# Options that name the subject for any program, if their value looks like this.
_SHORT_OPTIONS = {
    **dict.fromkeys(("-R", "-r", "-T", "-f"), _FASTA),
    "-x": re.compile("/"),
    "-m": re.compile(r"^[\w-]+/[\w.-]+$"),
    "-c": re.compile(r"\.(?:json|xml)$"),
}
_FILE = re.compile(r"\.[A-Za-z]\w{0,7}$")
_CLASS = re.compile(r"(?:[a-z]\w*[./]){2,}[A-Z][a-z]\w*")
_COUNTER = re.compile(
    r"(?i)((?<![a-z])(?:seed|run|rep|sample|trial|fold|job|task|chunk|part|chr|iter|step|epoch|checkpoint)[-_=]?)\d+"
    r"|(?<=/)\d+(?=/|$)"
)
_TEMPORARY = ("/tmp/", "/var/tmp/", "/dev/", "$TMP", "${TMP")
_SETTING = re.compile(r"([-+~]{0,2}[A-Za-z_][\w.:/@-]*)=(.*)", re.S)
_GLUED = re.compile(r"(-[A-Za-z])(\d.*|[^/\n]*/.*)")


def of_arguments(program: str, words: Sequence[str], signed: Container[str]) -> Details:
    """Return the details of arguments whose variables are filled in, less what the signature has in `signed`."""
    telling, files = [], []
    data: list[str] = []
    own, reads_decks = _OWN_OPTIONS.get(program, ()), _reads_decks(program)
    wants_reference = program in _TAKES_REFERENCE_FIRST
    for option, value in _pairs(words):
        role = Role.SUBJECT if option in own else role_of(option)
        may_be_subject = reads_decks or (wants_reference and (not option or _FASTA.search(value)))
        if may_be_subject and role is not Role.INCIDENTAL and _is_path(value):
            role, wants_reference = Role.SUBJECT, False
        kept, datum = _judge(role, option, value)
        if kept and (kept not in signed or kept != reduce_value(option, value)):
            telling += [option, kept]
        elif not kept and "." in value and value not in signed and (name := script_name(option, value, data)):
            files.append(name)
        if datum and value not in signed:
            data.append(datum)
    return Details(telling, data, files)


@functools.lru_cache(maxsize=256)
def of_variable(name: str, value: str) -> Details:
    """Return the details of a variable. Unless it names a file or has a role, it is judged where a command uses it."""
    role, files = role_of(name), [file] if (file := file_name(name, value)) else ()
    if role is Role.NONE:
        return Details((), (), files)
    kept, datum = _judge(role, name, value)
    signed = reduce_value(name, value)
    telling = [name, kept] if kept and kept != signed else ()
    return Details(telling, [datum] if datum and value != signed else (), () if kept or value == signed else files)


def file_name(option: str, value: str) -> Optional[str]:
    """Return what counts of a file that says what to run, or None for any other value."""
    if "." not in value or is_written(option) or not _is_path(value):
        return None
    return _judge(Role.NONE, option, value)[0] or script_name(option, value)


def names_sample(variable: str) -> bool:
    """Return whether a variable surely holds a sample. A mere `NAME` may as well hold that of a script."""
    return any(_ROLES.get(part.lower()) is Role.SAMPLE for part in _PARTS.findall(variable[:64]))


def size_class(number: str) -> Optional[str]:
    """Return what counts of a number that no option explains, which may be a size, a seed or a counter.

    A round number is taken for a size. Any other of three or four digits keeps its first digit, so that a sweep over a
    thousand of them has few signatures.
    """
    if not 3 <= len(number) <= 18 or number[0] == "0" or not number.isascii():
        return None
    if len(number) > 4:
        return number if int(number) % 100 == 0 or int(number) % 256 == 0 else None
    return number if int(number) % 50 == 0 or int(number) % 32 == 0 else number[0].ljust(len(number), "#")


@functools.lru_cache(maxsize=2048)
def role_of(name: str) -> Role:
    """Return a name's role. The last word with one counts, so `--model-name` is a subject and `--model-seed` is not."""
    parts = [part.lower() for part in _PARTS.findall(_JAVA_PROPERTY.sub("", name[:64]))]
    if not parts:
        return Role.NONE
    sizes = parts[-1] not in _SAMPLE_WORDS and any(map(_SIZE_WORD.fullmatch, parts))
    is_output = not _WRITTEN.isdisjoint(parts) or parts[-2:] in (["checkpoint", "dir"], ["ckpt", "dir"])
    if "seed" in name.lower() or (is_output and not sizes):
        return Role.INCIDENTAL
    role = next((_ROLES[part] for part in reversed(parts) if part in _ROLES), Role.NONE)
    if role is Role.SUBJECT_OR_SAMPLE and any(_ROLES.get(part) is Role.SUBJECT for part in parts):
        return Role.SUBJECT
    if sizes and role is not Role.SUBJECT:
        return Role.SIZE
    return Role.SAMPLE if role is Role.NONE and parts[-1] in _SAMPLE_WORDS else role


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value together with the option that it may belong to."""
    option = ""
    for word in words:
        dashed = word[:1] == "-"
        if setting := ("=" in word and _SETTING.fullmatch(word)) or (dashed and _GLUED.fullmatch(word)):
            yield setting[1], setting[2]
        elif dashed and not word[1:2].isdigit():
            option = word
            continue
        elif word:
            yield option, word
        option = ""


@functools.lru_cache(maxsize=256)
def _reads_decks(program: str) -> bool:
    return bool(_READS_DECKS.fullmatch(program))


def _is_path(value: str) -> bool:
    return " " not in value and "\\" not in value and bool("/" in value or _FILE.search(value[-9:]))


@functools.lru_cache(maxsize=512)
def _judge(role: Role, option: str, value: str) -> tuple[Optional[str], Optional[str]]:
    """Return what the signature gets of a value, and what the variant gets."""
    if role is Role.INCIDENTAL:
        return None, None
    if value.isdigit():
        if role in (Role.SIZE, Role.SUBJECT):
            return value, None
        kept = size_class(value) if role is Role.NONE else None
        return kept, None if kept == value else value
    if role is Role.SIZE and value[:1].isdigit() and not _is_path(value):
        return value.lower(), None
    if "(" in value or "`" in value or len(value) > 1024 or (value[-1:].isdigit() and FRACTION.fullmatch(value)):
        return None, None
    plain = mask_random(value).removeprefix("./")
    kept = None if role is Role.SAMPLE else _subject(role, option, plain)
    return kept, None if kept == plain or plain == "*" or value.startswith(_TEMPORARY) else plain


def _subject(role: Role, option: str, value: str) -> Optional[str]:
    """Return a value with its counters masked if it names what the job works on, and otherwise None."""
    stem, dot, suffix = value.rpartition("/")[2].rpartition(".")
    is_deck = suffix in _DECK_SUFFIXES or stem in _DECK_STEMS if dot else suffix in _DECK_STEMS
    is_named = role is Role.SUBJECT or (option in _SHORT_OPTIONS and _SHORT_OPTIONS[option].search(value))
    if is_named or is_deck or (suffix[:1].isupper() and _CLASS.fullmatch(value)):
        return _COUNTER.sub(r"\1#", value)
    is_numbered = dot and (suffix in _NUMBERED_SUFFIXES or (suffix in ("json", "xml") and _SETTINGS.search(value)))
    if is_numbered or (role is Role.SUBJECT_OR_SAMPLE and not _FILE.search(value)):
        return mask_place(value)
    return None


def clear_caches() -> None:
    """Forget the texts that were seen, which may be long."""
    for cache in (of_variable, role_of, _reads_decks, _judge):
        cache.cache_clear()
