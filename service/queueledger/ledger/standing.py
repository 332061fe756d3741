"""How each queue stands now: its PodGroups by phase, and what its pods hold."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from sqlalchemy import Text, cast, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.facts import PodGroupFact
from queueledger.domain.holdings import Basis
from queueledger.domain.quantities import Resources
from queueledger.domain.steps import Tier
from queueledger.ledger.tables import IS_LIVE, accounts, among, records, rollups

PHASES = ("pending", "inqueue", "running", "completed", "unknown")


@dataclass
class Standing:
    counts: Counter[str] = field(default_factory=Counter)
    allocated: Resources = field(default_factory=dict)
    """Like the scheduler's figure, it leaves out pods that are terminating."""


def counted_as(phase: str) -> str:
    return phase.lower() if phase.lower() in PHASES else "unknown"


async def standings(
    connection: AsyncConnection, cluster: str, namespaces: Collection[str] | None = None
) -> dict[str, dict[str, Standing]]:
    """By namespace, then queue, for the queues that have PodGroups or hold anything."""
    found: dict[str, dict[str, Standing]] = defaultdict(lambda: defaultdict(Standing))

    groups = (
        select(records.c.namespace, records.c.queue, records.c.phase, func.count())
        .where(
            IS_LIVE,
            records.c.kind == PodGroupFact.kind,
            records.c.cluster == cluster,
            among(records.c.namespace, namespaces),
        )
        .group_by(records.c.namespace, records.c.queue, records.c.phase)
    )
    for namespace, queue, phase, count in await connection.execute(groups):
        found[namespace][queue].counts[counted_as(phase)] += count

    # The sum of every step ever taken is the level now.
    level = func.sum(rollups.c.step)
    place = accounts.c.namespace, accounts.c.queue, rollups.c.resource
    held = (
        select(*place, cast(level, Text))
        .join_from(accounts, rollups, rollups.c.account == accounts.c.id)
        .where(
            rollups.c.tier == Tier.YEAR,
            accounts.c.cluster == cluster,
            accounts.c.basis == Basis.ALLOCATED,
            among(accounts.c.namespace, namespaces),
        )
        .group_by(*place)
        .having(level != 0)
    )
    for namespace, queue, resource, amount in await connection.execute(held):
        found[namespace][queue].allocated[resource] = int(amount)
    return {namespace: dict(queues) for namespace, queues in found.items()}
