"""A throwaway QEMU guest with real cgroups, swap and delay accounting, made from Debian's packages.

The guest sees this machine's files read-only, with Slurm laid over them and a scratch layer on top, so nothing is
installed here and nothing that it does lasts. It has no network, and needs neither root nor KVM.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

BOOTS, BOOT_S = 3, 90
MODULES = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "overlay", "crc32c_generic", "ext4")
MODULES += ("zram", "lzo_rle", "lz4")
GUEST_ONLY = ("slurmctld", "slurmd", "slurm-client", "munge", "lua-socket", "lua-posix")
GUEST_ONLY += tuple(
    f"python3-{name}" for name in "yaml psutil cachetools filelock jinja2 tabulate tqdm dateutil clustershell".split()
)
_CONTENTS = f"{crc32(repr((MODULES, GUEST_ONLY)).encode()):x}"
NO_CMPXCHG16B = "clearcpuid=cx16"  # under QEMU 7.2 that instruction can spoil the flags, and so crash the kernel
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jobfit-lab", _CONTENTS)
TOOLS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "cpio": "cpio",
    "depmod": "kmod",
    "mke2fs": "e2fsprogs",
    "apt-get": "apt",
    "ngspice": "ngspice",
    "cc": "gcc",
    "rpmbuild": "rpm",
    "systemd-socket-activate": "systemd",
}


@dataclass(frozen=True)
class Machine:
    cgroup: str
    cpus: int = 2
    model: str = "qemu64"
    numa_nodes: int = 1
    memory_mib: int = 2048
    swap_iops: int = 1000  # about what NVMe is to a real CPU, at the pace of an emulated one


def _output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def _unpack(packages, destination):
    with tempfile.TemporaryDirectory() as downloads:
        os.chmod(downloads, 0o777)  # apt downloads as a user of its own
        _output("apt-get", "download", "-qq", *packages, cwd=downloads)
        for archive in Path(downloads).glob("*.deb"):
            _output("dpkg-deb", "--extract", archive, destination)


def unpack_kernel(kernel):
    """Unpacks the kernel of this machine's Debian there, and returns its version."""
    image = re.search(r"linux-image-(\d\S+)", _output("apt-cache", "depends", "linux-image-amd64"))
    _unpack([image[0]], kernel)
    if not (kernel / "lib").exists():
        (kernel / "lib").symlink_to("usr/lib")
    _output("depmod", "--basedir", kernel, image[1])
    return image[1]


def _make_boot_files(directory):
    kernel, ramdisk = directory / "kernel", directory / "ramdisk"
    version = unpack_kernel(kernel)
    shutil.copy(kernel / "boot" / f"vmlinuz-{version}", directory / "vmlinuz")
    plan = _output("modprobe", "--dirname", kernel, "--set-version", version, "--show-depends", "--all", *MODULES)
    (ramdisk / "modules").mkdir(parents=True)
    for order, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.M))):
        shutil.copy(module, ramdisk / "modules" / f"{order:02d}-{Path(module).name}")
    shutil.copy(shutil.which("busybox"), ramdisk)
    shutil.rmtree(kernel)


def _make_layer(layer):
    plan = _output("apt-get", "install", "--simulate", "--no-install-recommends", *GUEST_ONLY)
    _unpack({*GUEST_ONLY, *re.findall(r"^Inst (\S+)", plan, re.M)}, layer)
    for name in ("bin", "sbin", "lib"):  # here they are links into /usr, which a directory would hide
        if (layer / name).is_dir():
            shutil.copytree(layer / name, layer / "usr" / name, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(layer / name)
    for program in list(layer.glob("usr/sbin/*-wlm")):  # what the packages' scripts would have done
        program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)


def prepare():
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [package for tool, package in TOOLS.items() if not shutil.which(tool)]:
        raise SystemExit(f"The lab cannot run. On Debian: apt-get install {' '.join(missing)}")
    if not CACHE.exists():
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        fresh = Path(tempfile.mkdtemp(dir=CACHE.parent))
        _make_boot_files(fresh)
        _make_layer(fresh / "layer")
        fresh.rename(CACHE)


