"""What `doctor` says of `follow_running`."""

from __future__ import annotations

from esub.settings import Settings


def is_asked_for(settings: Settings) -> bool:
    """Whether any rule of the policy says `follow_running: true`, outside shadow mode."""
    policy = settings.policy
    return any(rule.actions.follow_running and (rule.mode or policy.mode) == "enforce" for rule in policy.rules)
