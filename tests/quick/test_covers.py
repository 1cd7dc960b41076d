"""What must hold when a cover is half made. The lab mounts real ones."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobstarter.cgroups import covers
from jobstarter.cgroups.limit_files import LimitFiles, Limits


def test_a_sweep_spares_an_anchor_that_is_mounted_while_it_looks(tmp_path, monkeypatch):
    anchor, detached, real_stat = tmp_path / "memory-1-2/cgroup", [], Path.stat
    anchor.mkdir(parents=True)

    def stat(path, **options):
        if path != anchor:
            return real_stat(path, **options)
        os.close(os.open(anchor / "cgroup.procs", os.O_CREAT))
        return SimpleNamespace(st_dev=-1)

    monkeypatch.setattr(covers, "HOME", tmp_path)
    monkeypatch.setattr(covers.mounts, "detach", detached.append)
    monkeypatch.setattr(Path, "stat", stat)
    assert (covers.sweep(), detached) == (True, [])


def test_a_limit_is_never_written_to_a_cover_as_if_it_were_the_kernels(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("100\n")
    monkeypatch.setattr(covers, "is_cover", lambda *_: True)
    with pytest.raises(OSError, match="covered"):
        LimitFiles(tmp_path, unified=True).write(Limits(hard=1 << 30))
