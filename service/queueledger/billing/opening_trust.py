"""Whether the service made the opening that the ledger begins with."""

from collections.abc import Sequence
from operator import attrgetter

from queueledger.billing.signature_check import Checked
from queueledger.billing.statements import PARTITION, closes
from queueledger.domain.accounting.facts import CutPoint, ExpiryFact
from queueledger.domain.accounting.hash_chain import link
from queueledger.domain.errors import InputError, IntegrityError
from queueledger.signing.close_signature import ForgeryError, manifest_of
from queueledger.signing.covered_openings import CoveredOpenings, expiry_hash
from queueledger.signing.keyring import Keyring
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import events_at, pages
from queueledger.store.expiry import expiry_of
from queueledger.store.opening_rows import load_row
from queueledger.store.subject_events import Selection, selected_events


async def trusted_opening(
    connection: Connection, keyring: Keyring, checked: Sequence[Checked]
) -> str:
    """Its `expiry_hash`, or "" if nothing has expired. Raises `IntegrityError`.

    `checked` is what `check_all` returned.
    """
    if (row := await load_row(await driver_of(connection))) is None:
        return ""
    try:
        manifest, sequence = manifest_of(row.event), await logged_at(connection, row.event)
    except ForgeryError, InputError:
        manifest = None
    if manifest is None:
        raise IntegrityError("the table opening differs from what was signed; it was edited")
    covered, cuts = CoveredOpenings(set(keyring.expiries)), []
    for close, each in zip(await closes(connection), checked, strict=True):
        if each.status == "valid":
            covered.add_close(each.opening, close.cut[PARTITION].sequence)
            cuts.append(close.cut[PARTITION])
    if covered.problem(row.event, manifest.key, None, keyring.public):
        # Only its place within a cut can cover it now, and a row's place is easy to forge.
        is_placed = sequence and await _leads_to_a_cut(connection, sequence, cuts)
        place = sequence if is_placed else None
        if problem := covered.problem(row.event, manifest.key, place, keyring.public):
            raise IntegrityError(problem)
    return expiry_hash(row.event)


async def _leads_to_a_cut(connection: Connection, sequence: int, cuts: Sequence[CutPoint]) -> bool:
    """Whether the events from this one on hash to the head that the next close signed."""
    driver = await driver_of(connection)
    later = [cut for cut in cuts if cut.sequence >= sequence]
    if not (later and (before := await events_at(driver, PARTITION, [sequence - 1]))):
        return False
    cut, head, reached = min(later, key=attrgetter("sequence")), before[0].chain, sequence - 1
    async for page in pages(driver, PARTITION, reached, cut.sequence):
        for row in page:
            head = link(head, row.recorded_ms, row.payload)
        reached += len(page)
    return (reached, head.hex()) == (cut.sequence, cut.head)


async def logged_at(connection: Connection, event: bytes) -> int | None:
    """The sequence of this `Expiry` event in the partition of the closes."""
    named = Selection.of([f"{ExpiryFact.kind}//{expiry_of(event).month}"])
    selected = selected_events(await driver_of(connection), named)
    found = [row async for page in selected for row in page if row.partition == PARTITION]
    return next((row.sequence for row in found if row.payload == event), None)
