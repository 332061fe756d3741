"""A month's shared costs, measured in the ledger and divided into statement lines.

Every tenant's share depends on all the others' usage, so nothing here is filtered by tenant.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, starmap

from queueledger.billing.capacity_cost import capacity_pools
from queueledger.billing.pricing import Charge, Charges, exact_cost
from queueledger.domain.accounting.facts import StatementLineFact
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.pricing.rate_cards import CardPeriod, Prices, one_currency
from queueledger.domain.pricing.shared_costs import (
    SYSTEM,
    UNSHARED,
    Pool,
    TenantUsage,
    Weights,
    divide,
    fixed_pools,
    round_pools,
    weigh,
)
from queueledger.domain.pricing.sharing_policy import EVENLY, Method
from queueledger.store.completeness import watermarks
from queueledger.store.database import Connection
from queueledger.store.invented_names import NamespaceKey
from queueledger.store.usage_figures import figures
from queueledger.store.usage_queries import UsageQuery

WEIGHED_BASES = (Basis.ALLOCATED, Basis.GUARANTEED)


@dataclass
class Bill:
    """What one month costs, before anything is added for other months."""

    currency: str | None
    usage: list[tuple[Charge, int]]
    """What tenants pay for themselves, each with its cost in minor units. In order of key."""
    pooled: list[Charge] = field(default_factory=list)
    """The usage of system namespaces, which is shared instead."""
    shares: dict[str, list[StatementLineFact]] = field(default_factory=lambda: defaultdict(list))
    """By tenant. Some may have been rounded to nothing."""
    pools: list[StatementLineFact] = field(default_factory=list)
    """For each shared cost, the line of a tenant that has no weight."""
    namespaces: dict[str, set[tuple[str, str]]] = field(default_factory=lambda: defaultdict(set))
    """By tenant: the cluster and UID of each Namespace that its weights are from."""
    warnings: list[str] = field(default_factory=list)


def bill_usage(used: Charges, periods: Sequence[CardPeriod]) -> Bill:
    """Keys begin with the tenant, basis, cluster and UID and, if there are `periods`, namespace."""

    def is_pooled(item: Charge) -> bool:
        return any(_is_system(item, period) for period in periods)

    own = Charges(used.currency, [item for item in used.items if not is_pooled(item)])
    # A true-up rests on what its cluster is billed, which must be the same when it is recomputed.
    clusters = [item.key[2] for item in own.items] if periods else ()
    costs = own.rounded((item.key[:2] for item in own.items), clusters)
    pooled = list(filter(is_pooled, used.items))
    return Bill(used.currency, list(zip(own.items, costs, strict=True)), pooled)


def _is_system(item: Charge, period: CardPeriod) -> bool:
    return (
        item.key[2] == period.cluster
        and period.start <= item.start < period.end
        and item.key[4] in period.card.sharing.namespaces
    )


@dataclass
class Sharer:
    connection: Connection
    prices: Prices
    month: str
    month_seconds: int
    overfull: Sequence[NamespaceKey] | None
    refuse: Callable[[str], None]

    async def add_shares(self, bill: Bill, periods: Sequence[CardPeriod]) -> None:
        """`bill` must have every tenant's usage."""
        priced = {(item.key[2], item.start) for item, _ in bill.usage}
        cards = [
            *(period.card for period in periods),
            *starmap(self.prices.card_at, sorted(priced)),
        ]
        currency = bill.currency = one_currency(filter(None, cards))
        assert currency is not None
        marks = await watermarks(self.connection)
        for cluster, own in groupby(periods, lambda period: period.cluster):
            # A retired cluster keeps its cards, for imports, but no longer costs anything.
            mark = marks.get(cluster)
            until = mark.through if mark and mark.retired and mark.through else FOREVER
            pools = [pool for period in own for pool in await self._pools(bill, period, until)]
            usage = [(item, cost) for item, cost in bill.usage if item.key[2] == cluster]
            exact = exact_cost(item for item, _ in usage)
            amounts = round_pools(pools, currency, exact, sum(cost for _, cost in usage))
            to_share = (pair for pair in zip(pools, amounts, strict=True) if pair[1])
            for period, alike in groupby(to_share, lambda pair: pair[0].period):
                await self._share(bill, period, list(alike))
        bill.warnings = list(dict.fromkeys(bill.warnings))

    async def _pools(self, bill: Bill, period: CardPeriod, until: Instant) -> list[Pool]:
        sharing, pools = period.card.sharing, []
        if sharing.shares_capacity:
            found = await capacity_pools(self.connection, self.prices, period, self.overfull)
            pools += found.pools
            bill.warnings += found.warnings
            if found.unpriced:
                self.refuse(f"cannot close: capacity in {self.month} is unpriced: {found.unpriced}")
        if sharing.system:
            cost = exact_cost(item for item in bill.pooled if _is_system(item, period))
            pools.append(Pool(period, SYSTEM, sharing.system, cost))
        return [*pools, *fixed_pools(period, self.month_seconds, until)]

    async def _share(
        self, bill: Bill, period: CardPeriod, pools: Sequence[tuple[Pool, int]]
    ) -> None:
        held, namespaces = await self._held(period)
        weighed: dict[tuple[str, str], Weights] = {}

        def weights_for(method: Method) -> Weights:
            if (key := (method.by, method.resource)) not in weighed:
                weighed[key] = weigh(held, period, method, self.prices.units)
            return weighed[key]

        def add_lines() -> None:
            for pool, amount in pools:
                weights = weights_for(pool.method)
                if weights.note:
                    bill.warnings.append(_fallback_warning(period, pool.method, weights))
                without_weight, lines = divide(self.month, pool, amount, weights)
                bill.pools.append(without_weight)
                for tenant, line in lines.items():
                    bill.shares[tenant].append(line)
                    bill.namespaces[tenant] |= namespaces[tenant]

        await asyncio.to_thread(add_lines)

    async def _held(
        self, period: CardPeriod
    ) -> tuple[list[TenantUsage], dict[str, set[tuple[str, str]]]]:
        query = UsageQuery(
            [period.start, period.end],
            ("tenant", "basis", "node_class", "namespace_uid", "namespace"),
            {"cluster": [period.cluster], "basis": WEIGHED_BASES},
            overfull=self.overfull,
        )
        amounts: Counter[tuple[str, str, str, str]] = Counter()
        namespaces = defaultdict(set)
        async for batch in figures(self.connection, query, period.end):
            for (tenant, basis, node_class, uid, namespace), resource, _, amount in batch:
                if namespace not in period.card.sharing.namespaces:
                    amounts[tenant, basis, node_class, resource] += amount
                    namespaces[tenant].add((period.cluster, uid))
        return [TenantUsage(*key, amount) for key, amount in amounts.items()], namespaces


def _fallback_warning(period: CardPeriod, method: Method, weights: Weights) -> str:
    where = f'In the cluster "{period.cluster}", under the RateCard "{period.card.name}"'
    if UNSHARED in weights.of:
        return f"{where}, {weights.note}, so its shared costs are on the statement {UNSHARED}"
    instead = EVENLY if weights.by == EVENLY else f"by {weights.by}"
    return f"{where}, {weights.note}, so what it shares by {method.by} is shared {instead}"
