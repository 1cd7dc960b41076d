"""What only reads the store goes on when the state directory's disk is full or read-only."""

import contextlib
import os
import subprocess
import sys

import pytest

from jobcache.shared_fs import keys, spool
from support.deciding import made_up_run
from support.rig import Rig

# It takes in the outbox and, as a collector that is killed does, leaves that in the write-ahead log.
CRASH = """
import os, sqlite3, subprocess, sys
db = sqlite3.connect(sys.argv[1])
db.execute("BEGIN").execute("SELECT count(*) FROM runs").fetchall()
subprocess.run(sys.argv[2:], check=True)
os._exit(0)
"""


def fill(directory):
    with contextlib.suppress(OSError), open(directory / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def make_read_only(directory):
    subprocess.run(["mount", "-o", "remount,ro", directory], check=True)


@pytest.mark.parametrize("crashed", [False, True], ids=["closed", "crashed"])
@pytest.mark.parametrize("spoil", [fill, make_read_only])
def test_backup_report_and_replay_work_without_writing_there(tmp_path, mount, spoil, crashed):
    state, rig = mount(tmp_path / "state"), Rig(tmp_path)
    rig.places.prepare()
    keys.shared_key(rig.places)
    spool.write_batch(rig.places.outbox, [made_up_run(1, ended) for ended in range(100, 105)])
    assert rig.json("report", "--json")["jobs"] == 5
    if crashed:
        spool.write_batch(rig.places.outbox, [made_up_run(1, 150)])
        subprocess.run([sys.executable, "-c", CRASH, rig.places.store, *rig.command("report")], check=True)
        assert os.path.getsize(f"{rig.places.store}-wal")
    spool.write_batch(rig.places.outbox, [made_up_run(1, 200)])
    spoil(state)
    runs = 5 + crashed
    backup = rig.jobfit("backup", "nightly.db")
    assert f"Wrote {runs} runs" in backup.stdout, backup.stderr
    assert "the latest runs may be missing" in backup.stderr
    assert "restore" not in backup.stderr
    spoil(state)  # the backup may have made room, by folding the log into the store
    assert rig.json("report", "--json")["jobs"] == runs
    assert rig.jobfit("replay").returncode == 0
    assert rig.jobfit("why", "--user", 1000).returncode == 0
    assert rig.json("--state", tmp_path / "other", "restore", "--json", "nightly.db")["runs"] == runs
