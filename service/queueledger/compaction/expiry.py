"""Moving the log up to a close's cut into an archive, and out of Kafka and the database.

Nothing is deleted from a table. The ledger is built again, beside the live one, from the close's
snapshot and the later events. Only when the two agree, and the archive has been read back, does the
topic lose its early records and the new ledger take the old one's place. So until that one
transaction the database has everything, and after a crash the next run simply begins again.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from queueledger.audit.chain_check import ProgressCallback
from queueledger.audit.shadow_ledger import log_ends
from queueledger.audit.verification import verify_live
from queueledger.billing.close_publisher import WAIT_SECONDS
from queueledger.billing.opening_trust import trusted_opening
from queueledger.billing.signature_check import check_all
from queueledger.billing.statements import PARTITION, closes
from queueledger.compaction.expired_log import archive_log
from queueledger.compaction.expired_records import ExpiredRecords
from queueledger.compaction.expiry_plan import unsettled_months
from queueledger.compaction.next_opening import extend_opening
from queueledger.domain.accounting.facts import CloseFact, CutPoint, ExpiryFact
from queueledger.domain.accounting.usage_checksums import PRIME
from queueledger.domain.errors import IntegrityError, QueueledgerError
from queueledger.domain.instants import FOREVER
from queueledger.eventlog.interface import Log
from queueledger.eventlog.topic import Topic
from queueledger.eventlog.truncation import delete_before, require_entries
from queueledger.opening.announcements import expiry_messages
from queueledger.opening.files import ArchiveFolder, opening_name
from queueledger.opening.format import Opening, hash_of, read_lines
from queueledger.opening.loading import Beginning
from queueledger.opening.stored import edges_of, save_opening, stored_opening
from queueledger.opening.totals import Totals, add_edges, add_totals
from queueledger.recovery.rebuild import NewLedger
from queueledger.signing.covered_openings import expiry_hash
from queueledger.signing.key_stores import KeyStore, KeyStoreError
from queueledger.signing.keyring import Keyring
from queueledger.snapshots.loading import start_of
from queueledger.snapshots.parts import parts_of, scratch_file, stored_snapshot
from queueledger.store.database import Connection, Database, Driver, driver_of
from queueledger.store.digest import table_digest
from queueledger.store.event_blocks import StoredEvent
from queueledger.store.events import cut_of, events_at, first_events_after, points_of, positions
from queueledger.store.expiry import log_start
from queueledger.store.import_queries import lock_imports
from queueledger.store.partitions import Feed, Position, feed_of
from queueledger.store.rebuild_lock import fail_when_awaited
from queueledger.store.shadow_schema import DERIVED, LOG, ShadowSchema
from queueledger.store.usage_checksums import usage_checksums
from queueledger.store.usage_queries import first_start
from queueledger.supervision import first_of

logger = logging.getLogger(__name__)

_CARRIED_TABLES = ("rollups", "marks", "gaps")
"""Those that must come out exactly as they are."""


class Expired(NamedTuple):
    expiry: ExpiryFact
    events: int
    records: int


@dataclass(frozen=True)
class Expiry:
    """One attempt. It raises before it has removed anything, unless only Kafka's copy."""

    database: Database
    log: Log
    topic: Topic | None
    folder: ArchiveFolder
    keys: KeyStore
    keyring: Keyring
    close: CloseFact
    zone: str
    progress: ProgressCallback

    async def run(self) -> Expired:
        """It can take hours, so it stops as soon as a lost topic needs its lock."""
        return await first_of(self._run(), fail_when_awaited(self.database))

    async def _run(self) -> Expired:
        if self.topic:
            # Before taking the lock, which the repair of a lost topic needs.
            firsts = await self._firsts()
            await require_entries(self.topic, {at: row.entry for at, row in firsts.items()})
        await self._verify()
        async with AsyncExitStack() as stack:
            shadow = await stack.enter_async_context(
                ShadowSchema.open(self.database, (*LOG, *DERIVED))
            )
            file = stack.enter_context(scratch_file())
            async with self.database.snapshot() as connection:
                private = await self._check_ledger(connection)
                previous = await _copy_opening(connection, file)
                await extend_opening(connection, self.close, self.zone, file)
                snapshot = await stack.enter_async_context(stored_snapshot(connection, self.close))
                final = [
                    each for each in await closes(connection) if each.month <= self.close.month
                ]
                earliest = await first_start(connection) or self.close.start
            await shadow.create_partitions(start_of(self.close.cut))
            ledger = _ShorterLedger(shadow, self.progress, self.close, Beginning(snapshot, file))
            await ledger.catch_up()
            await shadow.analyse()
            records, reached = await ledger.carry_totals(file)

            self.progress("archiving", 0, 0)
            archive = await archive_log(
                self.database, self.folder, self.close, self.keyring, self.progress
            )
            firsts = await self._firsts()
            recorded = max(archive.recorded, records.changed, previous.recorded if previous else 0)
            expiry = ExpiryFact(
                *(self.close.month, self.close.id, self.close.end),
                cut=[_with_offset(at, firsts, reached) for at in self.close.cut],
                first=firsts[PARTITION].chain.hex(),
                reached=points_of(reached),
                recorded=min(recorded, int(time.time())),  # A writer's clock may have been wrong.
                first_start=earliest,
                archives=[*(previous.archives if previous else ()), (self.close.end, archive.name)],
                archive_hash=archive.hash,
                opening_hash=await asyncio.to_thread(hash_of, file),
            )
            await self._keep_opening(expiry, file)
            await self._take_effect(ledger, expiry, file, private)
        self.folder.remove_openings(final, expiry)
        return Expired(expiry, archive.events, records.count)

    async def _verify(self) -> None:
        """The totals are taken from the live records, whose events will not be there to check."""
        async with self.database.snapshot() as connection:
            await self._check_ledger(connection)  # What is quick to find, first.
        found = await verify_live(self.database, None, progress=self.progress)
        if found.problems:
            raise IntegrityError(f"the ledger fails `audit verify`: {found.problems[0]}")

    async def _check_ledger(self, connection: Connection) -> Ed25519PrivateKey:
        """An expiry signs the statements and the earlier totals again, so none may be forged."""
        feed = await feed_of(await driver_of(connection))
        if feed is not (Feed.KAFKA if self.topic else Feed.DIRECT):
            raise QueueledgerError(
                "the topic is being restored"
                if feed is Feed.RESTORING
                else "QUEUELEDGER_KAFKA_BOOTSTRAP must be as the service has it"
            )
        if self.keyring.private is None:
            raise QueueledgerError("the service's signing key was not found")
        checked = await check_all(connection, self.keyring)
        valid = {each.receipt.number for each in checked if each.status == "valid"}
        if self.close.number not in valid:
            raise QueueledgerError("its close was not signed with a key that the service has")
        await trusted_opening(connection, self.keyring, checked)
        return self.keyring.private

    async def _firsts(self) -> dict[int, StoredEvent]:
        """The first event that stays, in each partition that has one."""
        async with self.database.writing() as driver:
            return await first_events_after(driver, cut_of(start_of(self.close.cut)))

    async def _keep_opening(self, expiry: ExpiryFact, file: IO[bytes]) -> None:
        """With this copy, the ledger can still be rebuilt from Kafka if the database is lost."""

        async def chunks() -> AsyncIterator[bytes]:
            for part in parts_of(file):
                yield part

        def check(path: Path) -> None:
            with path.open("rb") as written:
                if hash_of(written) != expiry.opening_hash:
                    raise IntegrityError("it does not hold what was written")

        await self.folder.keep(opening_name(expiry), chunks(), check)

    async def _take_effect(
        self, ledger: _ShorterLedger, expiry: ExpiryFact, file: IO[bytes], key: Ed25519PrivateKey
    ) -> None:
        self.progress("announcing", 0, 0)
        messages = expiry_messages(expiry, key)
        opening = await asyncio.to_thread(Opening, messages[PARTITION].payload, file)
        try:
            await self.keys.update(lambda keyring: keyring.with_expiry(expiry_hash(opening.event)))
        except KeyStoreError as error:  # The receipt matters only if the key is revoked.
            logger.warning("the expiry of %s has no receipt: %s", expiry.month, error)
        await save_opening(ledger.shadow.database, opening)
        async with self.database.session() as holder:
            # An import that has been checked against the whole ledger must reach it first.
            await lock_imports(holder)
            await self._until_projected(await self.log.append(messages))
            await ledger.when_level(ledger.check_unchanged)
            if self.topic:
                self.progress("deleting from Kafka", 0, 0)
                await self._shorten(self.topic)
            self.progress("switching", 0, 0)
            await ledger.replace_live()

    async def _shorten(self, topic: Topic) -> None:
        """Transactions' markers after the cut stay, for a projector that stands just there."""
        firsts = {at: row.entry for at, row in (await self._firsts()).items()}
        offsets = {at: first.offset for at, first in firsts.items()}
        async with self.database.writing() as driver:
            start = await log_start(driver)
            for at in self.close.cut:
                if at.sequence > start[at.partition].sequence:
                    [last] = await events_at(driver, at.partition, [at.sequence])
                    offsets[at.partition] = last.offset + 1
        await delete_before(topic, offsets, firsts)

    async def _until_projected(self, offsets: dict[int, int]) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            ends = await log_ends(self.database)
            if all(ends[at].next_offset > offset for at, offset in offsets.items()):
                return
            await asyncio.sleep(0.2)
        raise QueueledgerError("the projector is not reading the log")


