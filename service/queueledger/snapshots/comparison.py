"""Whether a snapshot has what the ledger had at its cut."""

from collections.abc import Iterable
from hashlib import sha256

import msgspec

from queueledger.snapshots.format import GapLine, Line, PartitionLine, RecordLine

_HASH_BYTES = 32
_encode = msgspec.json.Encoder(order="deterministic").encode


class ContentDigest:
    """A hash of a snapshot's lines, whatever the order of the records and of their keys."""

    def __init__(self) -> None:
        self._partition = 0
        self._hashes = [bytearray() for _ in range(256)]
        """By their first byte, so that few are sorted at a time."""

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._add(line)

    def _add(self, line: Line) -> None:
        if type(line) is PartitionLine:
            self._partition = line.partition
        content = msgspec.json.decode(line.record) if type(line) is RecordLine else line
        digest = sha256(_encode((None if type(line) is GapLine else self._partition, content)))
        self._hashes[digest.digest()[0]] += digest.digest()

    def value(self) -> bytes:
        whole = sha256()
        for hashes in self._hashes:
            starts = range(0, len(hashes), _HASH_BYTES)
            whole.update(b"".join(sorted(hashes[at : at + _HASH_BYTES] for at in starts)))
        return whole.digest()
