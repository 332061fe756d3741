"""Each queue's current PodGroup counts by phase, and the resources that its pods hold."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Executable,
    Integer,
    Numeric,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    func,
    null,
    select,
    text,
    true,
    union_all,
)
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.model import counted_as
from queueledger.store.rollup_rows import by_resource
from queueledger.store.tables import IS_LIVE, accounts, holdings, records


@dataclass(slots=True)
class QueueStats:
    counts: Counter[str] = field(default_factory=Counter)
    allocated: Resources = field(default_factory=dict)
    """As the scheduler counts: without terminating pods, and with shared GPUs as requested."""


async def queue_stats(
    connection: AsyncConnection,
    cluster: str,
    namespaces: Collection[str] | None = None,
    *,
    counts: bool = True,
) -> dict[str, dict[str, QueueStats]]:
    """By namespace, then queue, for the queues that have PodGroups or hold anything."""
    found: dict[str, dict[str, QueueStats]] = defaultdict(lambda: defaultdict(QueueStats))
    given = {"cluster": cluster, "namespaces": list(namespaces or ())}
    rows = await connection.execute(_query(everywhere=namespaces is None, counts=counts), given)
    for namespace, queue, phase, resource, amount in rows.all():
        if resource is None:
            found[namespace][queue].counts[counted_as(phase)] += int(amount)
        else:
            found[namespace][queue].allocated[resource] = int(amount)
    return {namespace: dict(queues) for namespace, queues in found.items()}


@cache
def _query(*, everywhere: bool, counts: bool) -> Executable:
    """One statement, so that it needs no transaction. Building it costs more than running it."""

    def wanted(table: Table) -> list[ColumnElement[bool]]:
        among = table.c.namespace == any_(bindparam("namespaces", type_=ARRAY(Text)))
        return [table.c.cluster == bindparam("cluster"), *([] if everywhere else [among])]

    group = records.c.namespace, records.c.queue, records.c.phase
    groups = (
        select(*group, null(), cast(func.count(), Text))
        .where(IS_LIVE, records.c.kind == PodGroupFact.kind, *wanted(records))
        .group_by(*group)
    )
    # A step is a change in allocation, so the sum of all steps is the current allocation.
    levels = (
        text(f"SELECT account, resource, step FROM {by_resource()} WHERE tier = {Tier.YEAR}")
        .columns(account=Integer, resource=Text, step=Numeric)
        .subquery()
    )
    steps = select(levels).where(levels.c.step != 0)
    entries = func.jsonb_each(holdings.c.quota_offset).table_valued("key", "value").lateral()
    offsets = (
        select(holdings.c.account, entries.c.key, cast(entries.c.value, Numeric))
        .join_from(holdings, entries, true())
        .where(holdings.c.quota_offset.is_not(None))
    )
    place = accounts.c.namespace, accounts.c.queue
    own = accounts.c.basis == Basis.ALLOCATED, *wanted(accounts)
    parts = union_all(
        *(
            each.add_columns(*place).join(accounts, accounts.c.id == account).where(*own)
            for each, account in ((steps, levels.c.account), (offsets, holdings.c.account))
        )
    ).subquery()
    level = func.sum(parts.c.step)
    held = (
        select(*parts.c["namespace", "queue"], null(), parts.c.resource, cast(level, Text))
        .group_by(*parts.c["namespace", "queue", "resource"])
        .having(level != 0)
    )
    return union_all(*([groups] if counts else []), held)
