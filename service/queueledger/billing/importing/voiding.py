"""Withdrawing an import: one event with the author and reason, and one for each row."""

import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from queueledger.billing.importing.catalog import Import, list_imports
from queueledger.billing.importing.cells import quoted
from queueledger.billing.importing.names import read_text
from queueledger.billing.importing.publisher import (
    INTERRUPTIONS,
    ImportProgress,
    Publisher,
    UnfinishedError,
    about_import,
    cause_of,
)
from queueledger.domain.accounting.events import Observation
from queueledger.domain.accounting.facts import ImportFact, ImportVoidFact
from queueledger.domain.accounting.records import Record
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.instants import instant_text
from queueledger.eventlog.interface import Log
from queueledger.store.database import Database
from queueledger.store.expiry import current_expiry
from queueledger.store.import_queries import lock_imports, select_live_rows, selected_rows

MAX_REASON = 500
PAGE_ROWS = 1000


@dataclass
class Voider:
    database: Database
    log: Log
    author: str
    patience_seconds: float = 60
    progress: ImportProgress = field(default_factory=ImportProgress)

    async def run(self, import_id: str, reason: str) -> Import:
        """Returns once queries no longer count the rows."""
        if not (reason := read_text(reason.strip(), MAX_REASON)):
            raise InputError("a void needs a reason")
        async with self.database.session() as driver:
            await lock_imports(driver)
            found = await self._find(import_id)
            group, now = found.group, int(time.time())
            tenants = await select_live_rows(driver, group.source)
            self.progress = ImportProgress("voiding", 0, group.live_rows)
            opening = []
            if not found.void:
                found.void = ImportVoidFact(self.author, group.start, group.end, tenants, reason)
                found.voided = now
                opening.append(about_import(import_id, found.void, now))
            cluster = group.source.cluster
            events = Publisher(self.log, driver, cluster, self.patience_seconds, self.progress)
            pages = selected_rows(driver, PAGE_ROWS)
            try:
                await events.publish(
                    opening, (list(map(self._withdrawal, records)) async for records in pages)
                )
            except INTERRUPTIONS as error:
                raise UnfinishedError(
                    f"{cause_of(error)} during the void; void the import again to finish"
                ) from error
        group.live_rows = 0
        return found

    async def _find(self, import_id: str) -> Import:
        async with self.database.snapshot() as connection:
            imports, expiry = await list_imports(connection), await current_expiry(connection)
        found = next((each for each in imports if each.id == import_id), None)
        if found is None:
            final = expiry and f". The months up to {expiry.month} have expired and are final"
            raise NotFoundError(
                f"there is no import {quoted(import_id)}{' that can be voided' if final else ''}; "
                f"`queueledger imports` lists them{final or ''}"
            )
        if found.void and found.voided and not found.group.live_rows:
            raise InputError(
                f"the import {import_id} was voided at {instant_text(found.voided)} "
                f"by {found.void.author}"
            )
        return found

    def _withdrawal(self, row: Record) -> Observation:
        assert isinstance(row.fact, ImportFact)
        return Observation(
            *(row.uid, row.name, row.created),
            fact=replace(row.fact, voided_by=self.author),
            namespace=row.namespace,
            listing=row.listing,
            resource_version=str(row.version + 1),
            removed=True,
        )
