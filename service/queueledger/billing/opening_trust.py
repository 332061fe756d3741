"""Whether the service made the opening that the ledger begins with."""

from collections.abc import Sequence
from contextlib import suppress

from queueledger.billing.signature_check import Checked
from queueledger.billing.statements import PARTITION, closes
from queueledger.domain.accounting.facts import ExpiryFact
from queueledger.domain.errors import InputError, IntegrityError
from queueledger.signing.close_signature import ForgeryError, manifest_of
from queueledger.signing.covered_openings import CoveredOpenings, expiry_hash
from queueledger.signing.keyring import Keyring
from queueledger.store.database import Connection, driver_of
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
    covered = CoveredOpenings(set(keyring.expiries))
    for close, each in zip(await closes(connection), checked, strict=True):
        if each.status == "valid":
            covered.add_close(each.opening, close.cut[PARTITION].sequence)
    with suppress(ForgeryError, InputError):
        if manifest := manifest_of(row.event):
            sequence = await logged_at(connection, row.event)
            if problem := covered.problem(row.event, manifest.key, sequence, keyring.public):
                raise IntegrityError(problem)
            return expiry_hash(row.event)
    raise IntegrityError("the table opening differs from what was signed; it was edited")


async def logged_at(connection: Connection, event: bytes) -> int | None:
    """The sequence of this `Expiry` event in the partition of the closes."""
    named = Selection.of([f"{ExpiryFact.kind}//{expiry_of(event).month}"])
    pages = selected_events(await driver_of(connection), named)
    found = [row async for page in pages for row in page if row.partition == PARTITION]
    return next((row.sequence for row in found if row.payload == event), None)
