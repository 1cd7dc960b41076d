"""Kinds of job for the differential tests. Each needs far more memory than the runs that jobfit has learned from."""

import re
from dataclasses import dataclass
from typing import Optional

ALWAYS, NEVER = "always", "never"
ASKED_MIB = 600
MEM = f"--mem={ASKED_MIB}"
RUSAGE = f"-R rusage[mem={ASKED_MIB}] -M {ASKED_MIB}"
NEEDS = "workload hold 150 300"
# The lowest memory limit on the way up from the shell's cgroup, on cgroup v2 or v1.
OWN_LIMIT = (
    "for f in $(d=$(sed -n 's,^[0-9]*:memory:,/sys/fs/cgroup/memory,p' /proc/self/cgroup); "
    "d=${d:-/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)}; "
    "while [ $d != /sys/fs/cgroup ]; do echo $d/memory.max $d/memory.limit_in_bytes; d=${d%/*}; done); "
    "do cat $f 2>/dev/null; done | sort -n | grep -m1 '^[0-9]'"
)
# Runs the command that follows while the job holds far more than its reservation.
HOLDING = "python3 -Sc 'import os, sys; held = b\"x\" * (300 << 20); os.spawnvp(os.P_WAIT, sys.argv[1], sys.argv[1:])'"
SHOW_CPUS = "env | grep -E '^SLURM_(.*CPUS_|TRES_PER|TASKS_PER|OVER)' | sort"
# Two steps have to meet, and a third finds no lock free if it starts beside them.
SIDE_BY_SIDE = """
mkdir steps-$SLURM_JOB_ID; cd steps-$SLURM_JOB_ID; mkfifo pipe
step() { srun -Q $1 -n 1 -c 1 --mem=250 sh -c "flock -n a $2 || flock -n b $2 || echo too many"; }
step --exact "timeout 300 sh -c 'touch one; echo hello >pipe'" &
step --exclusive "timeout 300 sh -c 'touch two; until [ -e go ]; do sleep 1; done; cat pipe'" &
until [ -e one -a -e two ] || [ $SECONDS -gt 300 ]; do sleep 1; done
step --exact "workload hold 150 300" &
sleep 5; touch go; wait
"""
OVER_LOOPBACK = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo"
MPI_SUM = (
    "from mpi4py.MPI import COMM_WORLD as world; held = b'x' * (150 << 20); total = world.allreduce(world.rank + 1); "
    "world.rank or print(total)"
)


@dataclass(frozen=True)
class Kind:
    name: str
    script: str
    slurm: str = MEM
    lsf: Optional[str] = RUSAGE  # None for a kind that LSF does not have
    lowered: str = ALWAYS
    state: str = "COMPLETED"  # on Slurm without jobfit
    way: str = "file"  # file, stdin or wrap
    after: Optional[str] = None  # the kind that it depends on


def slurm_only(name, script, slurm=MEM, **more):
    return Kind(name, script, slurm, None, **more)


