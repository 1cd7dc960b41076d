"""The site and the policy together, and their compiled copy: the last good one, which loads with no YAML."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Optional

from esub.policy.model import Policy, policy_files
from jobcore import codec
from jobcore.files import write_atomic
from jobcore.site.model import Site

VERSION = 1
Stamp = tuple[str, int, int]  # path, time of last change, size


@dataclass(frozen=True)
class Settings:
    """The site and the policy, with the stamps of the files that they were read from."""

    jobfit_compiled: int
    site: Site
    policy: Policy
    stamps: tuple[Stamp, ...] = ()


@dataclass(frozen=True)
class Sources:
    """The paths of the site file and the policy."""

    site: Optional[Path]
    policy: Path

    def stamps(self) -> tuple[Stamp, ...]:
        """Return a stamp for each file, which changes whenever the file does."""
        stamps = []
        for path in (*filter(None, [self.site]), *policy_files(self.policy)):
            try:
                status = path.stat()
                stamps.append((str(path), status.st_ctime_ns, status.st_size))
            except OSError:
                stamps.append((str(path), 0, 0))
        return tuple(stamps)

    def load(self) -> Settings:
        """Read and check the site file and the policy. Raises InputError."""
        # Imported here because the esub's own decision must not pay for PyYAML while the compiled copy is fresh.
        from esub.policy.loader import load_policy
        from jobcore.site.loader import load_site

        stamps = self.stamps()
        return Settings(VERSION, load_site(self.site), load_policy(self.policy), stamps)


def save_compiled(path: Path, settings: Settings) -> None:
    """Write the settings for every user to read, and so without what a scheduler may hide from them."""
    public = tuple(cluster for cluster in settings.site.clusters if not cluster.is_private)
    site = replace(settings.site, clusters=public, slurm=replace(settings.site.slurm, config=None))
    write_atomic(path, codec.dumps(replace(settings, site=site)).encode(), 0o644)


def load_compiled(path: Path) -> Optional[Settings]:
    """Return the compiled settings, or None if the file is missing, damaged or of another version."""
    try:
        settings = codec.loads(Settings, path.read_bytes())
    except (OSError, ValueError):
        return None
    return settings if settings.jobfit_compiled == VERSION else None
