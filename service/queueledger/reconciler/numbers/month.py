"""Month-to-date usage and cost for the namespaces' present tenants."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.billing.pricing import Spend, load_prices, priced
from queueledger.domain.holdings import Basis, Tenure
from queueledger.domain.instants import Instant, month_start, zone_named
from queueledger.domain.rating import Prices, PricingError
from queueledger.ledger.usage import Question
from queueledger.reconciler.numbers.figures import MonthToDate

logger = logging.getLogger(__name__)


async def month_to_date(
    connection: AsyncConnection, tenures: Mapping[str, Tenure], through: Instant, timezone: str
) -> dict[str, MonthToDate]:
    """By namespace. Leaves out earlier tenants, and earlier namespaces of the same name."""
    start = month_start(through, zone_named(timezone))
    question = Question(
        sorted({start, through}),
        by=("namespace", "queue"),
        filters={"basis": [Basis.ALLOCATED], "namespace": list(tenures)},
        tenures=list(tenures.values()),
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
