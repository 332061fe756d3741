"""What an expiry adds to the opening before the totals: edges, gaps and signed events."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import batched
from typing import IO

from queueledger.billing.pricing import load_prices
from queueledger.billing.statements import closes
from queueledger.domain.accounting.facts import CloseFact, StatementFact
from queueledger.domain.instants import HOUR, Instant, moment_of, zone_named
from queueledger.opening.format import (
    EdgesLine,
    KeptEventLine,
    Line,
    OldGapLine,
    append_lines,
    read_lines,
)
from queueledger.snapshots.content import snapshot_since
from queueledger.snapshots.format import EventLine
from queueledger.store.capacity_queries import capacity_since
from queueledger.store.completeness import watermarks
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import cut_of
from queueledger.store.expiry import detail_since, log_start
from queueledger.store.opening_rows import gaps_until
from queueledger.store.queue_parent_history import load_parents
from queueledger.store.recording_start import recording_since
from queueledger.store.subject_events import Selection, selected_events
from queueledger.store.usage_queries import first_start

_EDGES_A_LINE = 10_000


async def extend_opening(
    connection: Connection, close: CloseFact, zone: str, file: IO[bytes]
) -> None:
    """`file` has the present opening, if there is one. `zone` is the service's."""
    noted = await asyncio.to_thread(_gaps_in, file)
    gaps = await gaps_until(await driver_of(connection), snapshot_since(close))
    lines: list[Line] = [OldGapLine(*gap) for gap in sorted(gaps - noted)]
    edges = sorted(await _edges(connection, close, zone))
    lines += (EdgesLine(list(part)) for part in batched(edges, _EDGES_A_LINE, strict=False))
    await asyncio.to_thread(append_lines, file, lines)
    async for events in _signed_events(connection, close):
        await asyncio.to_thread(append_lines, file, events)


def _gaps_in(file: IO[bytes]) -> set[tuple[str, str, Instant, Instant]]:
    gaps = (line for line in read_lines(file) if type(line) is OldGapLine)
    return {(gap.cluster, gap.kind, gap.start, gap.end) for gap in gaps}


async def _edges(connection: Connection, close: CloseFact, zone: str) -> set[Instant]:
    """Where the queries of a close, a Budget or `shares` divide the time that is expiring.

    Time that has expired before can get no more of them.
    """
    after, first = await detail_since(connection), await first_start(connection) or close.start
    found = await closes(connection)
    edges = {first, *(at for each in found for at in (each.start, each.end))}
    edges |= (await load_prices(connection)).changes(0, close.end)
    edges.update((await capacity_since(connection)).values())
    for cluster, mark in (await watermarks(connection)).items():
        edges.add(await recording_since(connection, [cluster]) or 0)
        edges.update(filter(None, (mark.first, mark.through if mark.retired else None)))
        for parents in (await load_parents(connection, cluster)).values():
            edges.update(at for at, _ in parents)
    # From a year before the first usage, since a Budget's period may begin there.
    begin = after or max(first - 366 * 24 * HOUR, 0)
    for name in {zone, *(each.zone for each in found)}:
        edges.update(await asyncio.to_thread(list, _local_hours(begin, close.end, name)))
    return {at for at in edges if after <= at <= close.end and at % HOUR}


def _local_hours(start: Instant, end: Instant, zone_name: str) -> Iterator[Instant]:
    zone = zone_named(zone_name)
    for hour in range(start - start % HOUR, end + HOUR, HOUR):
        local = moment_of(hour).astimezone(zone)
        yield hour + -(local.minute * 60 + local.second) % HOUR


async def _signed_events(connection: Connection, close: CloseFact) -> AsyncIterator[list[Line]]:
    driver = await driver_of(connection)
    after = cut_of(await log_start(driver))
    through = {point.partition: point.sequence for point in close.cut}
    for kind in (StatementFact.kind, CloseFact.kind):
        async for page in selected_events(driver, Selection.under(kind), after, through):
            yield [
                KeptEventLine(
                    row.partition,
                    EventLine(row.sequence, row.recorded_ms, row.chain.hex(), row.payload.decode()),
                )
                for row in page
            ]