KINDS = [
    slurm_only("cpu-variables", f'{NEEDS}; nproc; {SHOW_CPUS}; srun sh -c "nproc; {SHOW_CPUS}"', f"{MEM} -c 2"),
    slurm_only("xargs", f"seq $(nproc) | xargs -P $(nproc) -I N sh -c '{NEEDS} && echo done'", f"{MEM} -c 2"),
    slurm_only(
        "step-with-cpus",
        f'srun -n 1 --cpu-bind=q --cpus-per-task=2 sh -c "{NEEDS}; nproc; {SHOW_CPUS}"; '
        "timeout 60 srun -n 2 -c 2 echo too wide 2>/dev/null; echo $?",
        f"{MEM} -c 2",
    ),
    slurm_only(
        "attach",
        f"{HOLDING} env -i PATH=$PATH srun --jobid=$SLURM_JOB_ID --overlap -c 2 --mem=250"
        f' sh -c "{NEEDS}; nproc; {SHOW_CPUS}; env | grep ^SLURM_MEM" && echo done',
        f"{MEM} -c 2",
    ),
    slurm_only("step-of-more-tasks", f'srun -n 2 -c 1 sh -c "{NEEDS}; {SHOW_CPUS}" | sort', f"{MEM} -c 2"),
    slurm_only("steps-on-one-cpu-each", SIDE_BY_SIDE, f"{MEM} -c 2"),
    slurm_only("mpi-on-one-node", f"mpirun sh -c '{NEEDS} && echo $OMPI_COMM_WORLD_SIZE'", f"{MEM} -c 2"),
    slurm_only("mpi-on-two-nodes", f'mpirun --bind-to none /usr/bin/python3 -c "{MPI_SUM}"', f"{MEM} -p both -N 2"),
    slurm_only(
        "mpi-by-srun", f'{OVER_LOOPBACK} srun --mpi=pmix /usr/bin/python3 -c "{MPI_SUM}"', f"{MEM} -p both -N 2"
    ),
    Kind("growth", "workload grow 150 10 1 && echo grown"),
    Kind("spike", "workload spike 5 1000 200 && echo done"),
    Kind("processes", "workload grow 160 1 4 && echo done", f"{MEM} -c 2", f"{RUSAGE} -n 2"),
    Kind("shared-memory", "workload share 150 500 3 && echo done"),
    Kind("tmpfs", "f=$(mktemp -p /dev/shm); head -c 120M /dev/zero >$f; wc -c <$f; rm $f"),
    Kind("pipeline", "head -c 60M /dev/zero | tail -c 50M | wc -c"),
    Kind("jvm", "java -XX:TieredStopAtLevel=1 -cp $LAB_CLASSES Heap 80"),
    Kind("mapped-file", "for _ in 1 2; do workload stream 2 $LAB_FILE; done; echo walked"),
    Kind("array", f"{NEEDS} && echo element $SLURM_ARRAY_TASK_ID$LSB_JOBINDEX", f"{MEM} -a 1-2", f"{RUSAGE} -J a[1-2]"),
    Kind("dependant", f"{NEEDS} && echo after", after="growth"),
    Kind("stdin", f"{NEEDS} && echo done", way="stdin"),
    Kind("one-line", f"{NEEDS} && echo done", way="wrap"),
    Kind("failing", f"{NEEDS}; echo oops >&2; exit 7", state="FAILED"),
    Kind("trap", f"trap 'echo trapped; exit 0' USR1; {NEEDS}; kill -USR1 $$; echo missed"),
    Kind("rerunnable", f"{NEEDS} && echo once", f"{MEM} --requeue", f"{RUSAGE} -r"),
    Kind("overrun", "workload hold 700 3000 && echo survived", state="OUT_OF_MEMORY"),
    Kind("nested", "$LAB_SUBMIT ./inner.sh >/dev/null 2>&1; echo $?; cat inner.result"),
    Kind("opted-out", f"#JOBFIT opt-out\n{NEEDS} && echo done", lowered=NEVER),
    slurm_only("variables", f"{NEEDS} && env | grep ^SLURM_MEM"),
    # Slurm itself adds SLURM_SCRIPT_CONTEXT wherever there is a TaskProlog.
    slurm_only("environment", "env | cut -d= -f1 | grep -v -e JOBFIT_ -e SLURM_SCRIPT_CONTEXT | sort"),
    slurm_only("rerunnable-two-files", f"{NEEDS} && echo once", f"{MEM} --requeue -e /dev/null"),
    slurm_only("submitted-by-a-step", f"{NEEDS} && echo once", f"{MEM} --requeue --export=ALL,SLURM_STEP_ID=0"),
    slurm_only("cgroup", OWN_LIMIT),
    slurm_only("default-memory", f"{NEEDS} && env | grep ^SLURM_MEM; {OWN_LIMIT}", ""),
    slurm_only("per-cpu", f"workload hold 350 300 && env | grep ^SLURM_MEM; {OWN_LIMIT}", "-c 2 --mem-per-cpu=300"),
    slurm_only("tasks-on-any-nodes", f"{NEEDS} && {OWN_LIMIT}", f"{MEM} -n 2"),
    slurm_only("gpus", f"{NEEDS} && echo $SLURM_GPUS_ON_NODE; {OWN_LIMIT}", f"{MEM} --gpus=2"),
    slurm_only("per-gpu", f"workload hold 350 300 && env | grep ^SLURM_MEM; {OWN_LIMIT}", "--gpus=2 --mem-per-gpu=300"),
    slurm_only("export-none", f"{NEEDS} && env | grep ^SLURM_MEM", f"{MEM} --export=NONE"),
    slurm_only("step-export-none", "srun /usr/bin/env | grep -E '^SLURM_(MEM|.*CPUS_)' | sort", f"{MEM} --export=NONE"),
    slurm_only("first-step", f"srun sh -c '{NEEDS} && env | grep ^SLURM_MEM'"),
    slurm_only("late-step", f"{HOLDING} srun echo step && echo done"),
    slurm_only(
        "steps-side-by-side",
        f"for _ in 1 2; do srun --exact -n 1 --mem=250 sh -c '{NEEDS} && echo $SLURM_MEM_PER_NODE' & done; wait",
        f"{MEM} -N 1 -n 2",
    ),
    slurm_only("step-overrun", "srun -Q --mem=100 workload hold 200 3000 2>/dev/null || echo step failed"),
    slurm_only("steps-per-cpu", f"srun -n 2 sh -c '{NEEDS} && echo $SLURM_MEM_PER_CPU'", "-n 2 --mem-per-cpu=300"),
    slurm_only("two-nodes", f"for _ in 1 2; do srun sh -c '{NEEDS} && echo done'; done", f"{MEM} -p both -N 2"),
    slurm_only(
        "two-nodes-export-none",
        "srun /bin/sh -c '/usr/local/bin/workload hold 150 300 && echo $SLURM_MEM_PER_NODE'",
        f"{MEM} -p both -N 2 --export=NONE",
    ),
]
INNER = f"""#!/bin/bash
#JOBFIT signature={{name}}
exec >inner.result
{NEEDS} && echo inner done
env | grep -E '^SLURM_(MEM|.*CPUS_|TRES_PER)' | sort
"""


def without_ids(output):
    """A job's output, less the ids and times in what the shell and the scheduler add when a process is killed."""
    lines = output.splitlines()
    return [
        re.sub(r"\[[\d:.T-]+\]|\d+", "N", line) if re.search("Killed|slurmstepd|error:", line) else line
        for line in lines
    ]
