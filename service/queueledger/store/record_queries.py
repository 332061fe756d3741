"""Reading the records of a kind that has few objects."""

from collections.abc import AsyncIterator, Sequence

from sqlalchemy import exists, select

from queueledger.domain.accounting.records import Record, decode_record
from queueledger.store.database import Connection, Driver, driver_of
from queueledger.store.record_blocks import PACKED_KINDS
from queueledger.store.result_size import expect
from queueledger.store.tables import IS_LIVE, among, records

# Every answer reads several kinds, and building a statement takes longer than running it.
_OF_KIND = f"""
SELECT record FROM records
WHERE kind = $1 AND namespace = ANY ($2::text[]) AND ($3::text[] IS NULL OR link = ANY ($3))
    AND (NOT $4 OR {IS_LIVE}) AND ($5::text IS NULL OR link >= $5 AND link < $5 || chr(1114111))
"""
# Without parameters, PostgreSQL keeps its plan. A kind is a constant of the code, never an input.
_ALL_OF_KIND = "SELECT record FROM records WHERE namespace = '' AND kind = '{}'"


async def records_of(
    connection: Connection,
    kind: str,
    *,
    namespaces: Sequence[str] = ("",),
    names: Sequence[str] | None = None,
    prefix: str = "",
    alive: bool = False,
) -> list[Record]:
    """Oldest first, with the deleted ones unless `alive`. By default the cluster-scoped ones.

    It reads no blocks, so of `PACKED_KINDS` it gives only those that are `alive`.
    """
    assert alive or kind not in PACKED_KINDS
    arguments = kind, list(namespaces), names and list(names), alive, prefix or None
    driver = await driver_of(connection)
    if arguments == (kind, [""], None, False, None):
        rows = await driver.fetch(_ALL_OF_KIND.format(kind))
    else:
        rows = await driver.fetch(_OF_KIND, *arguments)
    encoded = [row[0] for row in rows]
    await expect(size=sum(map(len, encoded)))
    found = map(decode_record, encoded)
    return sorted(found, key=lambda record: (record.created, record.until, record.key))


async def any_alive(connection: Connection, cluster: str, kind: str) -> bool:
    found = exists().where(records.c.kind == kind, records.c.cluster == cluster, IS_LIVE)
    return bool(await connection.scalar(select(found)))


async def records_under(
    connection: Connection, kind: str, prefix: str, names: Sequence[str] | None = None
) -> AsyncIterator[Record]:
    """The cluster-scoped records whose names begin with `prefix`, in no order, a few at a time."""
    query = select(records.c.record).where(
        records.c.namespace == "",
        records.c.kind == kind,
        records.c.link >= prefix,
        records.c.link < f"{prefix}\U0010ffff",
    )
    if names is not None:
        query = query.where(among(records.c.link, names))
    async for encoded in await connection.stream_scalars(query.execution_options(yield_per=20)):
        yield decode_record(encoded)


async def namespaces_with(driver: Driver, kind: str) -> list[str]:
    """Those in which there has ever been an object of this kind, if that is never packed."""
    rows = await driver.fetch(
        """
        WITH RECURSIVE names (name) AS (
            (SELECT namespace FROM records ORDER BY 1 LIMIT 1)
            UNION ALL
            SELECT (SELECT namespace FROM records WHERE namespace > name ORDER BY 1 LIMIT 1)
            FROM names WHERE name IS NOT NULL
        )
        SELECT name FROM names
        WHERE EXISTS (SELECT FROM records WHERE namespace = name AND kind = $1 OFFSET 0)
        """,
        kind,
    )
    return [row[0] for row in rows]
