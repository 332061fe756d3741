"""Queries on whole pods: those in a window, and those that were stopped."""

from collections.abc import AsyncIterator, Collection, Sequence

from sqlalchemy import JSON, and_, cast, func, select
from sqlalchemy.dialects.postgresql import distinct_on

from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.accounting.holdings import END_REASON_LABEL
from queueledger.domain.accounting.records import Record, decode_record
from queueledger.domain.instants import Instant
from queueledger.store.database import Connection
from queueledger.store.interval_queries import MAX_INTERVALS
from queueledger.store.result_size import expect
from queueledger.store.tables import accounts, among, holdings, label_sets, records, with_details
from queueledger.store.usage_queries import (
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    overlapping,
)

POD_PLACE = ("cluster", "tenant", "namespace", "queue", "workload", "job", "node_class")
_RECORDS_AT_ONCE = 100


async def pods_within(
    connection: Connection, query: UsageQuery
) -> AsyncIterator[list[tuple[Sequence[str], Record]]]:
    """Each pod with a holding in the window, and the `POD_PLACE` of the last, in order of that."""
    if len(query.boundaries) < 2:
        return
    await check_holdings(connection, query, MAX_INTERVALS)
    last = (
        select(*(dimension(name).label(name) for name in POD_PLACE))
        .add_columns(*holdings.c["start_at", "name", "holder"])
        .select_from(overlapping(query.boundaries[0], query.boundaries[-1]))
        .where(*conditions(query))
        .ext(distinct_on(accounts.c.cluster, holdings.c.holder))
        .order_by(accounts.c.cluster, holdings.c.holder, holdings.c.start_at.desc())
        .subquery()
    )
    statement = (
        select(*last.c[POD_PLACE], records.c.record)
        .join_from(
            last, records, and_(records.c.uid == last.c.holder, records.c.cluster == last.c.cluster)
        )
        .order_by(*last.c["start_at", "name", "holder", "cluster"])
    )
    result = await connection.stream(statement.execution_options(yield_per=_RECORDS_AT_ONCE))
    size = 0
    async for batch in result.partitions():
        await expect(size=(size := size + sum(len(row.record) for row in batch)))
        yield [(place, decode_record(encoded)) for *place, encoded in batch]


async def stopped_pods(
    connection: Connection, namespace: str, groups: Collection[tuple[str, str]], limit: int
) -> list[Record]:
    """The pods that ended without completing, the last to be removed first.

    Each of `groups` is a PodGroup's cluster and name.
    """
    reason = cast(func.convert_from(records.c.record, "UTF8"), JSON)["endReason"].as_string()
    statement = (
        select(records.c.record)
        .where(
            records.c.namespace == namespace,
            records.c.kind == PodFact.kind,
            among(records.c.link, {name for _, name in groups}),
            among(records.c.cluster, {cluster for cluster, _ in groups}),
            reason != EndReason.COMPLETED,
        )
        .order_by(records.c.until.desc())
        .limit(limit)
    )
    return list(map(decode_record, await connection.scalars(statement)))


async def ended_counts(
    connection: Connection, start: Instant, end: Instant
) -> list[tuple[str, str, str, int]]:
    """By cluster, namespace and reason, the pods that have ended and were running in the window."""
    keys = (*accounts.c["cluster", "namespace"], label_sets.c.labels[END_REASON_LABEL].astext)
    pods = (
        select(*(key.label(f"key{at}") for at, key in enumerate(keys)), holdings.c.holder)
        .select_from(with_details(holdings))
        .where(
            holdings.c.end_at > start,
            holdings.c.end_at <= end,
            label_sets.c.labels.has_key(END_REASON_LABEL),
        )
        .distinct()
        .subquery()
    )
    place = pods.c["key0", "key1", "key2"]
    rows = await connection.execute(select(*place, func.count()).group_by(*place))
    return list(map(tuple, rows))
