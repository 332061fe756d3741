"""One hash of everything that is derived from the log.

Two ledgers that have folded the same events have the same digest. So it leaves out what depends
on how they came in: ids, offsets, the order of rows and keys, which records are packed,
and rollups that are zero.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import asyncpg

from queueledger.store.database import LONG_SECONDS, Connection, driver_of
from queueledger.store.record_blocks import UnreadableRowError
from queueledger.store.record_digest import records_digest
from queueledger.store.rollup_rows import by_resource
from queueledger.store.tables import ACCOUNT_FIELDS

_ACCOUNT = ", ".join(f"accounts.{name}" for name in ACCOUNT_FIELDS)
# A left join, so that a row whose account is gone still counts.
_WITH_ACCOUNT = "LEFT JOIN {schema}accounts AS accounts ON accounts.id = account"

_ROWS = {
    "holdings": (
        "holder, name, start_at, end_at, span, job, resources, labels, workload, quota_offset,"
        f" holder_hash, evicted, {_ACCOUNT}",
        _WITH_ACCOUNT + " LEFT JOIN {schema}resource_sets ON resource_sets.id = resource_set"
        " LEFT JOIN {schema}label_sets ON label_sets.id = label_set",
    ),
    "rollups": (
        f"tier, bucket, resource, sum(step), sum(moment), {_ACCOUNT}",
        # Summed, because the ledger at an earlier cut has a second row for the difference.
        f"{_WITH_ACCOUNT} GROUP BY tier, bucket, account, resource, {_ACCOUNT}"
        " HAVING sum(step) <> 0 OR sum(moment) <> 0",
    ),
    "marks": ("partition, cluster, epoch, first, through, retired", ""),
    "gaps": ("cluster, kind, start_at, end_at", ""),
    "landmarks": ("partition, sequence, landmark", ""),
    "quarantine": ("partition, sequence, cause", ""),
}
DIGESTED = ("records", *_ROWS)
"""`records` stands for `record_blocks` too."""


def rows_query(table: str, schema: str = "") -> str:
    """Selects each row that counts as a `line` of text, and its `holder` if it has one."""
    columns, rest = _ROWS[table]
    prefix = schema and f"{schema}."
    rows = by_resource(prefix + table) if table == "rollups" else f"{prefix}{table} AS {table}"
    source = f"{rows} {rest.format(schema=prefix)}"
    holder = "holder" if table == "holdings" else "NULL::text"
    return f"SELECT ROW({columns})::text AS line, {holder} AS holder FROM {source}"


async def table_digests(connection: Connection) -> dict[str, str]:
    return {table: await table_digest(connection, table) for table in DIGESTED}


async def table_digest(connection: Connection, table: str) -> str:
    """The server sorts and hashes the rows, in 4,096 groups, so none of them comes here."""
    driver = await driver_of(connection)
    if table == "records":
        return await records_digest(driver)
    query = f"""
        SELECT sha256(coalesce(string_agg(part, '' ORDER BY number), '')) FROM (
            SELECT get_byte(hash, 0) * 16 + get_byte(hash, 1) / 16 AS number,
                sha256(string_agg(hash, '' ORDER BY hash)) AS part
            FROM (
                SELECT sha256(convert_to(line, 'UTF8')) AS hash
                FROM ({rows_query(table)}) AS lines OFFSET 0
            ) AS hashes GROUP BY 1
        ) AS parts
    """
    with reading_rows(table):
        return bytes(await driver.fetchval(query, timeout=LONG_SECONDS)).hex()


@contextmanager
def reading_rows(table: str) -> Iterator[None]:
    try:
        yield
    except asyncpg.DataError as error:
        raise UnreadableRowError(table, error.args[0]) from error


def combined(digests: dict[str, str]) -> str:
    return sha256("".join(f"{name} {digests[name]}\n" for name in DIGESTED).encode()).hexdigest()


async def ledger_digest(connection: Connection) -> str:
    """`connection` should be a snapshot, so that the digest is that of one cut."""
    return combined(await table_digests(connection))
