"""A record's row in the table `records`."""

from collections.abc import Sequence

from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.records import Record
from queueledger.store.database import Driver, columns_of

RECORD_COLUMNS = [
    *("partition", "cluster", "uid", "kind", "namespace"),
    *("link", "until", "queue", "phase", "unclassed_node", "record"),
]

type Row = tuple[object, ...]

_INSERT = f"""
INSERT INTO records ({", ".join(RECORD_COLUMNS)})
SELECT * FROM unnest(
    $1::int2[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::int8[],
    $8::text[], $9::text[], $10::text[], $11::bytea[]
)
ON CONFLICT (uid, cluster)
"""
# A row that was updated carries the lock that ON CONFLICT took, in `xmax`.
_SAVE = f"""
WITH saved AS (
    {_INSERT} DO UPDATE SET link = excluded.link, until = excluded.until, queue = excluded.queue,
        phase = excluded.phase, unclassed_node = excluded.unclassed_node, record = excluded.record
    RETURNING cluster, uid, xmax = 0 AS is_added
) SELECT cluster, uid FROM saved WHERE is_added
"""


def row_of(partition: int, record: Record, encoded: bytes) -> Row:
    fact = record.fact
    queue, phase = (fact.queue, fact.phase) if type(fact) is PodGroupFact else (None, None)
    place = record.kind, record.namespace, record.link, record.until, queue, phase
    return partition, record.cluster, record.uid, *place, record.node_link or None, encoded


async def save_rows(driver: Driver, rows: Sequence[Row]) -> list[tuple[str, str]]:
    """Returns the keys of those that had no row yet."""
    return [(cluster, uid) for cluster, uid in await driver.fetch(_SAVE, *columns_of(rows))]


async def restore_rows(driver: Driver, rows: Sequence[Row]) -> None:
    """One that has been saved meanwhile gets back only its partition, which no update changes."""
    await driver.execute(
        f"{_INSERT} DO UPDATE SET partition = excluded.partition", *columns_of(rows)
    )
