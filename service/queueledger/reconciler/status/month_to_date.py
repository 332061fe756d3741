"""Month-to-date usage and cost for the namespaces' present tenants."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.billing.pricing import Spend, load_prices, priced
from queueledger.domain.accounting.holdings import Basis, TenantScope
from queueledger.domain.instants import Instant, month_start, zone_named
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.reconciler.status.figures import MonthToDate
from queueledger.store.usage_queries import UsageQuery

logger = logging.getLogger(__name__)


async def month_to_date(
    connection: AsyncConnection, tenures: Mapping[str, TenantScope], through: Instant, timezone: str
) -> dict[str, MonthToDate]:
    """By namespace. Leaves out earlier tenants, and earlier namespaces of the same name."""
    start = month_start(through, zone_named(timezone))
    question = UsageQuery(
        sorted({start, through}),
        by=("namespace", "queue"),
        filters={"basis": [Basis.ALLOCATED], "namespace": list(tenures)},
        scopes=list(tenures.values()),
    )
    prices = await load_prices(connection)
    try:
        currency, spends = await priced(connection, question, through, prices)
    except PricingError as error:
        logger.warning("showing usage without cost: %s", error)
        currency, spends = await priced(connection, question, through, Prices({}))
    used: dict[str, dict[str, Spend]] = defaultdict(dict)
    for (namespace, queue), [spend] in spends.items():
        used[namespace][queue] = spend
    return {
        name: MonthToDate(start, through, used[name], currency, prices.units) for name in tenures
    }
