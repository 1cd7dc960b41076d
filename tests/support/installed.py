"""jobfit as its RPMs install it. The guest has no systemd running, so each unit is started here as its file says."""

import configparser
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from jobcore.site.loader import load_site
from jobcore.site.paths import Places
from support.rig import ROOT, Rig, wait_for

ETC, UNITS, RPMS = Path("/etc/jobfit"), Path("/usr/lib/systemd/system"), ROOT / "build/rpms"
LAST_RELEASE = "3b821ff"
# Debian has these under dpkg, where rpm cannot see them.
SYSTEM = "/bin/sh systemd python3-pyyaml python3-psutil python3-cachetools python3-filelock python3-jinja2"
SYSTEM += " python3-tabulate python3-tqdm python3-dateutil python3-clustershell"


def build_rpms(directory, revision, release="1"):
    """Builds the RPMs of a commit, or with None of the working tree."""
    shutil.rmtree(directory, ignore_errors=True)
    with tempfile.TemporaryDirectory() as exported:
        if revision:
            archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
            subprocess.run(["tar", "--extract"], input=archive, cwd=exported, check=True)
        builder = Path(exported if revision else ROOT, "packaging/build-rpms")
        environment = {**os.environ, "RELEASE": release}
        subprocess.run([builder, directory], env=environment, check=True, stdout=subprocess.DEVNULL)


def build():
    """The last release as number 1, the working tree as 2, and a package that stands for the rest of the system."""
    for release, revision in (("1", LAST_RELEASE), ("2", None)):
        build_rpms(RPMS / release, revision, release)
    with tempfile.TemporaryDirectory() as top:
        head = "Name: system\nVersion: 1\nRelease: 1\nSummary: system\nLicense: none\nBuildArch: noarch"
        Path(top, "spec").write_text(f"{head}\nProvides: python3 = 3.11 {SYSTEM}\n%description\nsystem\n%files\n")
        defines = (f"_topdir {top}", f"_dbpath {top}/db", f"_rpmdir {RPMS}", "_rpmfilename system.rpm")
        subprocess.run(
            ["rpmbuild", "-bb", *(f"--define={d}" for d in defines), f"{top}/spec"], check=True, capture_output=True
        )


def rpm(*arguments):
    done = subprocess.run(["rpm", "--force-debian", *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def unit(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(UNITS / f"jobfit-{name}")
    return parser


def unit_command(name):
    """With the unit's user, capabilities and socket. Its namespaces and system call filter are not applied."""
    service, socket = unit(f"{name}.service")["Service"], unit(f"{name}.socket")
    capabilities = "".join(f",+{word[4:].lower()}" for word in service["CapabilityBoundingSet"].split())
    user = [f"--reuid={service['User']}", f"--regid={service['User']}", "--clear-groups"] if "User" in service else []
    command = ["setpriv", "--no-new-privs", f"--bounding-set=-all{capabilities}", *user, *service["ExecStart"].split()]
    listen = ["systemd-socket-activate", "--listen", socket["Socket"]["ListenStream"]] if "Socket" in socket else []
    return [*listen, *command]


class Installed(Rig):
    def __init__(self, directory):
        self.directory, self.account, self.policy_file = Path(directory), "jobfit", ETC / "policy.yaml"
        self.places, self.services, self._jobs = Places.of(load_site(ETC / "site.yaml")), {}, []

    def command(self, *arguments):
        return ["/usr/bin/jobfit", *map(str, arguments)]

    def service_command(self, name):
        return unit_command(name)

    def start(self, *names):
        for name in names:
            self.socket(name).unlink(missing_ok=True)
            with open(self.directory / f"{name}.log", "ab") as log:
                self.services[name] = subprocess.Popen(
                    unit_command(name), stderr=log, cwd="/", env={"PATH": os.defpath}
                )
        for name in set(names) - {"collector"}:
            wait_for(self.socket(name).exists)
            self.socket(name).chmod(int(unit(f"{name}.socket")["Socket"]["SocketMode"], 8))
            wait_for(lambda name=name: self._is_up(name), f"the {name} service")
        return self