def _qemu(machine, scratch):
    command = ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-nic", "none", "-display", "none", "-no-reboot"]
    sockets = machine.cpus if machine.numa_nodes > 1 else 1  # with sockets of three cores, the kernel locks up
    command += ["-cpu", machine.model, "-m", str(machine.memory_mib), "-smp", f"{machine.cpus},sockets={sockets}"]
    each = machine.cpus // machine.numa_nodes
    for node in range(machine.numa_nodes if machine.numa_nodes > 1 else 0):
        command += ["-object", f"memory-backend-ram,id=ram{node},size={machine.memory_mib // machine.numa_nodes}M"]
        command += ["-numa", f"node,memdev=ram{node},cpus={node * each}-{node * each + each - 1}"]
    for tag, path, extra in (
        ("host", "/", ",readonly=on,multidevs=remap"),
        ("layer", CACHE / "layer", ",readonly=on"),
        ("exchange", scratch / "exchange", ""),
    ):
        command += ["-virtfs", f"local,mount_tag={tag},path={path},security_model=none{extra}"]
    for name, extra in (("swap", f",throttling.iops-total={machine.swap_iops}"), ("disk", "")):
        command += ["-drive", f"file={scratch / name},if=virtio,format=raw,cache=unsafe{extra}"]
    # With fixed addresses, QEMU need not translate a program anew each time that it starts.
    options = f"console=ttyS0 quiet panic=-1 mitigations=off norandmaps delayacct jobfit_lab={machine.cgroup}"
    options += f" {NO_CMPXCHG16B}"
    command += ["-kernel", CACHE / "vmlinuz", "-initrd", scratch / "initrd", "-append", options]
    return [*command, "-serial", f"file:{scratch / 'console'}", "-monitor", "none"]


def read_if_written(path):
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""


def has_locked_up(console):
    """Whether a CPU has been stuck in the kernel for 100 s. A busy host causes shorter stalls, which pass.

    A fault of QEMU's can also make the kernel panic.
    """
    return bool(re.search(r"soft lockup - CPU#\d+ stuck for \d{3,}s|Kernel panic - not syncing: Fatal", console))


def boot(machine, command, directory, timeout_s, listen):
    """Run a command as root in a fresh guest, handing its output to `listen` as it comes. Returns its exit status."""
    for _ in range(BOOTS):
        if (status := _boot_once(machine, command, directory, timeout_s, listen)) is not None:
            return status
    return 1


def _boot_once(machine, command, directory, timeout_s, listen):
    """None if the kernel did not come up or has locked up, as happens now and then under emulation."""
    with tempfile.TemporaryDirectory(prefix="jobfit-lab-") as name:
        scratch, exchange = Path(name), Path(name, "exchange")
        exchange.mkdir()
        shutil.copytree(CACHE / "ramdisk", scratch / "ramdisk")
        shutil.copy(Path(__file__).with_name("init"), scratch / "ramdisk")
        _output("sh", "-c", "find . | cpio --create --format=newc --quiet >../initrd", cwd=scratch / "ramdisk")
        _output("truncate", "--size=2G", scratch / "swap")
        _output("mke2fs", "-q", "-t", "ext4", scratch / "disk", "1G")
        (exchange / "command").write_text(f"cd {shlex.quote(str(directory))} && {shlex.join(command)}\n")
        (exchange / "output").touch()
        start, booted = time.monotonic(), (exchange / "booted").exists
        with open(exchange / "output", errors="replace") as output:
            qemu = subprocess.Popen(_qemu(machine, scratch), stdin=subprocess.DEVNULL)
            try:
                while qemu.poll() is None and time.monotonic() - start < (timeout_s if booted() else BOOT_S):
                    time.sleep(1)
                    listen(output.read())
                    if has_locked_up(read_if_written(scratch / "console")):
                        break
            finally:
                qemu.kill()
                qemu.wait()
            listen(output.read())
        if (exchange / "status").exists():
            return int((exchange / "status").read_text())
        console = read_if_written(scratch / "console")
        listen(f"\nThe guest did not finish. Its console:\n{console[-4000:]}")
        return 1 if booted() and not has_locked_up(console) else None
