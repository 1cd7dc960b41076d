"""Recognises pilots, whose work is decided after they start, and the tasks of workflow engines with their inputs."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Optional

from esub.signature.arguments import mask_place

_NEXTFLOW_HEADER = re.compile(r"^(?:### name: '|# NEXTFLOW TASK: )([\w:.-]+)", re.M)
_NEXTFLOW_NAME = re.compile(r"nf-([\w:.-]+?)(?:_?\(.*)?", re.S)
_NEXTFLOW_TAG = re.compile(r"[ _]?\(([^\n)]{1,200})\)")
_NEXTFLOW_SCRIPT = re.compile(r"(?<![^\s\"'])[^\s\"']{0,1024}\.command\.sh")
_SNAKEMAKE_PROPERTIES = re.compile(r'^# properties = \{.{0,200}?"(?:rule|groupid)": "([^"]+)"', re.M)
_SNAKEMAKE_RULES = re.compile(r"--allowed-rules((?: +['\"]?\w+['\"]?)+)")
_SNAKEMAKE_TARGET = re.compile(r"--target-jobs +['\"]?(\w+):")
_SNAKEMAKE_WILDCARDS = re.compile(r"--target-jobs +['\"]?\w+:([^\s'\"]{1,1024})")
_SNAKEFILE = re.compile(r"--snakefile[ =]+['\"]?([^\s'\"]+)")
_CROMWELL_CALL = re.compile(r"/([\w.-]{1,200})/[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}/call-([\w.-]+)")
_CROMWELL_SCRIPT = re.compile(r"(?<![^\s\"'])[^\s\"']{0,1024}/execution/script\b")
_TOIL = re.compile(r"_toil_worker +(\S+)")
_TOIL_GENERIC = ("CWLJob", "WDLTaskJob", "JobFunctionWrappingJob", "FunctionWrappingJob", "EncapsulatedJob")
_TOIL_SCATTER = re.compile(r"\.(?:iteration)?\d+(?=\.|$)")
_SUBMITIT = re.compile(r"submitit\.core\._submit")
_PILOT = re.compile(
    r"[ /](?:distributed\.cli\.dask_(?:worker|spec)|dask[- ](?:cuda[- ])?worker|dask-mpi|process_worker_pool"
    r"|wr runner|ray start|ipengine|ipyparallel|hq worker|work_queue_worker|vine_worker|glidein|condor_master"
    r"|rlaunch|celery|spark-class|start-worker\.sh|jupyter[- ](?:lab|notebook|server)|jupyterhub-singleuser"
    r"|rserver|code-server|vncserver|sshd|clustermq:::worker|nextflow run|cromwell\S{0,200} (?:run|server))"
)
_SUBMITTERS = {
    # A pattern that starts with its text is found much sooner. A name in a directory's path runs nothing.
    name: re.compile(rf"{name}(?<![\w.]{name})(?![\w.-]*/)\b")
    for name in """sbatch salloc bsub bwait qsub snakemake nextflow toil miniwdl makeflow pegasus bpipe jobmode canu
    submitit dask_jobqueue parsl drmaa batchtools clustermq""".split()
}
MAX_INPUTS = 32
_MAX_CHARS = 16_384  # of a list of inputs: far more than MAX_INPUTS paths take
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


@dataclass(frozen=True)
class Step:
    """One kind of task of a workflow."""

    engine: str
    name: str
    scope: str = ""  # tells apart workflows that use the same name
    script: Optional[str] = None  # the file that holds the task's own commands
    unlearnable: Optional[str] = None
    module: str = ""  # the step's name in any workflow and any directory, if it is not `name`
    sample: str = ""  # which of the step's tasks this is
    earlier_name: str = ""  # the `name` that release ab691ba gave the step, if it differs

    @property
    def label(self) -> str:
        if self.engine == "submitit":
            return self.engine
        return f"{self.engine} {self.module if self.engine == 'toil' and self.module else self.name}"

    @property
    def scope_is_place(self) -> bool:
        """Return whether the scope is a path, and so one user's own."""
        return self.engine != "cromwell"


def is_pilot(command: str) -> bool:
    """Return whether the command starts a worker or a server, whose work comes later."""
    return bool(_PILOT.search(f" {command}"))


def names_submitter(text: str) -> bool:
    """Return whether code of any language names a command, an engine or a library that submits jobs."""
    return any(pattern.search(text) for name, pattern in _SUBMITTERS.items() if name in text)


