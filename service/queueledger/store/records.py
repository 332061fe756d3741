"""Reading and writing the fold's state."""

from collections.abc import Collection, Container, Iterable, Sequence

from queueledger.domain.accounting.events import Gap, Listing
from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.fold import PartitionWatermark
from queueledger.domain.accounting.records import (
    Record,
    RecordKey,
    RecordSelector,
    decode_record,
    encode_record,
)
from queueledger.store.database import Driver
from queueledger.store.tables import IS_LIVE

# OFFSET 0 keeps each lookup a probe of the intended index, whatever the statistics say.
_SELECTED = """
SELECT found.*
FROM unnest($2::text[], $3::text[], $4::text[], $5::text[], $6::int8[])
    AS wanted (cluster, namespace, kind, link, since),
LATERAL (
    SELECT {columns} FROM records
    WHERE namespace = wanted.namespace AND kind = wanted.kind AND link = wanted.link
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    UNION ALL
    SELECT {columns} FROM records
    WHERE wanted.link IS NULL AND namespace = wanted.namespace AND kind = wanted.kind
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    UNION ALL
    SELECT {columns} FROM records
    WHERE wanted.namespace = '' AND wanted.kind = 'Pod' AND unclassed_node = wanted.link
        AND until >= wanted.since AND cluster = wanted.cluster AND partition = $1
    OFFSET 0
) AS found
"""

_COLUMNS = [
    *("partition", "cluster", "uid", "kind", "namespace"),
    *("link", "until", "queue", "phase", "unclassed_node", "record"),
]

_SAVE = f"""
INSERT INTO records ({", ".join(_COLUMNS)})
SELECT $1, * FROM unnest(
    $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::int8[], $8::text[],
    $9::text[], $10::text[], $11::bytea[]
)
ON CONFLICT (uid, cluster) DO UPDATE SET link = excluded.link, until = excluded.until,
    queue = excluded.queue, phase = excluded.phase, unclassed_node = excluded.unclassed_node,
    record = excluded.record
"""


def columns_of(rows: Iterable[Sequence[object]]) -> list[tuple[object, ...]]:
    """Rows turned on their side, as `unnest` takes them."""
    return list(zip(*rows, strict=True))


async def load_records(driver: Driver, keys: Collection[RecordKey]) -> list[Record]:
    if not keys:
        return []
    rows = await driver.fetch(
        "SELECT record FROM unnest($1::text[], $2::text[]) AS wanted (cluster, uid)"
        " JOIN records USING (uid, cluster)",
        *columns_of(keys),
    )
    return [decode_record(row[0]) for row in rows]


async def load_selected(
    driver: Driver, partition: int, selections: Sequence[RecordSelector]
) -> list[Record]:
    if not selections:
        return []
    query = _SELECTED.format(columns="record")
    rows = await driver.fetch(query, partition, *columns_of(selections))
    return [decode_record(row[0]) for row in rows]


async def keys_selected(
    driver: Driver, partition: int, selections: Sequence[RecordSelector]
) -> set[RecordKey]:
    if not selections:
        return set()
    query = _SELECTED.format(columns="cluster, uid")
    rows = await driver.fetch(query, partition, *columns_of(selections))
    return {(cluster, uid) for cluster, uid in rows}


async def keys_missing(
    driver: Driver, partition: int, cluster: str, listing: Listing
) -> set[RecordKey]:
    """The live records that a listing leaves out."""
    rows = await driver.fetch(
        f"SELECT uid FROM records WHERE {IS_LIVE} AND kind = $1 AND cluster = $2"
        " AND partition = $3 AND uid || '' > $4 AND uid || '' <= coalesce($5, uid)",
        *(listing.kind, cluster, partition, listing.after, listing.through),
    )
    return {(cluster, uid) for uid in {row[0] for row in rows}.difference(listing.alive)}


async def save_records(
    driver: Driver, partition: int, records: Iterable[Record], new: Container[RecordKey] = ()
) -> None:
    """Those known to be `new` go by COPY, which costs less."""
    added: list[tuple[object, ...]] = []
    others: list[tuple[object, ...]] = []
    for record in records:
        fact, key = record.fact, record.key
        queue, phase = (fact.queue, fact.phase) if type(fact) is PodGroupFact else (None, None)
        place = record.kind, record.namespace, record.link, record.until, queue, phase
        row = *key, *place, record.unclassed_node or None, encode_record(record)
        if key in new:
            added.append((partition, *row))
        else:
            others.append(row)
    if added:
        await driver.copy_records_to_table("records", records=added, columns=_COLUMNS)
    if others:
        await driver.execute(_SAVE, partition, *columns_of(others))


async def load_marks(driver: Driver, partition: int) -> dict[str, PartitionWatermark]:
    rows = await driver.fetch(
        "SELECT cluster, epoch, first, through, retired FROM marks WHERE partition = $1", partition
    )
    return {cluster: PartitionWatermark(*values) for cluster, *values in rows}


async def save_mark(driver: Driver, partition: int, cluster: str, mark: PartitionWatermark) -> None:
    await driver.execute(
        "INSERT INTO marks (partition, cluster, epoch, first, through, retired)"
        " VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (partition, cluster) DO UPDATE SET"
        " epoch = $3, first = $4, through = $5, retired = $6",
        *(partition, cluster, mark.epoch, mark.first, mark.through, mark.retired),
    )


async def save_gaps(driver: Driver, gaps: Sequence[tuple[str, Gap]]) -> None:
    if gaps:
        await driver.executemany(
            "INSERT INTO gaps (cluster, kind, start_at, end_at) VALUES ($1, $2, $3, $4)"
            " ON CONFLICT DO NOTHING",
            [(cluster, gap.kind, gap.start, gap.end) for cluster, gap in gaps],
        )


async def save_quarantined(driver: Driver, partition: int, causes: dict[int, str]) -> None:
    """`causes` is by sequence. A cause may quote a bad payload, so it is cleaned."""
    if causes:
        await driver.executemany(
            "INSERT INTO quarantine (partition, sequence, cause) VALUES ($1, $2, $3)",
            [(partition, at, cause[:2000].replace("\0", "\\0")) for at, cause in causes.items()],
        )
