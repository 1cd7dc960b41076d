"""The site, policy and state that a command works with."""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path
from typing import Optional

from esub.settings import Settings, Sources
from jobcore.errors import JobfitError
from jobcore.site.loader import load_site
from jobcore.site.model import Site
from jobcore.site.paths import Places

ETC = Path("/etc/jobfit")
_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent
log = logging.getLogger(__name__)


def _policy_path(given: Optional[Path]) -> Path:
    """Return the file that --policy names, as a path or as the name of a shipped policy, or else the default."""
    if given is None:
        return ETC / "policy.yaml" if (ETC / "policy.yaml").exists() else SHIPPED / "policies/default.yaml"
    shipped = SHIPPED / "policies" / f"{given}.yaml"
    return shipped if str(given).isalpha() and not given.exists() and shipped.exists() else Path(os.path.abspath(given))


class Context:
    """What --site, --policy and --state name, or the defaults. Each file is read when it is first needed."""

    def __init__(self, site: Optional[Path], policy: Optional[Path], state: Optional[Path]) -> None:
        default_site = ETC / "site.yaml" if (ETC / "site.yaml").exists() else None
        self.sources = Sources(Path(os.path.abspath(site)) if site else default_site, _policy_path(policy))
        self.names_own_settings = bool(site or policy)
        self._state = state

    @functools.cached_property
    def site(self) -> Site:
        return load_site(self.sources.site)

    @functools.cached_property
    def settings(self) -> Settings:
        return self.sources.load()

    @functools.cached_property
    def places(self) -> Places:
        return Places.of(self.site, self._state)

    @property
    def owns_state(self) -> bool:
        """Whether this user may open jobfit's files. Other users have to ask the submit service."""
        state = self.places.state
        return os.geteuid() == 0 or not state.exists() or state.stat().st_uid == os.geteuid()

    def require_state(self) -> None:
        """Raise JobfitError unless this user may open jobfit's files."""
        if not self.owns_state:
            raise JobfitError(f"{self.places.state} is another user's; do this as root or the jobfit account")

    def collect(self) -> None:
        """Move this machine's latest runs to the spool, and into the store if that is on this machine."""
        # Loading the store takes a fifth of the time of a command that does not use it.
        from jobcache.shared_fs import spool
        from jobcache.store import collector

        self.places.prepare()
        with self.places.as_account():
            spool.ship(self.places.outbox, self.places)
            if collector.collects_here(self.places):
                collector.collect(self.places)

    def catch_up(self) -> None:
        """Collect the latest runs, but only warn of a failure, so that reading works on a full or read-only disk."""
        try:
            self.collect()
        except (JobfitError, OSError) as error:
            log.warning("the latest runs may be missing: %s", error)
