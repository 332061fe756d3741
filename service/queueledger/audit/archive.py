"""The archive: the log, or a part of it, as gzipped JSON Lines. docs/reference/formats.md has more.

An archive may come from anyone, so the reader holds one bounded line at a time and checks the
chain as it goes.
"""

import asyncio
import codecs
import io
import itertools
import time
import zlib
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import msgspec
from msgspec import Meta

from queueledger.audit.attestation import Attestation, attest
from queueledger.audit.chain_check import (
    FIRST,
    Chain,
    PageCallback,
    ProgressCallback,
    TrustedHead,
    check_partitions,
    no_progress,
)
from queueledger.domain.accounting.events import Serial
from queueledger.domain.accounting.facts import CloseFact, Data, ExpiryFact, Short, Time
from queueledger.domain.errors import InputError, IntegrityError, QueueledgerError
from queueledger.domain.gzip_reader import GzipReader
from queueledger.opening.format import Opening
from queueledger.opening.loading import logged_close
from queueledger.opening.stored import stored_opening
from queueledger.signing.keyring import Keyring
from queueledger.snapshots.format import NO_SNAPSHOT, SnapshotError
from queueledger.snapshots.loading import start_of
from queueledger.snapshots.parts import parts_of, scratch_file
from queueledger.store.database import Connection, Database, driver_of
from queueledger.store.digest import ledger_digest
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import (
    PAGE_BYTES,
    PAGE_EVENTS,
    cut_of,
    first_events_after,
    page_after,
    points_of,
    positions,
)
from queueledger.store.expiry import log_start
from queueledger.store.partitions import Position

FORMAT = "queueledger-archive"
WHOLE_VERSION = 1
PART_VERSION = 2
"""Only a part of the log needs it, so whatever reads version 1 can read a whole log."""
MAX_HEADER_BYTES = 2**17
MAX_LINE_BYTES = 2**25
"""Kafka takes no event of more than 16 MiB, and base64 adds a third."""
MAX_PARTITIONS = 256
MAX_BLANK_BYTES = 256
"""Of blank lines in a row, which an editor may have added."""
MAX_LINE_OVERHEAD = 1024
"""What a line may have beyond its event, which escaping can make six times as long."""

_MAX_TEXT_BYTES = 2**22
_GZIP = b"\x1f\x8b"
_COMPRESSION = 3

Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Offset = Annotated[int, Meta(ge=0, le=2**62)]


class _FormatHeader(Data):
    """The header fields that every version of the format has."""

    format: str
    version: int


class End(Data):
    partition: Serial
    sequence: Serial
    next_offset: Offset
    head: Hash


class Base(Data):
    """The close at whose cut an archive starts, and with whose snapshot its ledger begins."""

    number: int
    id: Short
    month: Short
    since: Time
    """The snapshot's."""

    @classmethod
    def of(cls, close: CloseFact) -> Base:
        if close.snapshot is None:
            raise SnapshotError(close.month, NO_SNAPSHOT)
        return cls(close.number, close.id, close.month, close.snapshot.since)


class Scope(Data):
    """Which part of the log an archive has."""

    start: Annotated[list[End], Meta(max_length=MAX_PARTITIONS)]
    base: Base | None = None
    """None if it starts with the first event."""
    month: Short = ""
    """The one that it is to prove."""
    is_extract: bool = False
    """Whether the log went on beyond it when it was exported."""


class Extent(NamedTuple):
    scope: Scope
    ends: dict[int, Position]
    numbers: range | None
    """Those of the closes within it, if it is an extract."""


class Header(_FormatHeader):
    writer: Short
    """The version of queueledger that wrote it."""
    created: Time
    cut: Annotated[list[End], Meta(min_length=1, max_length=MAX_PARTITIONS)]
    digest: Hash | None = None
    """The live ledger's digest at the cut."""
    attestation: Attestation | None = None
    scope: Scope | None = None
    """None for the whole log."""
    opening_lines: Annotated[int, Meta(ge=0, le=2**20)] = 0
    """How many follow the header, if it has all of a ledger whose early events have expired."""

    @property
    def starts(self) -> dict[int, Position]:
        return positions_of(self.scope.start) if self.scope else dict.fromkeys(self.ends, FIRST)

    @property
    def ends(self) -> dict[int, Position]:
        return positions_of(self.cut)

    @property
    def size(self) -> int:
        skipped = sum(start.sequence for start in self.starts.values())
        return sum(end.sequence for end in self.cut) - skipped

    @property
    def base(self) -> Base | None:
        return self.scope.base if self.scope else None

    @property
    def month(self) -> str:
        return self.scope.month if self.scope else ""

    @property
    def is_extract(self) -> bool:
        return self.scope is not None and self.scope.is_extract


