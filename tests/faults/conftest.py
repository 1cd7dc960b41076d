"""These mount small filesystems, in a mount namespace of their own, and so need root."""

import ctypes
import subprocess

import pytest

from support.rig import Rig

CLONE_NEWNS = 0x20000


@pytest.fixture
def mount():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, __doc__
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    points = []

    def tmpfs(path, size="16m"):
        path.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", path], check=True)
        points.append(path)
        return path

    yield tmpfs
    for path in reversed(points):
        subprocess.run(["umount", "--lazy", path], check=False, capture_output=True)


@pytest.fixture
def cluster(tmp_path, mount):
    """A node and a collector's machine, each with its own disk, and the filesystem that they share."""
    site = {"directories": {"shared": str(mount(tmp_path / "shared"))}}
    for name in ("node", "head"):
        mount(tmp_path / name / "state")
    with Rig(tmp_path / "node", site=site) as node, Rig(tmp_path / "head", site=site) as head:
        node.install().start("submit", "sidecar")
        yield node, head.start("collector")