def workflow_step(text: str, job_name: str, cwd: str) -> Optional[Step]:
    """Return the engine, name and scope of the workflow step that the script `text` runs, or None if it runs none.

    The engines are Nextflow, Snakemake, Cromwell, Toil and submitit. Most jobs belong to none of them, so a cheap test
    for a substring comes before each pattern.
    """
    if "NEXTFLOW" in text or ".command." in text or "nxf_" in text:
        process = _NEXTFLOW_HEADER.search(text) or _NEXTFLOW_NAME.fullmatch(job_name)
        if process:
            script = _NEXTFLOW_SCRIPT.search(text)
            tag = _NEXTFLOW_TAG.match(process.string, process.end(1))
            return Step(
                "nextflow",
                process[1].replace(":", "_"),
                script=script[0] if script else ".command.sh",
                module=nextflow_module(process[1]),
                sample=tag[1] if tag and not tag[1].isdigit() else "",  # a task with no tag is numbered
            )
    if "snakemake" in text and (step := _snakemake(text, cwd)):
        return step
    if "/call-" in text and (calls := _CROMWELL_CALL.findall(text.partition("/execution")[0][-2048:])):
        script = _CROMWELL_SCRIPT.search(text)
        return Step("cromwell", calls[-1][1], "/".join(name for name, _ in calls), script[0] if script else None)
    if "_toil_worker" in text and (toil := _TOIL.search(text)):
        return _toil(toil[1], job_name, cwd)
    if "submitit" in text and _SUBMITIT.search(text):
        unnamed = "a submitit job with no name can run anything" if job_name in ("", "submitit") else None
        return Step("submitit", mask_place(job_name), mask_place(cwd), unlearnable=unnamed)
    return None


def _snakemake(text: str, cwd: str) -> Optional[Step]:
    rules = _SNAKEMAKE_RULES.search(text) or _SNAKEMAKE_PROPERTIES.search(text) or _SNAKEMAKE_TARGET.search(text)
    if rules is None:
        return None
    snakefile = _SNAKEFILE.search(text)
    names = sorted(re.findall(r"[\w-]+", rules[1]))
    name, wildcards = "+".join(names), _SNAKEMAKE_WILDCARDS.search(text)
    return Step(
        "snakemake",
        name,
        mask_place(snakefile[1] if snakefile else cwd),
        module=f"{name} {snakefile[1].rpartition('/')[2] if snakefile else 'Snakefile'}",
        sample=wildcards[1] if wildcards else "",
    )


def _toil(kind: str, job_name: str, cwd: str) -> Step:
    """Return a Toil job's step. A generic class is named only in Slurm's job name: `toil_job_7_flow.align.3.bwa`."""
    if kind not in _TOIL_GENERIC:  # before Toil 5, the kind of a CWL job is its tool's URL
        return Step("toil", kind, mask_place(cwd), module=kind.strip("'\"").rpartition("/")[2])
    given = re.sub(r"^toil_job_\d+_?", "", job_name) or kind
    name = _TOIL_SCATTER.sub("", given)
    unnamed = "a Toil job of a generic class can run anything" if name in ("", "None", kind) else None
    return Step("toil", name, mask_place(cwd), unlearnable=unnamed, earlier_name=given if given != name else "")


def nextflow_module(process: str) -> str:
    """Return the last part of a process's name, without its tag."""
    return process.partition(" (")[0].rpartition(":")[2]


def inputs_of(step: Step, text: str, script: str, read: ReadList) -> list[str]:
    """Return a task's input files, which may be relative to the job's directory.

    `text` is what was submitted, and `script` holds the task's own commands.
    """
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
    """Return the files that `nxf_stage` links. Nextflow moves a long list of them to a file of its own."""
    stage = text.partition("nxf_stage() {")[2][: 4 * _MAX_CHARS].partition("\n}")[0]
    if ".command.stage" in stage and (file := _STAGE_FILE.search(stage)):
        stage = read(file[1]) or ""
    return [found[1].replace("\\", "") for found in itertools.islice(_STAGED.finditer(stage), MAX_INPUTS)]


def _of_snakemake(text: str, read: ReadList) -> list[str]:
    """Return a job's inputs, from its properties or from the files that it waits for.

    Snakemake lists over 20 of them in a file. The first is a temporary directory, which shows the workflow's own.
    """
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
    """Return the words up to the next option, even where the whole command has been quoted once more."""
    words: list[str] = []
    for found in _WORD.finditer(text.replace("'\"'\"'", "'").replace("'\\''", "'").replace('\\"', '"')):
        word = found[1] or found[2] or found[3] or ""
        if word.lstrip(" ").startswith(("--", "&&", "||", "\n")) or len(words) > 2 * MAX_INPUTS:
            break
        words.append(word)
    return words
