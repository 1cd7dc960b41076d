"""Writes sbatch's options, and runs sbatch, squeue and sinfo as a user."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Optional

from esub.scheduler.client import SCRIPT, Client, Host, NodeGroup, WholeNodes, call
from esub.slurm.syntax.command_line import read_command_line
from jobcore.errors import InputError


class SlurmClient(Client):
    def request(self, cpus: int, memory_mib: int, host: Optional[str]) -> list[str]:
        where = [f"--nodelist={host}"] if host else []
        return ["sbatch", *self._options, "--nodes=1", f"--cpus-per-task={cpus}", f"--mem={memory_mib}", *where]

    def submit(
        self, request: Sequence[str], script: str, output: str, environment: Mapping[str, str], held: bool
    ) -> str:
        options = ["--parsable", "--no-requeue", "--open-mode=append", f"--output={output.replace('%', '%%')}"]
        if held:
            options.append("--hold")
        return call([*request, *options], script, environment).strip().partition(";")[0]

    def release(self, job_ids: Collection[str]) -> None:
        call(["scontrol", "release", ",".join(job_ids)], fine="")

    def unfinished(self) -> set[str]:
        return set(call(["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i"]).split())

    def host(self, name: Optional[str]) -> Host:
        line = read_command_line(["sbatch", *self._options, "--wrap", "true"], os.environ, str, lambda path: None)
        partition = line.components[0].get("partition") if line.components else None
        where = [f"--partition={partition}"] if partition else []
        if name:
            where = [f"--nodes={name}"]
        rows = [
            row.split() for row in call(["sinfo", "--noheader", "--Node", "--format=%N %m %C %P", *where]).splitlines()
        ]
        rows = [
            row for row in rows if len(row) == 4 and (where or row[3].endswith("*")) and row[2].split("/")[2] == "0"
        ]
        if not rows:
            raise InputError(
                f"Slurm has no working node {name or 'in that partition'}; name one from sinfo with --node"
            )
        host, memory, cpus, _ = min(rows, key=lambda row: int(row[2].split("/")[0]))  # allocated/idle/other/total
        return Host(host, int(memory), int(cpus.split("/")[3]))


def ask_for_nodes(groups: Sequence[NodeGroup]) -> WholeNodes:
    """Return a heterogeneous job for these groups of whole nodes, with a step for each program.

    Each component asks for all the memory of its nodes. That picks nodes of that size, and is the job's ceiling.
    """
    options, steps = [], []
    for number, group in enumerate(groups):
        if number:
            options.append(":")
        options += [*_node_options(group.count, group.cores, group.memory_mib), "--exclusive"]
        component = [f"--het-group={number}"] if len(groups) > 1 else []
        for program in group.programs:
            shape = _node_options(group.count, program.cores, program.memory_mib)
            # The job's own number of tasks is in the environment, and would go before --ntasks-per-node.
            words = ["srun", *component, "--exact", f"--ntasks={group.count * program.cores}", *shape, program.command]
            steps.append(" ".join(words))
    main, *others = steps
    return WholeNodes(("sbatch", *options, SCRIPT), (*(f"{step} &" for step in others), f"{main} || exit", "wait"))


def _node_options(nodes: int, cores: int, mib: int) -> list[str]:
    memory = f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
    return [f"--nodes={nodes}", f"--ntasks-per-node={cores}", f"--mem={memory}"]
