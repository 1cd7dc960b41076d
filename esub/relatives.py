"""Names the groups that a job belongs to beside its signature: its family, its pool and its variant."""

from __future__ import annotations

import functools
from typing import Optional

from esub.policy.model import Sharing
from esub.signature import imported
from esub.signature.digests import digest
from esub.signature.identify import Identity
from jobcore.records import Relatives

_VARIANT_CHARS = 8  # it has to differ only within one signature


def relatives_of(
    identity: Identity, uid: int, scope: Optional[str], name: Optional[str], key: Optional[bytes]
) -> Relatives:
    """`name` is the signature where the user or the policy has named it, and then tells who shares it."""
    portable = name or identity.portable
    return Relatives(
        family=identity.family and _signed(key, "family", str(uid), identity.family),
        pool=_signed(key, "pool", scope, portable) if scope and portable else None,
        variant=identity.variant and imported.sign(identity.variant, key)[:_VARIANT_CHARS],
    )


def scope_of(share: Optional[Sharing], project: Optional[str]) -> Optional[str]:
    """With whom a job shares its runs. None for nobody, as for one that names no project under `share: project`."""
    if share is Sharing.SITE:
        return "site"
    return f"project {project[:200]}" if share is Sharing.PROJECT and project else None


@functools.lru_cache(maxsize=4096)
def _signed(key: Optional[bytes], *tokens: str) -> str:
    return imported.sign(digest(*tokens), key)
