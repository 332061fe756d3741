"""The opening in the database."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from queueledger.domain.instants import Instant
from queueledger.opening.format import EdgesLine, Line, Opening
from queueledger.snapshots.parts import parts_of, scratch_file
from queueledger.store import opening_rows
from queueledger.store.database import Connection, Database, driver_of


@asynccontextmanager
async def stored_opening(connection: Connection) -> AsyncIterator[Opening | None]:
    """None if nothing has expired. Raises `IntegrityError`. Reading it needs no `connection`."""
    driver = await driver_of(connection)
    if (row := await opening_rows.load_row(driver)) is None:
        yield None
        return
    with scratch_file() as file:
        async for part in opening_rows.load_parts(driver):
            file.write(part)
        yield await asyncio.to_thread(Opening, row.event, file)


async def save_opening(database: Database, opening: Opening) -> None:
    """Into empty tables."""
    edges = await asyncio.to_thread(edges_of, opening.lines())
    async with database.writing() as driver:
        row = opening_rows.OpeningRow(opening.expiry.end, opening.event, edges)
        await opening_rows.save(driver, row, parts_of(opening.file))


def edges_of(lines: Iterable[Line]) -> list[Instant]:
    return sorted({at for line in lines if type(line) is EdgesLine for at in line.times})
