"""How complete the ledger is: watermarks, gaps and quarantined events."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

from queueledger.domain.accounting.capacity import CAPACITY_KINDS
from queueledger.domain.accounting.events import Gap
from queueledger.domain.accounting.facts import (
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
    ResourceClaimFact,
)
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.instants import Instant, instant_text
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import events_at, positions

_EVENTS_AT_ONCE = 50
_HOLDERS = {
    Basis.ALLOCATED: (PodFact.kind, ResourceClaimFact.kind),
    Basis.RESERVED: (PodGroupFact.kind,),
    Basis.GUARANTEED: (NamespaceQueueFact.kind,),
}

_WATERMARKS = """
SELECT cluster, min(first),
    CASE count(through) WHEN (SELECT count(*) FROM partitions) THEN min(through) END,
    bool_and(retired)
FROM marks GROUP BY cluster
"""
_GAPS = """
SELECT cluster, start_at, end_at, kind = ANY ($4::text[]) FROM gaps
WHERE end_at > $1 AND start_at < $2 AND ($3::text[] = '{}' OR cluster = ANY ($3))
    AND split_part(kind, ' ', 1) <> ALL ($5::text[])
ORDER BY cluster, start_at
"""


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
    loss_unknown: bool
    """Whether holders may have come and gone in it unseen."""


def stored_kind(gap: Gap) -> str:
    """The column `gaps.kind`. A plain kind means that its history may have been lost."""
    return f"{gap.kind} (replayed)" if gap.replayed else gap.kind


def stored_gap(kind: str, start: Instant, end: Instant) -> Gap:
    plain, _, replayed = kind.partition(" ")
    return Gap(plain, start, end, bool(replayed))


async def watermarks(connection: Connection) -> dict[str, Watermark]:
    rows = await (await driver_of(connection)).fetch(_WATERMARKS)
    return {row[0]: Watermark(*row[1:]) for row in rows}


async def complete_through(
    connection: Connection, clusters: Sequence[str] | None = None
) -> Instant | None:
    """Where queries on these clusters stop."""
    return least_watermark(await watermarks(connection), clusters)


def least_watermark(
    marks: Mapping[str, Watermark], clusters: Sequence[str] | None = None
) -> Instant | None:
    """A retired cluster does not hold the others back."""
    found = [each for cluster, each in marks.items() if not clusters or cluster in clusters]
    active = [each.through for each in found if not each.retired]
    if not active:
        return max((each.through for each in found if each.through is not None), default=None)
    return None if None in active else min(through for through in active if through is not None)


async def gaps_within(
    connection: Connection,
    start: Instant,
    end: Instant,
    clusters: Sequence[str] | None = None,
    bases: Iterable[Basis] = Basis,
    *,
    with_capacity: bool = False,
) -> list[ReportedGap]:
    """The gaps that touch [start, end), with those of one outage merged.

    A gap's loss is unknown if it lost the history of a kind that holds on one of the `bases`.
    The gaps of Nodes and ResourceSlices change no usage, so they count only `with_capacity`.
    """
    holders = [kind for basis in bases for kind in _HOLDERS[basis]]
    kinds = [*holders, *CAPACITY_KINDS], [] if with_capacity else list(CAPACITY_KINDS)
    driver = await driver_of(connection)
    merged: list[ReportedGap] = []
    for row in await driver.fetch(_GAPS, start, end, list(clusters or ()), *kinds):
        gap = ReportedGap(*row)
        if merged and merged[-1].cluster == gap.cluster and gap.start <= merged[-1].end:
            last = merged[-1]
            unknown = last.loss_unknown or gap.loss_unknown
            merged[-1] = last._replace(end=max(last.end, gap.end), loss_unknown=unknown)
        else:
            merged.append(gap)
    return merged


def gap_fields(found: Sequence[ReportedGap], *, with_loss: bool = True) -> dict[str, Any]:
    """The fields in which a response reports its gaps."""

    def loss(among: Iterable[ReportedGap]) -> dict[str, bool]:
        return {"loss_unknown": any(gap.loss_unknown for gap in among)} if with_loss else {}

    documents = [
        {"cluster": gap.cluster, "from": instant_text(gap.start), "to": instant_text(gap.end)}
        | loss([gap])
        for gap in found
    ]
    return {"gaps": documents, **loss(found)}


async def quarantined_count(connection: Connection) -> int:
    return int(await (await driver_of(connection)).fetchval("SELECT count(*) FROM quarantine"))


class Quarantined(NamedTuple):
    recorded_ms: int
    partition: int
    offset: int
    subject: str | None
    cause: str


async def latest_quarantined(connection: Connection, limit: int) -> list[Quarantined]:
    """Newest first."""
    driver, found = await driver_of(connection), []
    query = "SELECT sequence, cause FROM quarantine WHERE partition = $1 ORDER BY 1 DESC LIMIT $2"
    for partition in await positions(driver):
        causes = {row[0]: row[1] for row in await driver.fetch(query, partition, limit)}
        for some in batched(causes, _EVENTS_AT_ONCE, strict=False):
            found += [
                Quarantined(
                    row.recorded_ms, partition, row.offset, row.subject, causes[row.sequence]
                )
                for row in await events_at(driver, partition, some)
            ]
    return sorted(found, key=lambda each: (-each.recorded_ms, each.partition, -each.offset))[:limit]