def _with_offset(
    point: CutPoint, firsts: dict[int, StoredEvent], ends: dict[int, Position]
) -> CutPoint:
    """A close's offsets are out of date if the topic has been restored since."""
    first = firsts.get(point.partition)
    offset = first.offset if first else ends[point.partition].next_offset
    return msgspec.structs.replace(point, next_offset=offset)


async def _copy_opening(connection: Connection, file: IO[bytes]) -> ExpiryFact | None:
    async with stored_opening(connection) as opening:
        if opening is None:
            return None
        opening.file.seek(0)
        await asyncio.to_thread(shutil.copyfileobj, opening.file, file)
        return opening.expiry


class _ShorterLedger(NewLedger):
    """The live ledger, without the events up to the close's cut."""

    def __init__(
        self,
        shadow: ShadowSchema,
        progress: ProgressCallback,
        close: CloseFact,
        beginning: Beginning,
    ) -> None:
        super().__init__(shadow, progress)
        self._close, self._beginning = close, beginning
        self._difference: int | None = None

    async def start(self) -> dict[int, Position]:
        return start_of(self._close.cut)

    async def begin(self) -> None:
        await self.begin_with(self._beginning)

    async def carry_totals(self, file: IO[bytes]) -> tuple[ExpiredRecords, dict[int, Position]]:
        """Add what only the live ledger holds to the opening, and to this ledger's rollups."""
        new, start = self.shadow.database, file.seek(0, 2)
        edges = await asyncio.to_thread(edges_of, read_lines(file))
        records = ExpiredRecords(self._close, Totals(edges), file)
        async with AsyncExitStack() as stack:
            live = await self.level_snapshot(stack)
            driver = await driver_of(live)
            reached, self._difference = await positions(driver), await self._compare_usage(live)
            expected = [await table_digest(live, table) for table in _CARRIED_TABLES]
            await records.compare(driver, new, self.progress)
        await add_totals(new, read_lines(file, start))
        async with new.snapshot() as own:
            for table, digest in zip(_CARRIED_TABLES, expected, strict=True):
                if await table_digest(own, table) != digest:
                    raise IntegrityError(
                        f"the table {table} does not follow from the records and the log; "
                        "check the ledger with the command audit verify"
                    )
        await add_edges(new, read_lines(file, start), edges)
        return records, reached

    async def check_unchanged(self, _: Driver) -> None:
        """While writers wait: what has happened since the totals were taken changes none."""
        async with self.shadow.live.snapshot() as live:
            if await self._compare_usage(live) != self._difference:
                raise QueueledgerError("a late event changed the totals while they were carried")
            if unsettled := await unsettled_months(live, self._close, await closes(live)):
                raise QueueledgerError(unsettled[min(unsettled)])

    async def switch(self, driver: Driver) -> None:
        await self.check_unchanged(driver)
        await self.shadow.adopt_live_checksums(driver)
        await super().switch(driver)

    async def _compare_usage(self, live: Connection) -> int:
        """A checksum of the holdings that only the live ledger has."""
        async with self.shadow.database.snapshot() as new:
            [(_, own)] = await usage_checksums(new, [(0, FOREVER)])
        [(_, theirs)] = await usage_checksums(live, [(0, FOREVER)])
        return (theirs - own) % PRIME
