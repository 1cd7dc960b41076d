"""The boundary that keeps a fault with one job, user or file from stopping the steward's work on the others."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from jobcore.errors import JobfitError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def isolated(subject: str) -> Iterator[None]:
    """Log any error in the block under `subject`, and go on after the block."""
    try:
        yield
    except (JobfitError, OSError, ValueError) as error:
        log.warning("%s: %s", subject, error)
    except Exception:
        log.exception("%s: internal error", subject)