def ends_of(found: Mapping[int, Position]) -> list[End]:
    return [End(*msgspec.structs.astuple(point)) for point in points_of(found)]


def positions_of(cut: Sequence[End]) -> dict[int, Position]:
    return {
        at.partition: Position(at.next_offset, at.sequence, bytes.fromhex(at.head)) for at in cut
    }


class _ArchiveLine(Data, forbid_unknown_fields=True):
    partition: int
    sequence: int
    offset: Offset
    recorded_ms: Annotated[int, Meta(ge=-1, le=253_370_764_800_000)]
    chain: str
    event: str | None = None
    base64: bytes | None = None


class _OpeningLine(Data, forbid_unknown_fields=True):
    opening: bytes
    """In the first such line the `Expiry` event, and in the others the opening's bytes."""


_encoder = msgspec.json.Encoder()
_decode_line = msgspec.json.Decoder(_ArchiveLine).decode


async def write_archive(
    database: Database,
    progress: ProgressCallback = no_progress,
    keyring: Keyring | None = None,
    extent: Extent | None = None,
) -> AsyncGenerator[bytes]:
    """By default the whole log.

    Events change only by expiring, so each page has its own transaction, and a slow reader
    holds none.
    """
    packer = zlib.compressobj(_COMPRESSION, wbits=16 + zlib.MAX_WBITS)
    digest = scope = numbers = opening = None
    async with AsyncExitStack() as files:
        if extent:
            scope, ends, numbers = extent
        else:
            async with database.snapshot() as connection:
                ends = await positions(await driver_of(connection))
                if opening := await files.enter_async_context(stored_opening(connection)):
                    scope = await _scope_after(connection, opening.expiry)
                # The log must be exportable even when the ledger is too damaged to have a digest.
                with suppress(QueueledgerError):
                    digest = await ledger_digest(connection)
        created = int(time.time())
        header = Header(
            *(FORMAT, PART_VERSION if scope else WHOLE_VERSION, version("queueledger"), created),
            cut=ends_of(ends),
            digest=digest,
            attestation=attest(keyring, created, ends, scope, numbers) if keyring else None,
            scope=scope,
            opening_lines=1 + sum(1 for _ in parts_of(opening.file)) if opening else 0,
        )
        yield packer.compress(_encoder.encode_lines([header]))
        for part in itertools.chain([opening.event], parts_of(opening.file)) if opening else ():
            yield packer.compress(_encoder.encode_lines([_OpeningLine(part)]))

    async def pack(partition: int, after: int, through: int) -> tuple[bytes, int]:
        async with database.snapshot() as connection:
            driver = await driver_of(connection)
            page = await page_after(driver, partition, after, through)
            has_hole = not page or page[-1].sequence != after + len(page)
            if has_hole and (await log_start(driver))[partition].sequence > after:
                raise QueueledgerError("a month expired during the export; export it again")
        lines = map(_line_of, page)
        chunk = await asyncio.to_thread(lambda: packer.compress(_encoder.encode_lines(lines)))
        return chunk, page[-1].sequence if page else through

    done, total = 0, header.size
    for partition, start in header.starts.items():
        after, end = start.sequence, ends[partition].sequence
        while after < end:
            chunk, reached = await pack(partition, after, end)
            yield chunk
            done, after = done + reached - after, reached
            progress("exporting", done, total)
    yield packer.flush()


async def _scope_after(connection: Connection, expiry: ExpiryFact) -> Scope:
    """With today's offsets, which differ from the expiry's once the topic has been restored."""
    driver, start = await driver_of(connection), start_of(expiry.cut)
    for partition, first in (await first_events_after(driver, cut_of(start))).items():
        start[partition] = start[partition]._replace(next_offset=first.offset)
    return Scope(ends_of(start), Base.of(await logged_close(connection, expiry)))


