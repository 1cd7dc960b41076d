"""The lab's policy, and a cgroup that stands for a node of any size."""

from pathlib import Path

from jobcore.units import MIB

V2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
CGROUPS = Path("/sys/fs/cgroup" if V2 else "/sys/fs/cgroup/memory")
POLICY = """
rules:
  - {name: learned, match: {queue: learn}, reservation: predicted}
  - {name: best, match: {queue: optimal}, reservation: optimal, trials: 100%}
  - {name: settled, match: {queue: settled}, reservation: optimal, trials: off}
  - {name: capped, match: {queue: capped}, resident_cap: reservation}
  - {name: slow-disk, match: {queue: slow}, io: {read: 4MiB/s}}
  - {name: few-processes, match: {queue: few}, max: {processes: 10}}
  - {name: lowered, match: {queue: lowered}, reservation: 20MiB}
  - {name: own-cpus, match: {queue: exclusive}, exclusive_cpus: true}
"""


def rusage(mib, extra=""):
    return "-R", f"rusage[mem={mib}{extra}]"


def is_close(measured_mib, true_mib):
    return abs(measured_mib - true_mib) <= max(0.05 * true_mib, 8)


def actions(run, kind):
    return [action.detail for action in run.actions if action.kind == kind]


def cgroup_of(pid, controller="memory"):
    paths = dict(line.split(":")[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return paths["" if V2 else controller]


def is_frozen(pid):
    path = cgroup_of(pid, "freezer")
    state = Path(f"/sys/fs/cgroup{path}/cgroup.freeze" if V2 else f"/sys/fs/cgroup/freezer{path}/freezer.state")
    return state.exists() and state.read_text().strip() not in ("0", "THAWED")


class Node:
    def __init__(self, directory):
        self.directory = directory
        if V2:
            (CGROUPS / "cgroup.subtree_control").write_text("+memory")
        directory.mkdir(exist_ok=True)

    def resize(self, mib):
        unlimited = "max" if V2 else "-1"
        file = self.directory / ("memory.max" if V2 else "memory.limit_in_bytes")
        file.write_text(str(mib * MIB) if mib else unlimited)

    def used_mib(self):
        stat = dict(line.split() for line in (self.directory / "memory.stat").read_text().splitlines())
        return (int(stat["anon"]) + int(stat["kernel"]) if V2 else int(stat["total_rss"])) // MIB


def slurm_node():
    """The cgroup that holds node1's jobs, once one has run."""
    return Node(next(CGROUPS.glob("system.slice/node1*.scope" if V2 else "slurm_node1")))
