"""An import's rows in a temporary table, where any number can be compared in bounded memory.

The table, and the lock that lets one import write at a time, end with the connection.
"""

import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

import msgspec

from queueledger.domain.accounting.facts import ImportFact, NamespaceFact
from queueledger.domain.accounting.holdings import NO_JOB, Basis, Origin
from queueledger.domain.accounting.records import Record, decode_record
from queueledger.domain.accounting.rollups import Tier
from queueledger.domain.instants import Instant
from queueledger.store.completeness import ReportedGap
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

# A row that names no tenant agrees with any; one that names it must name who was billed, which
# is the tenant of the account of the record's first holding.
_DROP_PRESENT = """
DELETE FROM staged USING records
WHERE records.uid = staged.uid AND records.cluster = $1 AND (
    SELECT (old -> 'fact') - 'author' - 'tenant' = staged.fact::jsonb - 'tenant'
        AND staged.tenant IN ('', old #>> '{holdings,0,0,1}')
    FROM (SELECT convert_from(record, 'UTF8')::jsonb OFFSET 0) AS stored (old)
)
"""

_CHANGED = """
SELECT line, name, fact, record FROM staged JOIN records USING (uid)
WHERE cluster = $1 ORDER BY line LIMIT $2
"""

# In order of start, a row overlaps another of its name if it begins before any earlier one ends,
# or the next begins before it ends. `reach` carries along who it is that ends last.
_OVERLAPS = f"""
WITH held AS (
    SELECT namespace, name, job, start_at, end_at, origin = '{Origin.IMPORTED}' AS imported
    FROM accounts JOIN holdings ON account = id
    WHERE cluster = $1 AND basis = '{Basis.ALLOCATED}'
        AND namespace IN (SELECT namespace FROM staged)
        AND start_at < (SELECT max(end_at) FROM staged)
        AND end_at > (SELECT min(start_at) FROM staged)
), spans AS (
    SELECT line AS source, namespace, lower(name) AS key, name, start_at, end_at FROM staged
    UNION ALL
    SELECT -imported::int, namespace, lower(alias), NULL, start_at, end_at
    FROM held, LATERAL (
        SELECT name UNION SELECT job WHERE job <> '{NO_JOB}'
        -- A pod that has outlived its PodGroup: <job>-<index> or <job>-<task>-<index>.
        UNION SELECT regexp_replace(name, '(-[^-]+){{' || parts || '}}$', '')
        FROM generate_series(1, 2) AS parts WHERE job = '{NO_JOB}' AND NOT imported
    ) AS aliases (alias)
), swept AS (
    SELECT source, name, start_at, end_at,
        max(ARRAY[end_at, start_at, source])
            OVER (sweep ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reach,
        lead(ARRAY[end_at, start_at, source]) OVER sweep AS next
    FROM spans WINDOW sweep AS (PARTITION BY namespace, key ORDER BY start_at, source)
)
SELECT source, name, CASE WHEN reach[1] > start_at THEN reach ELSE next END FROM swept
WHERE source > 0 AND (reach[1] > start_at OR next[2] < end_at AND next[3] <= 0)
ORDER BY source LIMIT $2
"""

_RECORDED = f"""
SELECT line, namespace FROM staged
WHERE end_at > $2 AND namespace IN (
    SELECT namespace FROM accounts
    WHERE cluster = $1 AND basis = '{Basis.ALLOCATED}' AND origin <> '{Origin.IMPORTED}'
) AND NOT EXISTS (
    SELECT FROM unnest($3::int8[], $4::int8[]) AS gap (first, last)
    WHERE start_at >= first AND end_at <= last
)
ORDER BY line LIMIT $5
"""

_NAMESAKES = f"""
SELECT line, record
FROM (SELECT namespace, min(line) AS line FROM staged WHERE tenant = '' GROUP BY 1) AS unnamed
JOIN records USING (namespace) WHERE cluster = $1 AND kind = '{NamespaceFact.kind}'
"""

