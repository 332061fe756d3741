"""Keeping and reading the checksums of usage."""

from collections.abc import Sequence
from itertools import accumulate

from queueledger.domain.accounting.usage_checksums import PRIME, bucket_of, checksum_changes
from queueledger.domain.instants import Instant
from queueledger.store.database import Connection, Driver, columns_of, driver_of
from queueledger.store.holdings import HoldingChanges

_ADD = """
INSERT INTO usage_checksums AS old (partition, bucket, step, timed)
SELECT $1, * FROM unnest($2::int8[], $3::numeric[], $4::numeric[])
ON CONFLICT (partition, bucket)
DO UPDATE SET step = old.step + excluded.step, timed = old.timed + excluded.timed
"""
_SUMS = """
SELECT width_bucket(bucket, $1::int8[]), sum(step)::text, sum(timed)::text
FROM usage_checksums GROUP BY 1
"""


async def save_checksums(driver: Driver, partition: int, changes: HoldingChanges) -> None:
    """Each partition has rows of its own, so that none waits for another."""
    sums = checksum_changes(
        [holding for _, holding in changes.added], [holding for _, holding in changes.removed]
    )
    if rows := [(bucket, *pair) for bucket, pair in sums.items() if any(pair)]:
        await driver.execute(_ADD, partition, *columns_of(rows))


async def usage_checksums(
    connection: Connection, windows: Sequence[tuple[Instant, Instant]]
) -> list[tuple[int, int]]:
    """For each window. They can be compared only with those from the same tables."""
    spans = [(bucket_of(start), end) for start, end in windows]
    edges = sorted({at for span in spans for at in span})
    steps, timed = [0] * (len(edges) + 1), [0] * (len(edges) + 1)
    for slot, step, own in await (await driver_of(connection)).fetch(_SUMS, edges):
        steps[slot], timed[slot] = int(step), int(own)
    level = dict(zip(edges, accumulate(steps), strict=False))
    before = dict(zip(edges, accumulate(timed), strict=False))
    return [(level[start] % PRIME, (before[end] - before[start]) % PRIME) for start, end in spans]
