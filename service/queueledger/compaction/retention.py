"""The step of compaction that lets old months expire."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from queueledger.audit.chain_check import ProgressCallback, no_progress
from queueledger.compaction.expired_records import NotYetError
from queueledger.compaction.expiry import Expired, Expiry
from queueledger.compaction.expiry_plan import plan_expiry
from queueledger.domain.accounting.events import Entry
from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import Instant, instant_text
from queueledger.eventlog.interface import Log
from queueledger.eventlog.topic import Topic
from queueledger.eventlog.truncation import DeletionCheck
from queueledger.opening.files import ArchiveFolder
from queueledger.settings import Settings
from queueledger.signing.key_stores import open_key_store
from queueledger.store.database import Database
from queueledger.store.events import cut_of, first_events_after
from queueledger.store.expiry import log_start


class Outcome(NamedTuple):
    expired: Expired | None = None
    obstacle: str = ""
    """Why a month that is old enough has to wait."""

    def report(self) -> str:
        if self.expired is None:
            return ""
        expiry, events, records = self.expired
        return (
            f"The months up to {expiry.month} have expired: {events:,} events and {records:,} "
            f"objects moved to the archive {expiry.archives[-1][1]}. Detail is kept from "
            f"{instant_text(expiry.end)}."
        )


@dataclass
class Retention:
    settings: Settings
    database: Database
    log: Log
    topic: Topic | None
    _refused: tuple[str, str] = ("", "")
    """The id of a close that cannot be expired to, and why. Finding that out takes long."""

    def __post_init__(self) -> None:
        self._deletions = DeletionCheck(self.topic) if self.topic else None

    async def run(self, progress: ProgressCallback = no_progress, now: Instant = 0) -> Outcome:
        """The caller has the compaction lock."""
        months, archive_dir = self.settings.retention_months, self.settings.archive_dir
        if not (months and archive_dir):
            return Outcome()
        folder = ArchiveFolder(archive_dir)
        if self._deletions:
            with suppress(QueueledgerError):  # The other roles report a topic that is down or lost.
                await self._deletions.delete_again(await self._first_entries())
        async with self.database.snapshot() as connection:
            close, obstacle = await plan_expiry(connection, months, now or int(time.time()))
        if close is None:
            return Outcome(None, obstacle)
        if close.id == self._refused[0]:
            return Outcome(None, self._refused[1])
        try:
            async with open_key_store(self.settings) as keys:
                stores = self.database, self.log, self.topic, folder, keys
                expiry = Expiry(*stores, await keys.load(), close, self.settings.timezone, progress)
                return Outcome(await expiry.run(), obstacle)
        except NotYetError as error:
            self._refused = close.id, f"{close.month} cannot expire yet: {error}"
            return Outcome(None, self._refused[1])
        except QueueledgerError as error:
            raise QueueledgerError(f"{close.month} has not expired: {error}") from error

    async def _first_entries(self) -> dict[int, Entry]:
        """Of the partitions whose earlier events have expired."""
        async with self.database.writing() as driver:
            cut = cut_of(await log_start(driver))
            firsts = await first_events_after(driver, {at: cut[at] for at in cut if cut[at]})
        return {partition: row.entry for partition, row in firsts.items()}
