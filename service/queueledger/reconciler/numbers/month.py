"""Month-to-date usage for the namespaces' present tenants."""

from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.holdings import Basis, Tenure
from queueledger.domain.instants import Instant, month_start, zone_named
from queueledger.domain.quantities import Resources
from queueledger.ledger.usage import Question, measure
from queueledger.reconciler.numbers.figures import MonthToDate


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
    used: dict[str, dict[str, Resources]] = defaultdict(dict)
    for (namespace, queue), usage in (await measure(connection, question, through)).items():
        used[namespace][queue] = {resource: amounts[0] for resource, amounts in usage.items()}
    return {namespace: MonthToDate(start, through, used[namespace]) for namespace in tenures}
