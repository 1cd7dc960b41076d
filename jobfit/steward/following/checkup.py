"""What `doctor` says of `follow_running`."""

from __future__ import annotations

from collections.abc import Iterator

from esub.scheduler import registry
from esub.settings import Settings
from jobcore.errors import JobfitError
from jobcore.findings import Finding, note


def is_asked_for(settings: Settings) -> bool:
    """Whether any rule of the policy says `follow_running: true`, outside shadow mode."""
    policy = settings.policy
    return any(rule.actions.follow_running and (rule.mode or policy.mode) == "enforce" for rule in policy.rules)


def check_following(settings: Settings) -> Iterator[Finding]:
    """Whether each scheduler on this machine can change a running job, for a policy that wants that."""
    if not any(rule.actions.follow_running for rule in settings.policy.rules):
        return
    for each in registry.every().values():
        if each.is_here(settings.site):
            try:
                yield from each.queue(settings.site).check_following()
            except JobfitError as error:
                yield note(f"it is not known whether running jobs can be followed: {error}")
