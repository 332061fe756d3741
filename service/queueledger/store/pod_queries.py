"""Queries on whole pods: those in a window, and those that were stopped."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import aclosing
from heapq import nlargest
from itertools import batched

from sqlalchemy import JSON, cast, func, select
from sqlalchemy.dialects.postgresql import distinct_on

from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.accounting.holdings import END_REASON_LABEL
from queueledger.domain.accounting.records import Record, decode_record
from queueledger.domain.instants import Instant
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.interval_queries import MAX_INTERVALS
from queueledger.store.packed_records import blocks_linked, read_blocks
from queueledger.store.record_loading import load_encoded
from queueledger.store.result_size import expect
from queueledger.store.tables import accounts, among, holdings, label_sets, records, with_details
from queueledger.store.usage_queries import (
    UsageQuery,
    check_holdings,
    conditions,
    dimension,
    holdings_of,
)

POD_PLACE = ("cluster", "tenant", "namespace", "queue", "workload", "job", "node_class")
_PODS_AT_ONCE = 3000
"""Many, since those that are packed together need one decoding of their block."""
_BYTES_AT_ONCE = 8 * 2**20
_DECODED_AT_ONCE = 100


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
        .select_from(holdings_of(query))
        .where(*conditions(query))
        .ext(distinct_on(accounts.c.cluster, holdings.c.holder))
        .order_by(accounts.c.cluster, holdings.c.holder, holdings.c.start_at.desc())
        .subquery()
    )
    statement = select(*last.c[POD_PLACE], last.c.holder).order_by(
        *last.c["start_at", "name", "holder", "cluster"]
    )
    driver, size = await driver_of(connection), 0
    result = await connection.stream(statement.execution_options(yield_per=_PODS_AT_ONCE))
    async for batch in result.partitions():
        async for part in _with_records(driver, batch):
            await expect(size=(size := size + sum(len(encoded) for _, encoded in part)))
            for pods in batched(part, _DECODED_AT_ONCE, strict=False):
                yield [(place, decode_record(encoded)) for place, encoded in pods]


async def _with_records(
    driver: Driver, pods: Sequence[Sequence[str]]
) -> AsyncIterator[list[tuple[Sequence[str], bytes]]]:
    """Each of `pods` is a place and a UID. They stay in order, in parts of bounded size."""
    keys = [(pod[0], pod[-1]) for pod in pods]
    found, _, rest = await load_encoded(driver, keys, _BYTES_AT_ONCE)
    if not rest:
        yield [
            (list(pod[:-1]), found[key])
            for pod, key in zip(pods, keys, strict=True)
            if key in found
        ]
        return
    count = max(len(found) // 2, 1)
    del found
    for fewer in batched(pods, count, strict=False):
        async for part in _with_records(driver, fewer):
            yield part


async def stopped_pods(
    connection: Connection, namespace: str, groups: Collection[tuple[str, str]], limit: int
) -> list[Record]:
    """The pods that ended without completing, the last to be removed first.

    Each of `groups` is a PodGroup's cluster and name.
    """
    reason = cast(func.convert_from(records.c.record, "UTF8"), JSON)["endReason"].as_string()
    names, clusters = {name for _, name in groups}, {cluster for cluster, _ in groups}
    statement = (
        select(*records.c["until", "uid", "record"])
        .where(
            records.c.namespace == namespace,
            records.c.kind == PodFact.kind,
            among(records.c.link, names),
            among(records.c.cluster, clusters),
            reason != EndReason.COMPLETED,
        )
        .order_by(records.c.until.desc(), records.c.uid.desc())
        .limit(limit)
    )
    found = [(until, uid, encoded) for until, uid, encoded in await connection.execute(statement)]
    driver = await driver_of(connection)
    since = found[-1][0] if found and len(found) == limit else 0
    ids = await blocks_linked(driver, PodFact.kind, [(namespace, name) for name in names], since)
    count = 0
    async with aclosing(read_blocks(driver, ids)) as blocks:
        async for block in blocks:
            if found and len(found) == limit and block.last_seen < found[-1][0]:
                break
            await expect(rows=(count := count + len(block.records)))
            found += (
                (pod.until, pod.uid, encoded)
                for pod, encoded in block.records
                if (pod.kind, pod.namespace) == (PodFact.kind, namespace)
                and pod.link in names
                and pod.cluster in clusters
                and pod.end_reason not in ("", EndReason.COMPLETED)
            )
            found = nlargest(limit, found)
    return [decode_record(encoded) for _, _, encoded in found]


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
