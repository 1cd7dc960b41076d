"""What a node-hour is worth, and on whose word."""

from __future__ import annotations

from typing import NamedTuple, Optional

from jobcore.cost import Node
from jobcore.site.model import Site
from jobfit.output.money import money

ASSUMED_USD_PER_CPU_HOUR = 0.02


class Price(NamedTuple):
    """Of one node-hour."""

    amount: float
    currency: str
    source: str  # "--price", "site.yaml" or "assumed"

    def of(self, node_hours: float) -> str:
        return money(self.amount * node_hours, self.currency)


def price_of(node: Node, site: Site, given: Optional[tuple[float, str]]) -> Price:
    """As given, or else by the CPU from the site's server type that is nearest in size, or else assumed."""
    if given:
        return Price(given[0], given[1] or site.currency, "--price")
    priced = [(kind.slots or node.cpus, kind.price_per_hour) for kind in site.server_types if kind.price_per_hour]
    if priced:
        cpus, amount = min(priced, key=lambda each: (abs(each[0] - node.cpus), each[1]))
        return Price(amount * node.cpus / cpus, site.currency, "site.yaml")
    return Price(ASSUMED_USD_PER_CPU_HOUR * node.cpus, "USD", "assumed")
