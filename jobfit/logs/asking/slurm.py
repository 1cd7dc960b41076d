"""Asks scontrol, sinfo and sacct for a cluster's settings, nodes and past jobs."""

from __future__ import annotations

import collections
import io
import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from esub.slurm.cluster import parse_config, parse_rows, parse_settings
from jobcore import commands
from jobcore.cost import CpuOnlyNode, Node, UnsharedNode
from jobcore.errors import JobfitError
from jobcore.schedulers import slurm_commands
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.site.model import Site
from jobfit.logs.asking.cluster import Cluster, Nodes, main_kind, short_name
from jobfit.logs.diagnosis import PAGE_CACHE
from jobfit.logs.formats import sacct
from jobfit.logs.log import Log
from jobfit.logs.past_job import PastJob
from jobfit.logs.tables.lines import Lines

_FIELDS = (*sacct.FORMAT.split(","), "TRESUsageInTot", "Constraints", "WCKey", "Exclusive")
_ENDED = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,TO"
_TIMEOUT_S = 3600
_SLICE_S = 86400  # sacct holds a whole answer in memory, and slurmdbd refuses a large one


def ask(site: Site, since: float, until: float) -> Cluster:
    """Return Slurm's settings, its nodes and its log for the period. Raises JobfitError, with the remedy."""
    shown, partitions = _configuration(site)
    settings = parse_settings(shown)
    if "slurmdbd" not in settings.get("AccountingStorageType", ""):
        raise JobfitError("this Slurm keeps no accounting (AccountingStorageType); run jobfit in shadow mode instead")
    if settings.get("JobAcctGatherType", "").rpartition("/")[2] in ("", "none"):
        raise JobfitError("this Slurm measures no job's memory (JobAcctGatherType); run jobfit in shadow mode instead")
    site = replace(site, slurm=replace(site.slurm, config=parse_config(shown, partitions)))
    nodes = _nodes(site, settings, partitions)
    offered = _output(site, "sacct", "--helpformat").split()
    sizes = {(node.cpus, node.mib) for node in nodes.sizes.values()}
    log = _Accounting(Path("sacct"), site, format="sacct", nodes=sizes, period=(since, until))
    log.fields = ",".join(name for name in _FIELDS if name in offered)
    return Cluster(
        name=settings.get("ClusterName", ""),
        site=site,
        logs=[log],
        node=nodes.usual,
        queue_nodes=nodes.of_queue,
        notes=list(_notes(settings, site)),
    )


def ask_nodes(site: Site) -> Nodes:
    """Ask Slurm for the sizes of its nodes, and how it shares them out. Raises JobfitError, with the remedy."""
    shown, partitions = _configuration(site)
    return _nodes(site, parse_settings(shown), partitions)


def _configuration(site: Site) -> tuple[str, str]:
    return _output(site, "scontrol", "show", "config"), _output(site, "scontrol", "-ao", "show", "partitions")


def _command(site: Site, program: str, *arguments: str) -> list[str]:
    if path := slurm_commands.find(site, program):
        return [path, *arguments]
    raise JobfitError(f"{program} is not on PATH; run this on a login node, or give sacct's output as a FILE")


def _environment() -> dict[str, str]:
    """Return the environment without the variables by which a user changes what Slurm's commands print."""
    own = ("SACCT_", "SINFO_", "SCONTROL_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(own)},
        "SLURM_TIME_FORMAT": "%s",
    }


def _last_line(said: bytes) -> str:
    return said.decode(errors="replace").strip().rpartition("\n")[2][:300] or "it gave no reason"


def _failure(program: str, said: bytes) -> JobfitError:
    return JobfitError(f"{program} failed ({_last_line(said)}); try again once `{program}` works here")