_encode = msgspec.json.Encoder().encode
_decode_fact = msgspec.json.Decoder(ImportFact).decode


class Row(NamedTuple):
    line: int
    namespace: str
    name: str
    fact: ImportFact

    @property
    def uid(self) -> str:
        """As in Kubernetes, a name is one holder at a time. It is stored, so it cannot change."""
        identity = f"{self.namespace}/{self.fact.start}/{self.name}".encode().lower()
        return f"import-{hashlib.sha256(identity).hexdigest()[:32]}"


class Staging:
    """Rows come into `arrived`. `staged` then has one of each, and loses those in the ledger."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @classmethod
    @asynccontextmanager
    async def open(cls, database: Database) -> AsyncIterator[Self]:
        async with database.session() as driver:
            await driver.execute(_CREATE)
            yield cls(driver)

    async def _fetch(self, statement: str, *arguments: object) -> list[Any]:
        return await self._driver.fetch(statement, *arguments, timeout=_STATEMENT_SECONDS)

    async def spellings(self) -> dict[str, set[str]]:
        """The ledger's resources, tenants and node classes."""
        known: dict[str, set[str]] = {}
        for column, value in await self._fetch(_KNOWN):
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
        await self._fetch(
            "CREATE TEMPORARY TABLE staged AS SELECT * FROM (SELECT DISTINCT ON (uid, fact) *"
            " FROM arrived ORDER BY uid, fact, line) AS firsts ORDER BY line"
        )
        for statement in ("DROP TABLE arrived", "CREATE INDEX ON staged (line)", "ANALYZE staged"):
            await self._fetch(statement)
        return await self.count()

    async def count(self) -> int:
        [(count,)] = await self._fetch("SELECT count(*) FROM staged")
        return int(count)

    async def lock(self, cluster: str) -> None:
        """Wait for other imports, whose rows this one must be compared with."""
        await self._fetch("SELECT pg_advisory_lock(hashtextextended($1, 0))", f"import {cluster}")

    async def drop_present(self, cluster: str) -> None:
        """Remove the rows that the ledger already has."""
        await self._fetch(_DROP_PRESENT, cluster)

    async def changed(self, cluster: str, limit: int) -> list[tuple[int, str, ImportFact, Record]]:
        """Line, name and fact of each row that was imported with other values, and its record."""
        rows = await self._fetch(_CHANGED, cluster, limit)
        return [(at, name, _decode_fact(new), decode_record(old)) for at, name, new, old in rows]

    async def overlaps(self, cluster: str, limit: int) -> list[tuple[int, str, list[int]]]:
        """Line and name of each row that overlaps a namesake, and that one's end, start and line.

        The namesake's line is -1 for an earlier import, and 0 for what the collector recorded.
        """
        return await self._fetch(_OVERLAPS, cluster, limit)

    async def already_recorded(
        self, cluster: str, since: Instant, gaps: Sequence[ReportedGap], limit: int
    ) -> list[tuple[int, str]]:
        """Line and namespace of each row that ends after recording began, and not within a gap."""
        edges = [gap.start for gap in gaps], [gap.end for gap in gaps]
        return await self._fetch(_RECORDED, cluster, since, *edges, limit)

    async def namespaces_without_tenant(self, cluster: str) -> list[tuple[int, Record]]:
        """For each namespace's first row that names no tenant, every Namespace of that name."""
        return [(at, decode_record(each)) for at, each in await self._fetch(_NAMESAKES, cluster)]

    async def batches(self, size: int) -> AsyncIterator[list[Row]]:
        query = "SELECT line, namespace, name, fact FROM staged WHERE line > $1 ORDER BY 1 LIMIT $2"
        last = 0
        while found := await self._fetch(query, last, size):
            yield [Row(line, space, name, _decode_fact(fact)) for line, space, name, fact in found]
            last = found[-1][0]

    async def next_offsets(self) -> dict[int, int]:
        return dict(await self._fetch("SELECT partition, next_offset FROM partitions"))
