"""Finds what chooses a program's work without being its option: a file of any language, a link, or a text fed to it.

There is no end to the languages and the task runners, so none is listed. A file is taken for a script unless it is in
a format that holds data. A format that is missing here splits a sweep, and never merges different work.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Optional

from esub.signature.arguments import CODE_SUFFIXES, mask_place, mask_program, mask_word

DATA_SUFFIXES = frozenset(
    """gz bgz bz2 xz zst zip tar tgz log out err tmp html pdf
    csv tsv tab dat data bin raw json jsonl xml xls xlsx parquet arrow feather db sqlite h5 hdf hdf5 nc nc4 grb grib
    grib2 zarr npy npz pkl pickle rds rda rdata mat dta sav root fits tfrecord
    fq fastq fa fas fasta fna faa fast5 pod5 sra sam bam bai cram crai vcf gvcf bcf bed bim fam bgen gff gff3 gtf paf
    maf bw bigwig mtx h5ad loom mzml aln phy nwk pdb pdbqt cif xyz mol mol2 sdf smi gro xtc trr dcd
    png jpg jpeg tif tiff svg nii dcm mrc svs wav mp3 flac mp4 avi mov mkv las laz shp ply stl vtk vtu
    scs gds oas def spef vcd fsdb""".split()
)
_SETTLED_SUFFIXES = DATA_SUFFIXES | CODE_SUFFIXES  # the first count in the variant, and the second as they are
_LIST_SUFFIXES = ("txt", "lst", "list")  # a sweep has such a file for each job, so their numbers never count
_FILE = re.compile(r"(?:[^\s@:]*/)?([^\s/@:]+)\.([A-Za-z]\w{0,15})\+{0,2}")
_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\w+")
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"[^\W_]+")
_WRITTEN = re.compile(
    r"(?i)^-*o$|(?<![a-z])(?:(?:std)?(?:out|err)|output|error|(?:job)?log|save|dest|result|report|te?mp)"
    r"(?:s|file|dir|name)?(?![a-z])"
)


def script_name(option: str, value: str, data: Sequence[str] = ()) -> Optional[str]:
    """Return what counts of a value that may be a script or a list of commands, or None for any other value.

    `data` are the command's earlier data. A file that is named after one of them is made from it.
    """
    if "." not in value or value.rpartition(".")[2].lower() in _SETTLED_SUFFIXES or len(value) > 1024:
        return None
    file = _FILE.fullmatch(value)
    if file is None or not has_name(file[1]) or is_written(option):
        return None
    samples = {word for datum in data[:8] for word in _WORD.findall(datum.rpartition("/")[2])[:1]}
    if not samples.isdisjoint(_WORD.findall(file[1])):
        return None
    if file[2].lower() in _LIST_SUFFIXES:
        return mask_place(value.removeprefix("./"))
    return mask_program(value[: file.start(1)]) + mask_word(file[1]) + mask_place(value[file.end(1) :])


def has_name(path: str) -> bool:
    """Return whether a path says anything besides its variables, numbers and wildcards."""
    return bool(_LETTER.search(_VARIABLE.sub("", path) if "$" in path else path))


def is_written(name: str) -> bool:
    """Return whether the name of an option, a variable or a file says that it takes the job's output."""
    return bool(name and _WRITTEN.search(name[-64:]))


def without_samples(names: Sequence[str], samples: Collection[str]) -> list[str]:
    """Return the names with a star in place of each word of the job's samples."""
    words = {word for word in _WORD.findall(" ".join(samples)) if not word.isdigit()}
    return [_WORD.sub(lambda word: "*" if word[0] in words else word[0], name) for name in names]
