"""The digest of all records, which is the same whichever of them are packed.

The server cannot read blocks, and the records are too many to sort here. So their hashes are added
up (Bellare and Micciancio's AdHash), with enough bits that no other set of records can be found
for a given sum.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable
from hashlib import sha256, shake_128
from typing import Any
from zlib import crc32

import msgspec

from queueledger.domain.accounting.records import decode_record
from queueledger.store.database import Driver
from queueledger.store.record_blocks import (
    BLOCK_COLUMNS,
    PACKED_KINDS,
    UnreadableRowError,
    decode_block,
    decoding,
    summary_of,
)
from queueledger.store.record_rows import RECORD_COLUMNS, row_of

_HASH_BYTES = 512
_GROUPS = 4096

_encode = msgspec.json.Encoder(order="sorted").encode


def _line(row: Iterable[Any]) -> tuple[str, bytes]:
    """Its UID, and all its columns with the record's keys in order."""
    *columns, encoded = row
    return columns[2], _encode([*columns, msgspec.json.decode(encoded)])


async def _lines(driver: Driver, schema: str) -> AsyncIterator[list[tuple[str, bytes]]]:
    """Raises `UnreadableRowError`, also for a block that lookups would miss."""
    prefix = schema and f"{schema}."
    rows = await driver.cursor(f"SELECT {', '.join(RECORD_COLUMNS)} FROM {prefix}records")
    while page := await rows.fetch(100):
        with decoding("records"):
            lines = list(map(_line, page))
        yield lines
    blocks = driver.cursor(
        f"SELECT {', '.join(BLOCK_COLUMNS)} FROM {prefix}record_blocks", prefetch=2
    )
    async for partition, *summary, data in blocks:
        records = decode_block(data)
        with decoding("record_blocks"):
            if list(summary_of(partition, records)) != summary or any(
                outline.kind not in PACKED_KINDS for outline, _ in records
            ):
                raise UnreadableRowError("record_blocks", "its columns do not match its records")
            lines = [_line(row_of(partition, decode_record(each), each)) for _, each in records]
        yield lines


def _group_of(uid: str) -> int:
    return crc32(uid.encode()) % _GROUPS


async def _sums(driver: Driver, schema: str = "") -> dict[int, int]:
    sums: dict[int, int] = defaultdict(int)
    async for lines in _lines(driver, schema):
        for uid, line in lines:
            sums[_group_of(uid)] += int.from_bytes(shake_128(line).digest(_HASH_BYTES))
    return sums


async def records_digest(driver: Driver) -> str:
    """`driver` must be in a snapshot."""
    total = sum((await _sums(driver)).values())
    return sha256(f"{total:x}".encode()).hexdigest()


async def first_different_record(driver: Driver, schema: str) -> tuple[str, str, int] | None:
    """Its UID and text, and how many more times the live tables have it than those in `schema`."""
    live, other = await _sums(driver), await _sums(driver, schema)
    group = next((at for at in range(_GROUPS) if live[at] != other[at]), None)
    if group is None:
        return None
    surplus: Counter[tuple[str, bytes]] = Counter()
    for source, side in (("", 1), (schema, -1)):
        async for lines in _lines(driver, source):
            for each in lines:
                if _group_of(each[0]) == group:
                    surplus[each] += side
    (uid, line), count = min(
        (each for each in surplus.items() if each[1]), key=lambda each: (-each[1], each[0])
    )
    return uid, line.decode(), count
