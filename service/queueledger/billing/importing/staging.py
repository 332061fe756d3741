"""A file's rows in a temporary table, where any number can be compared in bounded memory.

The table, and the lock that lets one import write at a time, end with the connection.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

import msgspec

from queueledger.billing.importing.rows import Row
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.accounting.rollups import Tier
from queueledger.store.database import Database, Driver

_STATEMENT_SECONDS = 3600

_CREATE = """
CREATE TEMPORARY TABLE arrived (
    line int8, uid text COLLATE "C", namespace text COLLATE "C", name text COLLATE "C",
    start_at int8, end_at int8, tenant text, fact text COLLATE "C"
)
"""

_KNOWN = f"""
SELECT 'resource', resource FROM rollups WHERE tier = {Tier.YEAR}
UNION SELECT 'tenant', tenant FROM accounts
UNION SELECT 'node_class', node_class FROM accounts
"""

_encode = msgspec.json.Encoder().encode
decode_fact = msgspec.json.Decoder(ImportFact).decode


class Staging:
    """Rows come into `arrived`. `staged` then has one of each, and loses those in the ledger."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @classmethod
    @asynccontextmanager
    async def open(cls, database: Database) -> AsyncIterator[Self]:
        driver = await database.connect()
        try:
            await driver.execute(_CREATE)
            yield cls(driver)
        finally:
            driver.terminate()

    async def fetch(self, statement: str, *arguments: object) -> list[Any]:
        return await self._driver.fetch(statement, *arguments, timeout=_STATEMENT_SECONDS)

    async def spellings(self) -> dict[str, set[str]]:
        """The ledger's resources, tenants and node classes."""
        known: dict[str, set[str]] = {}
        for column, value in await self.fetch(_KNOWN):
            known.setdefault(column, set()).add(value)
        return known

    async def add(self, rows: Sequence[Row]) -> None:
        records = [
            (
                *(row.line, row.uid, row.namespace, row.name),
                *(row.fact.start, row.fact.end, row.fact.tenant, _encode(row.fact).decode()),
            )
            for row in rows
        ]
        await self._driver.copy_records_to_table("arrived", records=records)

    async def drop_repeats(self) -> int:
        """Keep the first of equal rows; return how many are left."""
        await self.fetch(
            "CREATE TEMPORARY TABLE staged AS SELECT * FROM (SELECT DISTINCT ON (uid, fact) *"
            " FROM arrived ORDER BY uid, fact, line) AS firsts ORDER BY line"
        )
        for statement in ("DROP TABLE arrived", "CREATE INDEX ON staged (line)", "ANALYZE staged"):
            await self.fetch(statement)
        return await self.count()

    async def count(self) -> int:
        [(count,)] = await self.fetch("SELECT count(*) FROM staged")
        return int(count)

    async def lock(self, cluster: str) -> None:
        """Wait for other imports, whose rows this one must be compared with."""
        await self.fetch("SELECT pg_advisory_lock(hashtextextended($1, 0))", f"import {cluster}")

    async def batches(self, size: int) -> AsyncIterator[list[Row]]:
        query = "SELECT line, namespace, name, fact FROM staged WHERE line > $1 ORDER BY 1 LIMIT $2"
        last = 0
        while found := await self.fetch(query, last, size):
            yield [Row(line, space, name, decode_fact(fact)) for line, space, name, fact in found]
            last = found[-1][0]

    async def next_offsets(self) -> dict[int, int]:
        return dict(await self.fetch("SELECT partition, next_offset FROM partitions"))
