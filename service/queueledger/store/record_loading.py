"""Loading records by key, whether they are in rows or in blocks."""

from collections.abc import Collection
from typing import NamedTuple

from queueledger.domain.accounting.records import RecordKey
from queueledger.store.database import Driver, columns_of
from queueledger.store.packed_records import packed_by_key

# A record's length is in its header, so what is over the limit is never read.
# OFFSET 0 keeps each lookup a probe of the primary key, whatever the statistics say.
_WITHIN = """
SELECT cluster, uid,
    CASE WHEN sum(length(record)) OVER earlier <= $3 OR row_number() OVER earlier = 1
    THEN record END
FROM unnest($1::text[], $2::text[]) AS wanted (cluster, uid), LATERAL (
    SELECT record FROM records WHERE uid = wanted.uid AND cluster = wanted.cluster OFFSET 0
) AS found
WINDOW earlier AS (ROWS UNBOUNDED PRECEDING)
"""


class Loaded(NamedTuple):
    encoded: dict[RecordKey, bytes]
    size: int
    rest: list[RecordKey]
    """Those that exist and did not fit."""


async def load_encoded(
    driver: Driver, keys: Collection[RecordKey], max_bytes: int = 2**62
) -> Loaded:
    """As many as fit in `max_bytes`, and at least one if any exists."""
    loaded: dict[RecordKey, bytes] = {}
    rest = []
    rows = await driver.fetch(_WITHIN, *columns_of(keys), max_bytes) if keys else []
    for cluster, uid, encoded in rows:
        if encoded is None:
            rest.append((cluster, uid))
        else:
            loaded[cluster, uid] = encoded
    size = sum(map(len, loaded.values()))
    if len(rows) < len(keys):
        async for records in packed_by_key(driver, set(keys).difference(loaded, rest)):
            for outline, encoded in records:
                if loaded and size + len(encoded) > max_bytes:
                    rest.append(outline.key)
                else:
                    loaded[outline.key] = encoded
                    size += len(encoded)
    return Loaded(loaded, size, rest)
