"""Works out on which server types a job may land."""

from __future__ import annotations

from esub.request import Placement
from jobcore.site.model import DEFAULT_SERVER_TYPE, Site


def possible_server_types(site: Site, placement: Placement) -> tuple[str, ...]:
    """Return the server types that the job's queues, hosts and features allow. There is always at least one."""
    if not site.server_types:
        return (DEFAULT_SERVER_TYPE,)
    named = {site.server_type_of(host) for host in placement.hosts}
    if DEFAULT_SERVER_TYPE in named:  # perhaps a host group, which could hold anything
        named.clear()
    wanted = {name for name in placement.features if any(name in kind.features for kind in site.server_types)}
    possible = tuple(
        kind.name
        for kind in site.server_types
        if (not named or kind.name in named)
        and wanted.issubset(kind.features)
        and (not kind.queues or not placement.queues or any(queue in kind.queues for queue in placement.queues))
    )
    return possible or (next((kind.name for kind in site.server_types if not kind.hosts), DEFAULT_SERVER_TYPE),)
