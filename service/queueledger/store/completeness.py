"""How complete the ledger is: watermarks, gaps and quarantined events."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, select

from queueledger.domain.instants import Instant, instant_text
from queueledger.store.database import Connection
from queueledger.store.tables import events, gaps, partition_watermarks, partitions, quarantine


class Watermark(NamedTuple):
    first: Instant | None
    """When recording began. Before it, only adopted pods and imports are known."""
    through: Instant | None
    """None until every partition has had a heartbeat."""
    retired: bool


class ReportedGap(NamedTuple):
    cluster: str
    start: Instant
    end: Instant


async def watermarks(connection: Connection) -> dict[str, Watermark]:
    everywhere = (
        func.count(partition_watermarks.c.through)
        == select(func.count()).select_from(partitions).scalar_subquery()
    )
    query = select(
        partition_watermarks.c.cluster,
        func.min(partition_watermarks.c.first),
        func.min(partition_watermarks.c.through),
        func.bool_and(partition_watermarks.c.retired),
        everywhere,
    ).group_by(partition_watermarks.c.cluster)
    return {
        cluster: Watermark(first, through if complete else None, retired)
        for cluster, first, through, retired, complete in await connection.execute(query)
    }


async def complete_through(
    connection: Connection, clusters: Sequence[str] | None = None
) -> Instant | None:
    """Where queries on these clusters stop. A retired cluster does not hold the others back."""
    found = [
        each
        for cluster, each in (await watermarks(connection)).items()
        if not clusters or cluster in clusters
    ]
    active = [each.through for each in found if not each.retired]
    if not active:
        return max((each.through for each in found if each.through is not None), default=None)
    return None if None in active else min(through for through in active if through is not None)


async def gaps_within(
    connection: Connection, start: Instant, end: Instant, clusters: Sequence[str] | None = None
) -> list[ReportedGap]:
    """The gaps that touch [start, end), with those of one outage merged."""
    query = (
        select(gaps.c.cluster, gaps.c.start_at, gaps.c.end_at)
        .where(gaps.c.end_at > start, gaps.c.start_at < end)
        .order_by(gaps.c.cluster, gaps.c.start_at)
    )
    if clusters:
        query = query.where(gaps.c.cluster.in_(clusters))
    merged: list[ReportedGap] = []
    for gap in map(ReportedGap._make, await connection.execute(query)):
        if merged and merged[-1].cluster == gap.cluster and gap.start <= merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, gap.end))
        else:
            merged.append(gap)
    return merged


def gap_documents(found: Iterable[tuple[str, Instant, Instant]]) -> list[dict[str, str]]:
    return [
        {"cluster": cluster, "from": instant_text(start), "to": instant_text(end)}
        for cluster, start, end in found
    ]


async def quarantined_count(connection: Connection) -> int:
    return await connection.scalar(select(func.count()).select_from(quarantine)) or 0


async def latest_quarantined(connection: Connection, limit: int) -> Sequence[Any]:
    """Newest first: rows of `recorded_ms`, `partition`, `log_offset`, `subject` and `cause`."""
    key = [events.c[name] == quarantine.c[name] for name in ("partition", "sequence")]
    query = (
        select(*events.c["recorded_ms", "partition", "log_offset", "subject"], quarantine.c.cause)
        .join_from(quarantine, events, key[0] & key[1])
        .order_by(events.c.recorded_ms.desc(), events.c.partition, events.c.sequence.desc())
        .limit(limit)
    )
    return (await connection.execute(query)).all()
