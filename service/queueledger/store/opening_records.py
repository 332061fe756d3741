"""The records as they were at the cut where the log begins, found by subject.

An object that is older than the log is replayed from there.
"""

from collections.abc import AsyncIterator, Collection, Iterable
from compression import zstd

import msgspec

from queueledger.domain.accounting.events import subject_of
from queueledger.domain.accounting.records import Record, RecordKey, decode_record, encode_record
from queueledger.store.database import LONG_SECONDS, Driver
from queueledger.store.event_blocks import keys_of
from queueledger.store.subject_events import Selection

_DIFFERS = """
SELECT EXISTS (
    SELECT FROM (
        SELECT partition, subject_keys, records, 1 FROM opening_records
        UNION ALL SELECT partition, subject_keys, records, -1 FROM {schema}.opening_records
    ) AS either (partition, subject_keys, records, side)
    GROUP BY partition, subject_keys, sha256(records) HAVING sum(side) <> 0
)
"""


async def save(driver: Driver, partition: int, records: Iterable[Record]) -> None:
    """Without their holdings, as a replay has them."""
    if own := [msgspec.structs.replace(record, holdings=[]) for record in records]:
        await driver.execute(
            "INSERT INTO opening_records (partition, subject_keys, records) VALUES ($1, $2, $3)",
            *(partition, keys_of(list(map(subject_of, own)))),
            zstd.compress(b"\n".join(map(encode_record, own))),
        )


async def selected_records(
    driver: Driver, selection: Selection
) -> AsyncIterator[tuple[int, list[Record]]]:
    """In batches, each with its partition."""
    # Not `&&`, which would compare each of a row's keys with each of thousands.
    query = (
        "SELECT id FROM opening_records WHERE EXISTS (SELECT FROM unnest(subject_keys) AS key"
        " WHERE (key IN (SELECT unnest($1::int4[]))) IS TRUE) ORDER BY id"
    )
    for (id,) in await driver.fetch(query, list(selection.keys)):
        query = "SELECT partition, records FROM opening_records WHERE id = $1"
        [(partition, packed)] = await driver.fetch(query, id)
        records = map(decode_record, zstd.decompress(packed).split(b"\n"))
        yield partition, [record for record in records if selection.includes(subject_of(record))]


async def records_about(driver: Driver, subjects: Collection[str]) -> dict[RecordKey, Record]:
    found = selected_records(driver, Selection.of(subjects))
    return {record.key: record async for _, batch in found for record in batch}


async def differs_from(driver: Driver, schema: str) -> bool:
    return bool(await driver.fetchval(_DIFFERS.format(schema=schema), timeout=LONG_SECONDS))
