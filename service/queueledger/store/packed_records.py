"""Finding the records that are in blocks. A record is in one block or one row, never in both.

Keys only lead to blocks. Which records are meant is decided after decoding them.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from queueledger.domain.accounting.facts import PodFact
from queueledger.domain.accounting.records import RecordKey, RecordSelector
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store.database import Driver, columns_of
from queueledger.store.record_blocks import (
    PACKED_KINDS,
    Outline,
    Packed,
    decode_block,
    link_keys,
    node_key,
    uid_key,
)

_BLOCKS_AT_ONCE = 16

# OFFSET 0 keeps each lookup a probe of the intended index, whatever the statistics say.
_BY_ID = """
SELECT found.* FROM unnest($1::int8[]) WITH ORDINALITY AS wanted (id, number), LATERAL (
    SELECT id, partition, last_seen, data FROM record_blocks WHERE id = wanted.id OFFSET 0
) AS found ORDER BY number
"""
_WITH_KEYS = "SELECT id FROM record_blocks_with($1, $2, $3) ORDER BY last_seen DESC, id"
_OF_NAMESPACES = """
SELECT id FROM unnest($1::text[], $2::int8[]) AS wanted (namespace, since), LATERAL (
    SELECT id FROM record_blocks
    WHERE namespace = wanted.namespace AND last_seen >= wanted.since AND first_created <= $3
    OFFSET 0
) AS found
"""
_OF_PARTITION = """
SELECT id FROM record_blocks WHERE last_seen >= $2 AND partition = $1 AND first_created <= $3
"""


class Block(NamedTuple):
    id: int
    partition: int
    last_seen: Instant
    records: list[Packed]


async def read_blocks(driver: Driver, ids: Sequence[int]) -> AsyncGenerator[Block]:
    """In that order, decoded one at a time."""
    for start in range(0, len(ids), _BLOCKS_AT_ONCE):
        rows = await driver.fetch(_BY_ID, ids[start : start + _BLOCKS_AT_ONCE])
        for id, partition, last_seen, data in rows:
            yield Block(id, partition, last_seen, decode_block(data))
            await asyncio.sleep(0)


async def _ids(driver: Driver, query: str, *arguments: object) -> list[int]:
    return [row[0] for row in await driver.fetch(query, *arguments)]


async def blocks_with(
    driver: Driver, since: Mapping[int, Instant], created_by: Mapping[int, Instant] | None = None
) -> list[int]:
    """Those that have one of the keys, and reach the times given for it. The latest first."""
    if not since:
        return []
    limits = [created_by[key] for key in since] if created_by else []
    return await _ids(driver, _WITH_KEYS, list(since), list(since.values()), limits)


async def blocks_holding(driver: Driver, keys: Iterable[RecordKey]) -> list[int]:
    """They may instead hold another cluster's record with the same UID."""
    return await blocks_with(driver, {uid_key(uid): 0 for _, uid in keys})


async def blocks_linked(
    driver: Driver, kind: str, links: Iterable[tuple[str, str]], since: Instant = 0
) -> list[int]:
    """Each of `links` is a namespace and a `Record.link`. The latest block comes first."""
    keys = {key: since for namespace, link in links for key in link_keys(namespace, kind, link)}
    return await blocks_with(driver, keys)


async def blocks_of_namespaces(
    driver: Driver, since: Mapping[str, Instant], created_by: Instant = FOREVER
) -> list[int]:
    if not since:
        return []
    return await _ids(driver, _OF_NAMESPACES, *columns_of(since.items()), created_by)


async def blocks_of_partition(
    driver: Driver, partition: int, since: Instant, created_by: Instant = FOREVER
) -> list[int]:
    return await _ids(driver, _OF_PARTITION, partition, since, created_by)


async def packed_by_key(driver: Driver, keys: Collection[RecordKey]) -> AsyncIterator[list[Packed]]:
    """Those of the records that are packed, block by block."""
    wanted = set(keys)
    async for block in read_blocks(driver, await blocks_holding(driver, wanted)):
        yield [each for each in block.records if each[0].key in wanted]


async def packed_selected(
    driver: Driver,
    partition: int,
    selectors: Iterable[RecordSelector],
    created_by: Instant = FOREVER,
) -> AsyncIterator[list[Packed]]:
    """Those of the selected records that are packed, block by block.

    It may leave out those that were created after `created_by`.
    """
    wanted: dict[tuple[str, str, str, str | None], Instant] = {}
    keys: dict[int, Instant] = {}
    namespaces: dict[str, Instant] = {}
    ids: list[int] = []
    for cluster, namespace, kind, link, since in selectors:
        if kind not in PACKED_KINDS:
            continue
        _lower(wanted, (cluster, namespace, kind, link), since)
        if link is None:
            _lower(namespaces, namespace, since)
        else:
            for key in link_keys(namespace, kind, link):
                _lower(keys, key, since)
        if not namespace and kind == PodFact.kind:
            if link is None:
                ids += await blocks_of_partition(driver, partition, since, created_by)
            else:
                _lower(keys, node_key(partition, link), since)
    ids += await blocks_with(driver, keys, dict.fromkeys(keys, created_by))
    ids += await blocks_of_namespaces(driver, namespaces, created_by)

    def is_selected(record: Outline) -> bool:
        cluster, kind, until = record.cluster, record.kind, record.until
        places = [(record.namespace, record.link), (record.namespace, None)]
        if node := record.node_link:
            places += ("", node), ("", None)
        return any(
            wanted.get((cluster, namespace, kind, link), FOREVER) <= until
            for namespace, link in places
        )

    kinds = {kind for _, _, kind, _ in wanted}
    async for block in read_blocks(driver, sorted(set(ids))):
        if block.partition == partition:
            yield [each for each in block.records if each[0].kind in kinds and is_selected(each[0])]


def _lower[K](earliest: dict[K, Instant], key: K, since: Instant) -> None:
    earliest[key] = min(since, earliest.get(key, FOREVER))