def _run(command: list[str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    try:
        return commands.run(command, _TIMEOUT_S, **options)
    except TimeoutError as error:
        raise JobfitError(str(error)) from None


def _output(site: Site, program: str, *arguments: str) -> str:
    done = _run(_command(site, program, *arguments), env=_environment())
    if done.returncode:
        raise _failure(program, done.stderr)
    return done.stdout.decode(errors="replace")


def _nodes(site: Site, settings: Mapping[str, str], partitions: str) -> Nodes:
    by_queue = _sizes(site)
    everywhere = {name: size for sizes in by_queue.values() for name, size in sizes.items()}
    kinds = {row["PartitionName"]: _kind_of_node(settings, row) for row in parse_rows(partitions, "PartitionName")}
    return Nodes(
        usual=_kind_of_node(settings, {})(*main_kind(everywhere.values())),
        of_queue={queue: kinds.get(queue, Node)(*main_kind(sizes.values())) for queue, sizes in by_queue.items()},
        sizes={short_name(name): size for name, size in everywhere.items()},
    )


def _sizes(site: Site) -> dict[str, dict[str, Node]]:
    """Return the size of each node, by partition."""
    nodes = collections.defaultdict[str, dict[str, Node]](dict)
    for line in _output(site, "sinfo", "--all", "--Node", "--noheader", "--format=%R %N %c %m %G").splitlines():
        if len(words := line.split()) >= 4 and words[2].isdecimal() and words[3].isdecimal() and int(words[2]):
            nodes[words[0]][words[1]] = Node(int(words[2]), max(int(words[3]), 1), gpus_in("".join(words[4:])))
    if not nodes:
        raise JobfitError("sinfo shows no node; run this as a user who may see them, such as root")
    return nodes


def _kind_of_node(settings: Mapping[str, str], partition: Mapping[str, str]) -> type[Node]:
    if settings.get("SelectType", "").endswith("linear") or partition.get("OverSubscribe") == "EXCLUSIVE":
        return UnsharedNode
    own = partition.get("SelectTypeParameters", "NONE")
    parameters = settings.get("SelectTypeParameters", "") if own == "NONE" else own
    return Node if "MEMORY" in parameters.upper() else CpuOnlyNode


def _notes(settings: Mapping[str, str], site: Site) -> Iterator[str]:
    if (kind := _kind_of_node(settings, {})) is UnsharedNode:
        yield "Slurm gives every job whole nodes (select/linear), so a smaller request frees nothing"
    elif kind is CpuOnlyNode:
        yield "Slurm does not set memory aside (SelectTypeParameters), so only fewer CPUs count as a saving"
    counts_cache = "no_file_cache" not in settings.get("JobAcctGatherParams", "").lower()
    if "cgroup" in settings["JobAcctGatherType"] and counts_cache:
        yield f"Slurm takes MaxRSS from cgroups: {PAGE_CACHE}"
    if "jobs" in settings.get("PrivateData", "") and os.geteuid():
        yield "Slurm keeps jobs private (PrivateData), so unless you are its operator these are only your own"
    if "SubmitLine" not in _output(site, "sacct", "--helpformat"):
        yield "this Slurm records no command lines, so jobs are told apart only by name and directory"


@dataclass
class _Accounting(Log):
    """The jobs that ended in the period, asked for a day at a time."""

    fields: str = ""

    def __iter__(self) -> Iterator[PastJob]:
        # No user can put a delimiter that is new each time into a job's name, and so make up a row.
        self.delimiter = f"|{secrets.token_hex(4)}|"
        first, last = int(self.period[0]), int(min(self.period[1], time.time()))
        for start in range(first, last + 1, _SLICE_S):
            yield from self._between(start, min(start + _SLICE_S - 1, last))

    def _between(self, start: int, end: int, *, is_answering: bool = False) -> Iterator[PastJob]:
        """Yield the jobs of a slice, in halves if slurmdbd refuses it as too long or its answer as too large."""
        with tempfile.TemporaryFile() as answer:
            done = self._sacct(start, end, answer)
            if not done.returncode:
                if b"error:" in done.stderr and not self.notes:
                    self.notes.append(f"jobs may be missing, since it said: {_last_line(done.stderr)}")
                answer.seek(0)
                yield from self.read(Lines(self.path, io.TextIOWrapper(answer, "utf-8", "surrogateescape")))
                return
            # If it does not answer for one second either, no halving will help.
            if end - start < 2 or (not is_answering and self._sacct(start, start + 1, answer).returncode):
                raise _failure("sacct", done.stderr)
        middle = (start + end) // 2
        yield from self._between(start, middle, is_answering=True)
        yield from self._between(middle + 1, end, is_answering=True)

    def _sacct(self, start: int, end: int, answer: IO[bytes]) -> subprocess.CompletedProcess[bytes]:
        # In UTC, so that no change of the clocks makes a slice's ends ambiguous.
        bounds = [time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment)) for moment in (start, end)]
        command = _command(
            self.site,
            *("sacct", "--allusers", "--duplicates", "--parsable2", "--noconvert", f"--delimiter={self.delimiter}"),
            *(f"--state={_ENDED}", f"--starttime={bounds[0]}", f"--endtime={bounds[1]}", f"--format={self.fields}"),
        )
        environment = {**_environment(), "TZ": "UTC"}
        return _run(command, stdout=answer, env=environment)
