"""Moving the records of removed objects from their rows into blocks, and back."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection

from queueledger.domain.accounting.records import RecordKey, decode_record
from queueledger.domain.instants import FOREVER, HOUR, Instant
from queueledger.store.database import Database, Driver
from queueledger.store.packed_records import blocks_holding, blocks_of_partition, read_blocks
from queueledger.store.record_blocks import (
    BLOCK_BYTES,
    BLOCK_COLUMNS,
    BLOCK_RECORDS,
    PACKED_KINDS,
    Packed,
    decode_block,
    decoding,
    encode_blocks,
    outlined,
)
from queueledger.store.record_rows import restore_rows, row_of
from queueledger.store.tables import IS_FINISHED

REST_SECONDS = HOUR
"""How long a record stays a row after its removal, since the next events may still need it."""
STEP_RECORDS = 8 * BLOCK_RECORDS
STEP_BYTES = 4 * 2**20
"""What one step takes from rows. It takes at most as much again from small blocks."""
_LATEST_BLOCKS = 16
"""Of a namespace. Its small ones are among them, since each is twice the size of the next."""

_LOCK_NEXT = f"""
SELECT partition FROM partitions WHERE EXISTS (
    SELECT FROM records
    WHERE {IS_FINISHED} AND records.partition = partitions.partition AND until < $1 OFFSET 0
) ORDER BY partition LIMIT 1 FOR UPDATE
"""
# A record's length is in its header, so what is over the limit is never read.
_TAKE_ROWS = f"""
DELETE FROM records WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM (
        SELECT ctid, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS earlier FROM (
            SELECT ctid, length(record) AS size FROM records
            WHERE {IS_FINISHED} AND partition = $1 AND until < $2
            ORDER BY namespace, until LIMIT $3
        ) AS firsts
    ) AS sized WHERE earlier < $4
)) RETURNING record
"""
_SMALL = f"""
SELECT wanted.namespace, id, record_count, record_bytes
FROM unnest($2::text[]) AS wanted (namespace), LATERAL (
    SELECT id, partition, record_count, record_bytes FROM record_blocks
    WHERE namespace = wanted.namespace ORDER BY last_seen DESC LIMIT {_LATEST_BLOCKS}
) AS latest
WHERE partition = $1 AND record_count < {BLOCK_RECORDS} AND record_bytes < {BLOCK_BYTES // 2}
ORDER BY record_count, id
"""
_TAKE_BLOCKS = "DELETE FROM record_blocks WHERE id = ANY ($1::int8[]) RETURNING data"
_ROWS = """
SELECT record FROM records
WHERE partition = $1 AND (until >= $2 OR kind = ANY ($3::text[])) AND kind <> ALL ($4::text[])
"""


async def pack_finished(database: Database, before: Instant) -> int:
    """Pack some of the records that were removed before that instant. Returns how many.

    It is one short transaction, and returns 0 when none is left.
    """
    async with database.writing() as driver:
        partition = await driver.fetchval(_LOCK_NEXT, before)
        if partition is None:
            return 0
        if packed := await _pack(driver, partition, before):
            return packed
    # Another process took them while this one waited for the lock.
    return await pack_finished(database, before)


async def pack_behind(driver: Driver, partition: int) -> None:
    """For the only writer of a ledger that is being folded again, between batches.

    It goes by the log's own time.
    """
    latest = await driver.fetchval(
        f"SELECT max(until) FROM records WHERE {IS_FINISHED} AND partition = $1", partition
    )
    while latest is not None and await _pack(driver, partition, latest - REST_SECONDS):
        pass


async def _pack(driver: Driver, partition: int, before: Instant) -> int:
    rows = await driver.fetch(_TAKE_ROWS, partition, before, STEP_RECORDS, STEP_BYTES)
    if not rows:
        return 0
    namespaces: dict[str, list[Packed]] = defaultdict(list)
    with decoding("records"):
        for each in outlined(row[0] for row in rows):
            namespaces[each[0].namespace].append(each)
    counts = {namespace: len(records) for namespace, records in namespaces.items()}
    small = await driver.fetch(_TAKE_BLOCKS, await _to_merge(driver, partition, counts))

    def encode() -> list[tuple[object, ...]]:
        for (data,) in small:
            records = decode_block(data)
            namespaces[records[0][0].namespace] += records
        return [row for each in namespaces.values() for row in encode_blocks(partition, each)]

    blocks = await asyncio.to_thread(encode)
    await driver.copy_records_to_table("record_blocks", records=blocks, columns=BLOCK_COLUMNS)
    return len(rows)


async def _to_merge(driver: Driver, partition: int, counts: dict[str, int]) -> list[int]:
    """The small blocks to pack again with so many new records of each namespace.

    A block waits for half as many as it has, so a record is packed again only a few times.
    """
    chosen, room = [], STEP_BYTES
    for namespace, id, count, size in await driver.fetch(_SMALL, partition, list(counts)):
        if count <= 2 * counts[namespace] and size <= room:
            chosen.append(id)
            counts[namespace] += count
            room -= size
    return chosen


async def unpack(driver: Driver, keys: Collection[RecordKey]) -> None:
    """These records have just been given rows, so dissolve any block that has them too.

    Its other records go back to rows, since what changes one record often changes its neighbours.
    """
    saved = set(keys)
    async for block in read_blocks(driver, await blocks_holding(driver, saved)):
        if any(outline.key in saved for outline, _ in block.records):
            rows = [row_of(block.partition, decode_record(each), each) for _, each in block.records]
            await restore_rows(driver, rows)
            await driver.execute("DELETE FROM record_blocks WHERE id = $1", block.id)


async def all_records(
    driver: Driver,
    partition: int,
    since: Instant,
    whole: Collection[str] = (),
    omitted: Collection[str] = (),
    created_by: Instant = FOREVER,
) -> AsyncIterator[list[bytes]]:
    """The encoded records with `until >= since`, packed or not, in batches and in no order.

    It adds all those of the `whole` kinds, and leaves out the `omitted` kinds. It may leave out
    those that were created after `created_by`. `driver` must be in a snapshot, or hold the
    partition's lock.
    """
    assert {*whole, *omitted}.isdisjoint(PACKED_KINDS)
    batch: list[bytes] = []
    size = 0
    async for (encoded,) in driver.cursor(
        _ROWS, partition, since, list(whole), list(omitted), prefetch=100
    ):
        batch.append(encoded)
        if (size := size + len(encoded)) >= BLOCK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
    ids = await blocks_of_partition(driver, partition, since, created_by)
    async for block in read_blocks(driver, ids):
        if found := [encoded for outline, encoded in block.records if outline.until >= since]:
            yield found
