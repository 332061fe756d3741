"""The imports in a ledger, and the voids of them."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from queueledger.domain.accounting.facts import ImportFileFact, ImportVoidFact
from queueledger.domain.instants import Instant, moment_of
from queueledger.domain.quantities import total
from queueledger.store.database import Connection, driver_of
from queueledger.store.expiry import detail_since
from queueledger.store.import_queries import RowGroup, row_groups
from queueledger.store.record_queries import records_of

# Versions 0.1 and 0.2 wrote this many rows at a time, and waited at most a minute for each lot.
_OLD_BATCH_ROWS = 1000
_OLD_PAUSE_SECONDS = 120


@dataclass
class Import:
    id: str
    group: RowGroup
    file: str = ""
    void: ImportVoidFact | None = None
    voided: Instant | None = None

    @property
    def state(self) -> str:
        if not self.group.live_rows:
            return "voided"
        return "partly voided" if self.void else "active"


def new_id(now: Instant) -> str:
    return f"{moment_of(now):%Y%m%d}-{secrets.token_hex(4)}"


async def list_imports(connection: Connection) -> list[Import]:
    """Oldest first. One that reaches into an expired month may have lost rows, so is left out."""
    since, expired = await detail_since(connection), set()
    groups = await row_groups(await driver_of(connection))
    named = [Import(each.source.import_id, each) for each in groups if each.source.import_id]
    old = _old_imports(each for each in groups if not each.source.import_id)
    found = {each.id: each for each in (*named, *old)}
    for kind in (ImportFileFact, ImportVoidFact):
        for record in await records_of(connection, kind.kind):
            match found.get(record.name), record.fact:
                case Import() as each, ImportFileFact(file=file, start=start):
                    each.file = file
                    expired.update([each.id] * (start < since))
                case Import() as each, ImportVoidFact() as void:
                    each.void, each.voided = void, record.created
    kept = (each for each in found.values() if each.group.start >= since and each.id not in expired)
    return sorted(kept, key=lambda each: (each.group.source.first, each.id))


def _old_imports(groups: Iterable[RowGroup]) -> list[Import]:
    """Rows without an id are of one import until a lot that is not full, or a pause."""
    found: list[Import] = []
    for group in sorted(groups, key=lambda each: each.source):
        source = group.source
        if found and _continues(whole := found[-1].group, group):
            whole.source = whole.source._replace(last=source.last)
            whole.start, whole.end = min(whole.start, group.start), max(whole.end, group.end)
            whole.rows, whole.live_rows = whole.rows + group.rows, whole.live_rows + group.live_rows
            whole.usage = total([whole.usage, group.usage])
        else:
            # Voids are stored under this id, so it cannot change.
            digest = hashlib.sha256(f"{source.cluster}/{source.first}/{source.author}".encode())
            name = f"{moment_of(source.first):%Y%m%d}-{digest.hexdigest()[:8]}"
            found.append(Import(name, group))
    return found


def _continues(whole: RowGroup, group: RowGroup) -> bool:
    before, after = whole.source, group.source
    return (
        (before.cluster, before.author) == (after.cluster, after.author)
        and whole.rows % _OLD_BATCH_ROWS == 0
        and after.first - before.last <= _OLD_PAUSE_SECONDS
    )
