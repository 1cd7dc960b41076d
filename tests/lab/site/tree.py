"""The Debian system under the site guest, as a directory. It is made once for each suite, and needs root."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from zlib import crc32

from lab.guest import CACHE

PACKAGES = """
    linux-image-amd64 systemd-sysv dbus udev kmod iproute2 procps time rpm nfs-kernel-server
    slurmctld slurmd slurm-client slurmdbd mariadb-server munge lua-socket lua-posix
    python3-yaml python3-psutil python3-cachetools python3-filelock python3-jinja2 python3-tabulate python3-tqdm
    python3-dateutil python3-clustershell python3-numpy python3-pytest python3-aiosmtpd python3-venv
    default-jdk-headless bwa samtools bcftools openmpi-bin python3-mpi4py
""".split()
UNWANTED = ["/usr/share/doc/*", "/usr/share/locale/*", "/usr/lib/jvm/*/jmods/*"]
UNWANTED += [f"/usr/lib/modules/*/kernel/{part}/*" for part in ("sound", "drivers/gpu", "drivers/media", "drivers/net")]


def _source():
    """Where this machine gets Debian from."""
    listing = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    return subprocess.check_output(listing, text=True).split()[0]


def _apt_options():
    """What this machine's apt needs to reach that source, which mmdebstrap would not inherit."""
    settings = subprocess.check_output(["apt-config", "dump"], text=True)
    return re.findall(r"^(Acquire::(?:Check-Valid-Until|https?::\S+) .*);$", settings, re.M)


def digest(value):
    return f"{crc32(repr(value).encode()):x}"


def _bootstrap(suite, variant, packages, directory):
    command = ["unshare", "--mount", "mmdebstrap", "--mode=root", f"--variant={variant}", "--quiet"]
    command += ["--keyring=/usr/share/keyrings/debian-archive-keyring.gpg", f"--include={','.join(packages)}"]
    command += [f"--aptopt={option}" for option in _apt_options()]
    command += ["--dpkgopt=force-unsafe-io", *(f"--dpkgopt=path-exclude={path}" for path in UNWANTED)]
    subprocess.run([*command, suite, directory, f"deb {_source()} {suite} main"], check=True)


def _add_older_client(tree):
    """With the client library of MariaDB 11.8.9, each query of slurmdbd fails: it allows a result no columns."""
    with tempfile.TemporaryDirectory() as older:
        _bootstrap("bookworm", "extract", ["libmariadb3"], older)
        (tree / "opt/slurmdbd").mkdir()
        shutil.copy(Path(older, "usr/lib/x86_64-linux-gnu/libmariadb.so.3"), tree / "opt/slurmdbd")


def make(suite):
    tree = CACHE.parent / f"{suite}-{digest(PACKAGES)}"
    if not tree.exists():
        fresh = tree.with_suffix(".new")
        shutil.rmtree(fresh, ignore_errors=True)
        fresh.mkdir(parents=True)
        _bootstrap(suite, "apt", PACKAGES, fresh)
        _add_older_client(fresh)
        fresh.rename(tree)
    return tree
