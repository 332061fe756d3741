"""A snapshot's bytes: JSON Lines in one Zstandard stream. docs/reference/formats.md has more."""

import hashlib
from collections.abc import Iterable, Iterator
from compression import zstd
from importlib.metadata import version
from typing import IO

import msgspec

from queueledger.domain.accounting.events import Serial
from queueledger.domain.accounting.facts import CloseFact, Data, Name, Short, SnapshotInfo, Time
from queueledger.domain.accounting.fold import PartitionWatermark
from queueledger.domain.errors import IntegrityError, QueueledgerError

VERSION = 1
MAX_LINE_BYTES = 2**26
MAX_QUARANTINED = 10_000_000
"""Loading makes a row for each, and a forged archive can claim a cut of any length."""
NO_SNAPSHOT = "does not exist: its close made none"

_COMPRESSION = 6


class SnapshotError(IntegrityError):
    """A snapshot is missing, or is not the one that its close names."""

    def __init__(self, month: str, cause: str) -> None:
        super().__init__(f"the snapshot of {month} {cause}")


class _Line(Data, tag_field="type", tag=lambda name: name.removesuffix("Line").lower()):
    pass


class PartitionLine(_Line):
    """It comes before the partition's events and records."""

    partition: int
    sequence: Serial
    head: str
    quarantined: Serial
    watermarks: dict[Short, PartitionWatermark]


class EventLine(_Line):
    """An event from before the cut, of which pricing reads more than its object's record has."""

    sequence: Serial
    recorded_ms: int
    chain: str
    event: str


class RecordLine(_Line):
    record: msgspec.Raw


class GapLine(_Line):
    cluster: Short
    kind: Name
    start: Time
    end: Time


type Line = PartitionLine | EventLine | RecordLine | GapLine

encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Line).decode


def check_hash(month: str, info: SnapshotInfo, found: str) -> None:
    if found == hashlib.sha256().hexdigest():
        raise SnapshotError(month, "is missing, although its close names one")
    if found != info.sha256:
        raise SnapshotError(
            month,
            "does not have the SHA-256 that its close gives; it was changed, cut short or "
            "swapped for another",
        )


class SnapshotWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._packer = zstd.ZstdCompressor(_COMPRESSION)
        self._hash = hashlib.sha256()

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            if len(text := encode_lines([line])) >= MAX_LINE_BYTES:
                raise QueueledgerError(f"a record is larger than {MAX_LINE_BYTES >> 20} MiB")
            self._write(self._packer.compress(text))

    def finish(self, since: int) -> SnapshotInfo:
        self._write(self._packer.flush())
        size, digest = self._file.tell(), self._hash.hexdigest()
        return SnapshotInfo(VERSION, since, size, digest, version("queueledger"))

    def _write(self, packed: bytes) -> None:
        self._hash.update(packed)
        self._file.write(packed)


class Snapshot:
    """The bytes in `file`, once they are known to be those that `close` names."""

    def __init__(self, close: CloseFact, file: IO[bytes]) -> None:
        if (info := close.snapshot) is None:
            raise SnapshotError(close.month, NO_SNAPSHOT)
        self.close, self.since, self._file = close, info.since, file
        if info.version != VERSION:
            raise self.error(
                f"is in version {info.version} of its format, and this queueledger reads "
                f"version {VERSION}; upgrade queueledger"
            )
        file.seek(0)
        digest = hashlib.sha256()
        while chunk := file.read(2**20):
            digest.update(chunk)
        check_hash(close.month, info, digest.hexdigest())

    def error(self, cause: str) -> SnapshotError:
        return SnapshotError(self.close.month, cause)

    def lines(self) -> Iterator[Line]:
        """One reader at a time."""
        expected = [(at.partition, at.sequence, at.head) for at in self.close.cut]
        found, room = [], MAX_QUARANTINED
        self._file.seek(0)
        try:
            with zstd.ZstdFile(self._file) as stream:
                while text := stream.readline(MAX_LINE_BYTES):
                    if type(line := _decode(text)) is PartitionLine:
                        found.append((line.partition, line.sequence, line.head))
                        if found != expected[: len(found)]:
                            break
                        if line.quarantined > (most := min(line.sequence, room)):
                            raise self.error(
                                f"counts {line.quarantined:,} quarantined events in partition "
                                f"{line.partition}, and at most {most:,} can be loaded"
                            )
                        room -= line.quarantined
                    elif not found:
                        break
                    yield line
        except (zstd.ZstdError, EOFError, ValueError, RecursionError) as error:
            raise self.error(f"is damaged ({error})") from None
        if found != expected:
            raise self.error("was not taken at its close's cut")
