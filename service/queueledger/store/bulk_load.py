"""Filling a scratch database quickly. It need not survive a crash."""

from sqlalchemy import TextClause, text
from sqlalchemy.schema import CreateIndex, DropIndex, ExecutableDDLElement

from queueledger.store.database import LONG_SECONDS, Database
from queueledger.store.tables import event_blocks, events, metadata

_INDEXES = (*events.indexes, *event_blocks.indexes)


async def begin_bulk_load(database: Database) -> None:
    """Folding looks up no event, so the event table's indexes can wait until the end."""
    unlogged = (text(f"ALTER TABLE {table} SET UNLOGGED") for table in metadata.tables)
    await _execute(database, *unlogged, *map(DropIndex, _INDEXES))


async def finish_bulk_load(database: Database) -> None:
    await _execute(database, *(CreateIndex(index) for index in _INDEXES), text("ANALYZE"))


async def _execute(database: Database, *statements: TextClause | ExecutableDDLElement) -> None:
    async with database.writing() as driver:
        for statement in statements:
            sql = str(statement.compile(database.engine.sync_engine))
            await driver.execute(sql, timeout=LONG_SECONDS)
