"""The site guest as a QEMU process, which is paused but while a command runs in it. Its state is one directory."""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from lab.guest import NO_CMPXCHG16B, has_locked_up, read_if_written
from lab.site import image

BOOTS, BOOT_S, MEMORY_MIB = 3, 300, 6144
TOOLS = {"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "rpmbuild": "rpm", "cc": "gcc"}
TOOLS |= {"mke2fs": "e2fsprogs"}
PYTEST = "env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest -v -p no:cacheprovider --tb=short"


class Down(Exception):
    pass


class LockedUp(Down):
    """Its kernel is stuck, as happens now and then under emulation."""


def show(text):
    print(text, end="", flush=True)


class Guest:
    def __init__(self, directory):
        self.directory, self.exchange = Path(directory), Path(directory, "io")

    def build(self, suite="trixie", snakemake=False, revision=None, cgroup_v1=False):
        if missing := [package for tool, package in TOOLS.items() if not shutil.which(tool)]:
            raise SystemExit(f"The site guest cannot run. On Debian: apt-get install {' '.join(missing)}")
        if os.geteuid():
            raise SystemExit("Only root can make the site guest's disk.")
        self.down()
        self.exchange.mkdir(parents=True)
        image.make(self.directory, suite, snakemake, revision, cgroup_v1)
        subprocess.run(["truncate", "--size=2G", self.directory / "swap"], check=True)
        subprocess.run(["mkswap", "--quiet", self.directory / "swap"], check=True, stderr=subprocess.DEVNULL)
        for pipe in ("monitor", "commands"):
            os.mkfifo(self.directory / f"{pipe}.in")
            (self.directory / f"{pipe}.out").symlink_to(os.devnull)

    def boot(self):
        """Under emulation a kernel now and then does not come up."""
        for _ in range(BOOTS):
            self._stop()
            subprocess.run(self._qemu(), cwd=self.directory, check=True)
            end = time.monotonic() + BOOT_S
            while self._is_up() and time.monotonic() < end:
                if (self.exchange / "booted").exists():
                    self.run('for _ in $(seq 90); do [ "$(sinfo -hp both -o %t)" = idle ] && break; sleep 1; done')
                    return
                time.sleep(0.5)
        raise Down(f"The guest did not boot. Its console:\n{self._console()}")

    def run(self, script, listen=show, timeout_s=3600):
        """Run a bash script as root in /src, handing its output to `listen` as it comes. Returns its exit status."""
        with self._awake(), tempfile.TemporaryDirectory(dir=self.exchange) as name:
            call, there = Path(name), f"/io/{Path(name).name}"
            (call / "script").write_text(f"echo $$ >{there}/pid; cd /src\n{script}\n")
            (call / "output").touch()
            self._send("commands", f"setsid -w bash {there}/script >>{there}/output 2>&1; echo $? >{there}/status")
            end = time.monotonic() + timeout_s
            with open(call / "output", errors="replace") as output:
                try:
                    while not (status := read_if_written(call / "status")):
                        is_down = not self._is_up() or time.monotonic() > end
                        if has_locked_up(read_if_written(self.directory / "console")):
                            raise LockedUp(f"The guest's kernel has locked up. Its console:\n{self._console()}")
                        if is_down:
                            raise Down(f"The guest did not finish. Its console:\n{self._console()}")
                        time.sleep(0.2)
                        listen(output.read())
                finally:
                    listen(output.read())
                    if (
                        not read_if_written(call / "status")
                        and (pid := read_if_written(call / "pid"))
                        and self._is_up()
                    ):
                        self._send("commands", f"kill -- -{pid}")
            return int(status)

    def pytest(self, arguments, listen=show, timeout_s=3600):
        return self.run(f"{PYTEST} {shlex.join(arguments)}", listen, timeout_s)

    def reinstall(self, revision=None):
        image.build_rpms(self.exchange / "rpms", revision)
        return self.run("install-jobfit /io/rpms")

    def down(self):
        self._stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _stop(self):
        if self._is_up():
            self._send("monitor", "quit")
            while self._is_up():
                time.sleep(0.1)
        (self.exchange / "booted").unlink(missing_ok=True)

    def _is_up(self):
        """QEMU holds its pipes open for as long as it lives."""
        try:
            os.close(os.open(self.directory / "monitor.in", os.O_WRONLY | os.O_NONBLOCK))
        except OSError:
            return False
        return True

    def _send(self, pipe, line):
        (self.directory / f"{pipe}.in").write_text(f"{line}\n")

    def _console(self):
        return read_if_written(self.directory / "console")[-4000:]

    @contextlib.contextmanager
    def _awake(self):
        """The last of several callers pauses it. Its clock stops too, so nothing in it times out."""
        if not self._is_up():
            raise Down("The guest is not up.")
        with open(self.directory / "callers", "w") as callers:
            fcntl.flock(callers, fcntl.LOCK_SH)
            self._send("monitor", "cont")
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(callers, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if self._is_up():
                        self._send("monitor", "stop")

    def _qemu(self):
        command = ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "Nehalem", "-smp", "2"]
        command += ["-m", str(MEMORY_MIB), "-nic", "none", "-display", "none", "-no-reboot", "-daemonize"]
        command += ["-serial", "file:console", "-chardev", "pipe,id=monitor,path=monitor"]
        command += ["-mon", "monitor", "-chardev", "pipe,id=commands,path=commands", "-device", "virtio-serial"]
        command += ["-device", "virtserialport,chardev=commands,name=commands", "-device", "virtio-rng"]
        for name in ("disk", "swap"):
            command += ["-drive", f"file={self.directory / name},if=virtio,format=raw,cache=unsafe,snapshot=on"]
        for tag, path in (("source", f"{image.ROOT},readonly=on"), ("exchange", self.exchange)):
            command += ["-virtfs", f"local,mount_tag={tag},security_model=none,path={path}"]
        # With fixed addresses, QEMU need not translate a program anew each time that it starts.
        options = "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off norandmaps fsck.mode=skip"
        options += f" jobfit_lab=site {NO_CMPXCHG16B}"
        if (self.directory / "kernel").exists():
            options += " systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"
        return [*command, "-kernel", "vmlinuz", "-initrd", "initrd", "-append", options]
