"""The format of a block: finished records of one namespace, compressed, and the keys to find it.

The records stay byte for byte as they were stored. A key is a 64-bit hash, so nobody can choose a
name that leads other tenants' lookups to their blocks.
"""

from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.facts import PodFact, PodGroupFact, ResourceClaimFact
from queueledger.domain.accounting.records import ARCHIVE, CLAIM_USE, RESERVATION, RecordKey
from queueledger.domain.batches import batches
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import FOREVER, Instant

PACKED_KINDS = (
    *(PodFact.kind, PodGroupFact.kind, ResourceClaimFact.kind),
    *(CLAIM_USE, RESERVATION, ARCHIVE),
)
BLOCK_RECORDS = 256
BLOCK_BYTES = 2**19
"""Before compression. A larger record is a block of its own."""
UID_LENGTH = 36

_LEVEL = 6


class UnreadableRowError(QueueledgerError):
    def __init__(self, table: str, cause: object) -> None:
        super().__init__(
            f"the table {table} holds a row that queueledger cannot have written "
            f"({cause}); `queueledger rebuild` derives it again"
        )


@contextmanager
def decoding(table: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, zstd.ZstdError) as error:
        raise UnreadableRowError(table, error) from error


class Outline(msgspec.Struct, rename="camel", gc=False):
    """The fields by which a record of `PACKED_KINDS` is selected. They are quick to decode."""

    cluster: str
    uid: str
    kind: str
    namespace: str
    name: str
    created: Instant
    seen: Instant = 0
    until: Instant = FOREVER
    group: str = ""
    node: str = ""
    unclassed_node: str = ""
    end_reason: str = ""

    @property
    def key(self) -> RecordKey:
        return self.cluster, self.uid

    @property
    def link(self) -> str:
        return self.group if self.kind == PodFact.kind else self.name

    @property
    def node_link(self) -> str:
        return self.node or self.unclassed_node


type Packed = tuple[Outline, bytes]
"""A record's outline, and the whole record, encoded."""

_decode_outline = msgspec.json.Decoder(Outline).decode


class Summary(NamedTuple):
    """The columns by which a block is found. They all follow from its records."""

    namespace: str
    first_created: Instant
    last_seen: Instant
    """The latest `seen` or `until`."""
    record_count: int
    record_bytes: int
    keys: list[int]


BLOCK_COLUMNS = ("partition", *Summary._fields, "data")


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def uid_key(uid: str) -> int:
    return _hash(f"uid\0{uid}")


def node_key(partition: int, node: str) -> int:
    return _hash(f"node\0{partition}\0{node}")


def link_keys(namespace: str, kind: str, link: str) -> list[int]:
    """A block with such a record has one of these. Pods beside their PodGroup use its key."""
    kinds = (kind, PodGroupFact.kind) if kind == PodFact.kind else (kind,)
    return [_link_key(namespace, each, link) for each in kinds]


def _link_key(namespace: str, kind: str, link: str) -> int:
    return _hash(f"link\0{namespace}\0{kind}\0{link}")


def job_of(group: str) -> str | None:
    """A Volcano Job's PodGroup is named `<job>-<uid>`. It has the key of that job's name too."""
    return group[: -UID_LENGTH - 1] if group[:-UID_LENGTH].endswith("-") else None


def summary_of(partition: int, records: Sequence[Packed]) -> Summary:
    outlines = [outline for outline, _ in records]
    [namespace] = {each.namespace for each in outlines}
    links = {(each.kind, each.link) for each in outlines}
    groups = [link for kind, link in links if kind == PodGroupFact.kind]
    links -= {(PodFact.kind, group) for group in groups}
    links |= {(PodGroupFact.kind, job) for job in map(job_of, groups) if job}
    keys = {uid_key(each.uid) for each in outlines}
    keys.update(_link_key(namespace, *link) for link in links)
    keys.update(node_key(partition, node) for node in {each.node_link for each in outlines} if node)
    return Summary(
        namespace,
        min(each.created for each in outlines),
        max(max(each.seen, each.until) for each in outlines),
        len(records),
        sum(len(encoded) for _, encoded in records),
        sorted(keys),
    )


def outlined(records: Iterable[bytes]) -> list[Packed]:
    return [(_decode_outline(encoded), encoded) for encoded in records]


def encode_blocks(partition: int, records: Iterable[Packed]) -> list[tuple[object, ...]]:
    """One namespace's records, as rows of `BLOCK_COLUMNS`. Neighbours in time compress best."""
    ordered = sorted(records, key=lambda each: (each[0].until, each[0].name, each[0].key))
    return [
        (
            partition,
            *summary_of(partition, block),
            zstd.compress(b"\n".join(encoded for _, encoded in block), _LEVEL),
        )
        for block in batches(ordered, lambda each: len(each[1]), BLOCK_BYTES, BLOCK_RECORDS)
    ]


def decode_block(data: bytes) -> list[Packed]:
    with decoding("record_blocks"):
        return outlined(zstd.decompress(data).split(b"\n"))
