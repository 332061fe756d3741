"""The imports that a ledger holds, read from their rows' records."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.accounting.records import Record, decode_record
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import NANO, Resources
from queueledger.store.database import Driver
from queueledger.store.import_staging import STATEMENT_SECONDS
from queueledger.store.record_queries import namespaces_with
from queueledger.store.result_size import expect_large

_ROWS = f"""
SELECT uid, cluster, stored, coalesce(fact ->> 'importId', '') AS import_id,
    coalesce(fact ->> 'author', '') AS author, (stored -> 'created')::int8 AS created,
    (fact -> 'start')::int8 AS start_at, (fact -> 'end')::int8 AS end_at,
    fact -> 'resources' AS resources, NOT fact ? 'voidedBy' AS is_live
FROM records,
    LATERAL (SELECT convert_from(record, 'UTF8')::jsonb OFFSET 0) AS whole (stored),
    LATERAL (SELECT stored -> 'fact' OFFSET 0) AS part (fact)
WHERE namespace = ANY ($1::text[]) AND kind = '{ImportFact.kind}'
"""

# A row counts once, at its first resource.
_GROUPS = f"""
SELECT cluster, import_id, author, CASE WHEN import_id = '' THEN created END AS second, key,
    min(created), min(start_at), max(end_at),
    count(*) FILTER (WHERE number = 1), count(*) FILTER (WHERE number = 1 AND is_live),
    sum(value::numeric * (end_at - start_at))
FROM ({_ROWS}) AS rows, jsonb_each_text(resources) WITH ORDINALITY AS held (key, value, number)
WHERE value ~ '^[0-9]+(\\.[0-9]+)?$'
GROUP BY 1, 2, 3, 4, 5
"""

_SELECT_LIVE = f"""
CREATE TEMPORARY TABLE selected AS SELECT uid, cluster,
    ARRAY(SELECT jsonb_path_query(stored, 'strict $.holdings[*][0][1]', silent => true) #>> '{{}}')
        AS tenants
FROM ({_ROWS}) AS rows
WHERE is_live AND cluster = $2 AND import_id = $3
    AND ($3 <> '' OR author = $4 AND created BETWEEN $5 AND $6)
"""

_PAGE = """
SELECT record FROM (SELECT * FROM selected WHERE uid > $1 ORDER BY uid LIMIT $2) AS page
JOIN records USING (uid, cluster) ORDER BY uid
"""


class RowSource(NamedTuple):
    """What the rows of one import share. Without an id, they were written in these seconds."""

    cluster: str
    import_id: str
    author: str
    first: Instant
    last: Instant


@dataclass
class RowGroup:
    source: RowSource
    start: Instant
    end: Instant
    rows: int = 0
    live_rows: int = 0
    usage: Resources = field(default_factory=dict)


async def lock_imports(driver: Driver) -> None:
    """Wait for other imports and voids. The lock ends with the connection."""
    await driver.execute(
        "SELECT pg_advisory_lock(hashtextextended('imports', 0))", timeout=STATEMENT_SECONDS
    )


async def row_groups(driver: Driver) -> list[RowGroup]:
    """One for each import id and, for rows without one, each author and second."""
    if not (namespaces := await namespaces_with(driver, ImportFact.kind)):
        return []
    await expect_large()
    groups: dict[tuple[object, ...], RowGroup] = {}
    for row in await driver.fetch(_GROUPS, namespaces, timeout=STATEMENT_SECONDS):
        cluster, import_id, author, _, resource, created, start, end, rows, live, usage = row
        source = RowSource(cluster, import_id, author, created, created)
        group = groups.setdefault(tuple(row)[:4], RowGroup(source, start, end))
        group.source = min(group.source, source)
        group.start, group.end = min(group.start, start), max(group.end, end)
        group.rows, group.live_rows = group.rows + rows, group.live_rows + live
        group.usage[resource] = int(Fraction(usage) * NANO)
    return list(groups.values())


async def select_live_rows(driver: Driver, source: RowSource) -> list[str]:
    """Note the rows for `selected_rows`, until the connection ends. Returns who pays for them."""
    namespaces = await namespaces_with(driver, ImportFact.kind)
    await driver.execute(_SELECT_LIVE, namespaces, *source, timeout=STATEMENT_SECONDS)
    await driver.execute("CREATE INDEX ON selected (uid)", timeout=STATEMENT_SECONDS)
    query = "SELECT DISTINCT unnest(tenants) FROM selected ORDER BY 1"
    return [row[0] for row in await driver.fetch(query, timeout=STATEMENT_SECONDS)]


async def selected_rows(driver: Driver, size: int) -> AsyncIterator[list[Record]]:
    last = ""
    while page := [decode_record(row[0]) for row in await driver.fetch(_PAGE, last, size)]:
        yield page
        last = page[-1].uid
