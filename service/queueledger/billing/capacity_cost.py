"""What a cluster's capacity costs under one card, and how much of that no tenant's usage pays."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from queueledger.billing.pricing import Charge, charges, exact_cost
from queueledger.domain.accounting.holdings import Basis, Origin
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.rate_cards import CardPeriod, Prices
from queueledger.domain.pricing.shared_costs import IDLE, TRUE_UP, UNAVAILABLE, Pool
from queueledger.store.capacity_queries import capacity_figures, capacity_since
from queueledger.store.database import Connection
from queueledger.store.invented_names import NamespaceKey
from queueledger.store.usage_queries import UsageQuery


class CapacityPools(NamedTuple):
    pools: list[Pool]
    warnings: list[str]
    unpriced: str = ""
    """What has no rate, and what to do about it."""


async def capacity_pools(
    connection: Connection,
    prices: Prices,
    period: CardPeriod,
    overfull: Sequence[NamespaceKey] | None,
) -> CapacityPools:
    """Those of idle, unavailable and the true-up that the period's card shares."""
    cluster, start, end, card = period
    since = (await capacity_since(connection)).get(cluster, end)
    warnings = [_unknown_warning(period, since)] if since > start else []
    if since >= end:
        return CapacityPools([], warnings)
    window = [max(start, since), end]
    capacity = unavailable = Fraction(0)
    idle: dict[str, Fraction] = defaultdict(Fraction)
    unpriced = []
    for figure in await capacity_figures(connection, window, end, [cluster]):
        if figure.resource not in card.general_classes or not figure.capacity:
            continue
        if rate := card.general_rate(figure.resource, figure.node_class, prices.units):
            capacity += figure.capacity * rate.price
            unavailable += figure.unavailable * rate.price
            idle[figure.resource] += figure.idle * rate.price
        else:
            unpriced.append((figure.resource, figure.node_class))
    query = UsageQuery(
        window, ("basis", "origin", "node_class"), {"cluster": [cluster]}, overfull=overfull
    )
    used = await charges(connection, query, end, prices.of(cluster))
    covered = [item for item in used.items if item.resource in idle]
    _deduct_imported(idle, covered, period, prices)

    pools, sharing = [], card.sharing
    if sharing.idle:
        pools.append(Pool(period, IDLE, sharing.idle, sum(idle.values(), Fraction(0))))
    if sharing.unavailable:
        pools.append(Pool(period, UNAVAILABLE, sharing.unavailable, unavailable))
    if sharing.idle and sharing.unavailable:
        rest = capacity - sum(pool.exact for pool in pools) - exact_cost(covered)
        pools.append(Pool(period, TRUE_UP, sharing.idle, rest))
    return CapacityPools(pools, warnings, _describe_unpriced(period, unpriced) if unpriced else "")


def _deduct_imported(
    idle: dict[str, Fraction], used: Sequence[Charge], period: CardPeriod, prices: Prices
) -> None:
    """An imported row names no Node, so its time counts as idle too. It must be billed once."""
    for item in used:
        basis, origin, node_class = item.key
        if (basis, origin) == (Basis.ALLOCATED, Origin.IMPORTED):
            rate = period.card.general_rate(item.resource, node_class, prices.units)
            idle[item.resource] -= min(item.amount * rate.price if rate else 0, idle[item.resource])


def _unknown_warning(period: CardPeriod, since: Instant) -> str:
    until = instant_text(min(since, period.end))
    return (
        f'The capacity of the cluster "{period.cluster}" is unknown before {until}, so no idle or '
        "unavailable capacity of that time is shared"
    )


def _describe_unpriced(period: CardPeriod, unpriced: Sequence[tuple[str, str]]) -> str:
    resource, node_class = unpriced[0]
    where = f'the node class "{node_class}"' if node_class else "nodes without a class"
    more = f", and {len(unpriced) - 1} more" * (len(unpriced) > 1)
    return (
        f'{resource} on {where} in the cluster "{period.cluster}"{more}. To price it, replace the '
        f'RateCard "{period.card.name}" with one that has a rate for it, keeping its validFrom'
    )
