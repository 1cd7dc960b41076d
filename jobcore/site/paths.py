"""Where jobfit keeps things. The owner of the state directory is the jobfit account."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from jobcore.files import as_owner_of, make_directory
from jobcore.site.model import Site


@dataclass(frozen=True)
class Places:
    """The three directories, and the paths within them."""

    state: Path  # on this machine's own disk
    shared: Path  # on the cluster's shared filesystem, which may hang at any time
    run: Path  # sockets

    @classmethod
    def of(cls, site: Site, state: Optional[Path] = None) -> Places:
        given = site.directories
        home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "jobfit")
        state = Path(os.path.abspath(state or given.state or home))
        return cls(state, Path(given.shared or state / "shared"), Path(given.run or state / "run"))

    def prepare(self) -> None:
        """Create the local directories."""
        make_directory(self.state, 0o755)
        with self.as_account():
            make_directory(self.private)
            make_directory(self.faults, 0o1733)
            if self.run.parent == self.state:
                make_directory(self.run, 0o755)
        make_directory(self.run, 0o755)

    def as_account(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which root's file operations are those of the jobfit account."""
        return as_owner_of(self.state)

    def own_paths(self) -> list[Path]:
        """Return every file and directory that jobfit keeps in the three directories, whether or not it exists."""
        kinds = (property, functools.cached_property)
        named = [getattr(self, name) for name, member in vars(Places).items() if isinstance(member, kinds)]
        shared = [self.shared / name for name in ("key", "tag-keys", "key-holders", "collector")]
        # SQLite keeps these beside the real file, if the store is a link.
        journals = [Path(os.path.realpath(self.store) + suffix) for suffix in ("-wal", "-shm", "-journal")]
        locks = [path.with_suffix(".lock") for path in named if path.suffix == ".sock"]
        return [*named, *shared, *journals, *locks]

    @property
    def private(self) -> Path:
        return self.state / "private"

    @property
    def store(self) -> Path:
        return self.private / "store.db"

    @property
    def outbox(self) -> Path:
        return self.private / "outbox"

    @property
    def backlog(self) -> Path:
        """The collector's directory for the records of users who have sent more than their share."""
        return self.private / "backlog"

    @property
    def digests(self) -> Path:
        """The collector's file of how far each user's digests have reached."""
        return self.private / "digests.json"

    @property
    def faults(self) -> Path:
        return self.state / "faults"

    @property
    def node(self) -> Path:
        """The sidecar's directory, with its journal and the runs that it has not shipped yet."""
        return self.state / "node"

    @property
    def compiled(self) -> Path:
        return self.state / "compiled.json"

    @functools.cached_property  # read for every submission
    def off(self) -> Path:
        """This machine's copy of `shared_off`, which hooks can test without risk of a hang."""
        return self.state / "off"

    @property
    def planned(self) -> Path:
        """A file that exists once a policy has planned walltimes. Until then, Slurm's epilog need not ask."""
        return self.state / "planned"

    @property
    def lending(self) -> Path:
        """A file that exists while this node has lowered jobs. The hooks then report every job, even after `off`."""
        return self.run / "lending"

    @property
    def closed(self) -> Path:
        """A file with the time until which this node takes no new job. LSF's ELIM reads it."""
        return self.run / "closed"

    @property
    def shared_off(self) -> Path:
        return self.shared / "off"

    @property
    def spool(self) -> Path:
        return self.shared / "spool"

    @property
    def snapshot(self) -> Path:
        return self.shared / "snapshot"

    @property
    def damaged(self) -> Path:
        return self.shared / "damaged"

    @property
    def ledgers(self) -> Path:
        return self.shared / "steward"

    @property
    def following(self) -> Path:
        return self.shared / "following"

    @property
    def live(self) -> Path:
        return self.shared / "live"

    @property
    def steward_socket(self) -> Path:
        return self.run / "steward.sock"

    @property
    def submit_socket(self) -> Path:
        return self.run / "submit.sock"

    @property
    def limits_socket(self) -> Path:
        return self.run / "limits.sock"

    @property
    def stand_in_socket(self) -> Path:
        return self.run / "stand-in.sock"

    def cluster(self, scheduler: str) -> Path:
        """Return the file with what a scheduler last said of itself to a service on this machine."""
        return self.private / f"{scheduler}.json"

    @property
    def sidecar_socket(self) -> Path:
        return self.run / "sidecar.sock"
