"""The site guest's disk: Debian, the site's settings, and jobfit from RPMs of the working tree."""

import subprocess
import tempfile
from pathlib import Path

from lab.guest import unpack_kernel
from lab.site import tree
from support import workload
from support.installed import build_rpms

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
SNAKEMAKE = ROOT / "examples/workflow/requirements.txt"

# Each script runs in the directory of an overlay on the tree, so that the tree stays as it was made.
_MOUNT = """
    mkdir upper work root
    mount -t overlay -o "lowerdir=$TREE,upperdir=upper,workdir=work" overlay root
    mount -t proc -o ro proc root/proc
    mount -t tmpfs -o mode=755 run root/run
    inside() { chroot root env -i HOME=/root PATH=/usr/local/sbin:/usr/sbin:/usr/bin LANG=C.UTF-8 "$@"; }
"""
_DISK = """
    cp -r "$HERE/files/." root
    cp -r "$OUT/rpms" "$HERE/programs" "$HERE/configure" root/run
    cp "$WORKLOAD" root/usr/local/bin
    [ -z "$VENV" ] || cp -a "$VENV" root/opt/snakemake
    inside /run/configure
    if [ "$KERNEL" ]; then
        rm -r root/boot/* root/usr/lib/modules/*
        cp "$KERNEL"/boot/* root/boot
        cp -a "$KERNEL"/lib/modules/* root/usr/lib/modules
        printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >root/etc/initramfs-tools/modules
        echo MODULES=list >root/etc/initramfs-tools/conf.d/lab
        inside update-initramfs -c -k "$(ls root/usr/lib/modules)" >/dev/null 2>&1
    fi
    cp root/boot/vmlinuz-* "$OUT/vmlinuz"
    cp root/boot/initrd.img-* "$OUT/initrd"
    umount --lazy root/proc root/run
    mke2fs -q -t ext4 -O ^has_journal -d root "$OUT/disk" 6G >/dev/null
"""
_VENV = """
    cp -L /etc/resolv.conf /etc/hosts root/etc
    cp /etc/ssl/certs/ca-certificates.crt "$REQUIREMENTS" root/run
    inside python3 -m venv /opt/snakemake
    inside ${PIP_INDEX_URL:+PIP_INDEX_URL="$PIP_INDEX_URL"} PIP_CERT=/run/ca-certificates.crt \
        /opt/snakemake/bin/pip install --quiet --no-cache-dir --requirement /run/requirements.txt
    cp -a root/opt/snakemake "$VENV.new"
    mv "$VENV.new" "$VENV"
"""


def _build(script, namespaces, **variables):
    with tempfile.TemporaryDirectory(dir=variables["TREE"].parent) as scratch:
        settings = [f"{name}={value}" for name, value in variables.items()]
        unshare = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc", *namespaces]
        subprocess.run([*unshare, "env", *settings, "sh", "-ec", _MOUNT + script], cwd=scratch, check=True)


def _snakemake(system):
    venv = system.with_name(f"{system.name}-snakemake-{tree.digest(SNAKEMAKE.read_text())}")
    if not venv.exists():
        _build(_VENV, [], TREE=system, VENV=venv, REQUIREMENTS=SNAKEMAKE)
    return venv


def make(directory, suite, snakemake, revision, cgroup_v1):
    """Leaves `disk`, `vmlinuz` and `initrd` in the directory.

    Since Debian 13 the kernel has no memory controller for cgroup v1, so for that it takes this machine's Debian's.
    """
    kernel = directory / "kernel" if cgroup_v1 else ""
    if kernel:
        unpack_kernel(kernel)
    system = tree.make(suite)
    build_rpms(directory / "rpms", revision)
    inputs = {"HERE": HERE, "WORKLOAD": workload.build(), "VENV": _snakemake(system) if snakemake else ""}
    _build(_DISK, ["--net", "--uts", "--ipc"], TREE=system, OUT=directory, KERNEL=kernel, **inputs)