def _line_of(row: StoredEvent) -> _ArchiveLine:
    line = _ArchiveLine(row.partition, row.sequence, row.offset, row.recorded_ms, row.chain.hex())
    try:
        # Escaping can make text six times as long.
        line.event = row.payload.decode() if len(row.payload) <= _MAX_TEXT_BYTES else None
    except UnicodeDecodeError:
        line.event = None
    if line.event is None:
        line.base64 = row.payload
    return line


class Archive:
    """An open archive whose header has been read."""

    def __init__(self, stream: io.BufferedReader, name: str) -> None:
        self._stream = stream
        self.name = name
        self.header = self._read_header()
        self.size = self.header.size
        self.opening: Opening | None = None

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Archive]:
        """Compressed or not: a browser may have unpacked it."""
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(path.open("rb"))
                if stream.peek(2).startswith(_GZIP):
                    stream = io.BufferedReader(GzipReader(stream), 2**16)
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from None
            archive = cls(stream, str(path))
            if archive.header.opening_lines:
                archive.opening = archive._read_opening(stack.enter_context(scratch_file()))
            yield archive

    def pages(
        self,
        heads: Sequence[TrustedHead] = (),
        progress: ProgressCallback = no_progress,
        on_page: PageCallback | None = None,
    ) -> Iterator[list[StoredEvent]]:
        """Each partition's events in order. The archive is verified only once all are read."""
        return joined_pages([self], heads, progress, on_page)

    def partition_pages(
        self, partition: int, heads: Sequence[TrustedHead]
    ) -> Iterator[list[StoredEvent]]:
        """For each partition in turn."""
        end = self.header.ends[partition]
        chain = Chain(partition, heads, self.header.starts[partition])
        while chain.sequence < end.sequence:
            yield self._read_page(chain, end.sequence)
        chain.finish(end)
        if partition == len(self.header.cut) - 1 and self._read_line(chain):
            raise chain.error("the archive goes on beyond the end that its header gives")

    def _read_header(self) -> Header:
        not_an_archive = (
            f"{self.name} is not a queueledger archive; `queueledger audit export` makes one"
        )
        try:
            line = self._stream.readline(MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
            declared = msgspec.json.decode(line, type=_FormatHeader)
        except (EOFError, OSError, zlib.error) as error:
            raise InputError(
                f"{self.name} is damaged or cut short in its header ({error})"
            ) from None
        except msgspec.DecodeError, UnicodeError, RecursionError:
            raise InputError(not_an_archive) from None
        if declared.format != FORMAT:
            raise InputError(not_an_archive)
        if declared.version not in (WHOLE_VERSION, PART_VERSION):
            raise InputError(
                f"{self.name} is in version {declared.version} of the archive format, and this "
                f"queueledger reads up to version {PART_VERSION}; upgrade queueledger"
            )
        try:
            header = msgspec.json.decode(line, type=Header)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"the header of {self.name} is damaged: {error}") from None
        if [end.partition for end in header.cut] != list(range(len(header.cut))):
            raise InputError(f"the header of {self.name} is damaged: a partition is out of place")
        if not _is_scope_sound(header):
            raise InputError(f"the header of {self.name} is damaged: its scope is impossible")
        return header

    def _read_opening(self, file: IO[bytes]) -> Opening:
        lines = (self._stream.readline(MAX_LINE_BYTES) for _ in range(self.header.opening_lines))
        try:
            parts = (msgspec.json.decode(line, type=_OpeningLine).opening for line in lines)
            event = next(parts)
            for part in parts:
                file.write(part)
        except (EOFError, OSError, zlib.error, ValueError, RecursionError) as error:
            raise IntegrityError(f"the opening in {self.name} is damaged ({error})") from None
        opening, base = Opening(event, file), self.header.base
        signed = [(at.sequence, at.head) for at in opening.expiry.cut], opening.expiry.close_id
        starts = [(at.sequence, at.head.hex()) for at in self.header.starts.values()]
        if signed != (starts, base and base.id):
            raise IntegrityError(f"the opening in {self.name} is that of another log")
        return opening

    def _read_page(self, chain: Chain, end: int) -> list[StoredEvent]:
        page: list[StoredEvent] = []
        size = 0
        while chain.sequence < end and len(page) < PAGE_EVENTS and size < PAGE_BYTES:
            text = self._read_line(chain)
            try:
                line = _decode_line(text)
                payload = line.base64 or b"" if line.event is None else line.event.encode()
                link = bytes.fromhex(line.chain)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                whole = text.endswith(b"\n")
                cause = f"its line is damaged ({error})" if whole else "the archive is cut short"
                raise chain.error(cause) from None
            if len(text) > 6 * len(payload) + MAX_LINE_OVERHEAD:
                raise chain.error("its line is padded; export the archive again")
            if line.partition != chain.partition:
                raise chain.error(
                    f"the event is missing; one of partition {line.partition} follows"
                )
            row = StoredEvent(
                line.partition, line.sequence, line.offset, line.recorded_ms, payload, link
            )
            lowest = chain.next_offset
            chain.take(row)
            if row.offset < lowest:
                raise IntegrityError(
                    f"partition {row.partition}, offset {row.offset}: offsets go backward"
                )
            page.append(row)
            size += len(payload)
        return page

    def _read_line(self, chain: Chain) -> bytes:
        try:
            text, blank = self._stream.readline(MAX_LINE_BYTES), 0
            while text.isspace() and text.endswith(b"\n"):
                if (blank := blank + len(text)) > MAX_BLANK_BYTES:
                    raise chain.error(
                        f"the archive has more than {MAX_BLANK_BYTES} bytes of blank lines here; "
                        "export it again"
                    )
                text = self._stream.readline(MAX_LINE_BYTES)
        except EOFError:
            raise chain.error("the archive is cut short") from None
        except (OSError, zlib.error) as error:
            raise chain.error(f"the archive is damaged here or soon after ({error})") from None
        if len(text) == MAX_LINE_BYTES:
            raise chain.error(f"its line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        return text


def _is_scope_sound(header: Header) -> bool:
    if (header.scope is None) != (header.version == WHOLE_VERSION):
        return False
    starts, ends = header.starts, header.ends
    return list(starts) == list(ends) and all(
        start.sequence <= ends[at].sequence
        if header.base
        else not start.sequence and start.head == FIRST.head
        for at, start in starts.items()
    )


def joined_pages(
    archives: Sequence[Archive],
    heads: Sequence[TrustedHead] = (),
    progress: ProgressCallback = no_progress,
    on_page: PageCallback | None = None,
) -> Iterator[list[StoredEvent]]:
    """The pages of consecutive archives, as of one log. What they overlap in is given once."""
    last = archives[-1]
    for before, after in itertools.pairwise(archives):
        _check_adjacent(before, after)
    check_partitions(heads, len(last.header.cut))
    done, total = 0, sum(archive.size for archive in archives)
    for partition in last.header.ends:
        reached, joint = 0, list[TrustedHead]()
        for archive in archives:
            end = archive.header.ends[partition]
            # An extract is not meant to reach the later ones.
            is_final = archive is last and not archive.header.is_extract
            own = [each for each in heads if is_final or each.sequence <= end.sequence]
            for page in archive.partition_pages(partition, [*own, *joint]):
                progress("reading", done := done + len(page), total)
                if page := page[max(reached + 1 - page[0].sequence, 0) :]:
                    if on_page:
                        on_page(page)
                    yield page
            reached = end.sequence
            joint = [TrustedHead(partition, end.sequence, end.head, archive.name)]


def _check_adjacent(before: Archive, after: Archive) -> None:
    starts, ends = after.header.starts, before.header.ends
    if starts.keys() != ends.keys():
        raise IntegrityError(f"{before.name} and {after.name} differ in their partitions")
    for partition, start in starts.items():
        if start.sequence < before.header.starts[partition].sequence:
            raise InputError(f"{after.name} begins before {before.name}; give the oldest first")
        if start.sequence > (end := ends[partition].sequence):
            raise IntegrityError(
                f"partition {partition}: events {end + 1:,} to {start.sequence:,} are missing "
                f"between {before.name} and {after.name}"
            )


def verify_archive(
    path: Path,
    heads: Sequence[TrustedHead] = (),
    progress: ProgressCallback = no_progress,
    on_page: PageCallback | None = None,
) -> Header:
    with Archive.open(path) as archive:
        for _ in archive.pages(heads, progress, on_page):
            pass
    return archive.header
