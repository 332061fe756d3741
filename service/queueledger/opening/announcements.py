"""The `Expiry` events, which say on the log what is about to leave it."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from queueledger.billing.close_publisher import SOURCE
from queueledger.domain.accounting.events import Entry, Message, Observation, write_event
from queueledger.domain.accounting.facts import ExpiryFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import moment_of
from queueledger.signing.close_signature import signed
from queueledger.store.database import Connection
from queueledger.store.events import Cut
from queueledger.store.expiry import expiry_of
from queueledger.store.record_queries import records_of

_HINT = f'"{ExpiryFact.kind}"'.encode()


def expiry_messages(expiry: ExpiryFact, private: Ed25519PrivateKey) -> list[Message]:
    """One for each partition, so that even an idle one has an event after the cut."""
    now, name, messages = int(time.time()), f"expiry-{uuid.uuid4().hex}", []
    for point in expiry.cut:
        seen = Observation(f"{name}/{point.partition}", expiry.month, now, expiry)
        payload = write_event(seen, id=seen.uid, cluster=SOURCE, time=moment_of(now))
        messages.append(Message(point.partition, SOURCE.encode(), signed(payload, {}, private)))
    return messages


def expiries_among(entries: Iterable[Entry]) -> Iterator[tuple[bytes, ExpiryFact]]:
    """Each with its event."""
    for entry in entries:
        if _HINT in entry.payload:
            with suppress(InputError):
                yield entry.payload, expiry_of(entry.payload)


async def announced_cut(connection: Connection) -> Cut:
    """The topic may lack the events up to here, even while the database still has them."""
    cut: Cut = {}
    for record in await records_of(connection, ExpiryFact.kind):
        for point in record.fact.cut if isinstance(record.fact, ExpiryFact) else ():
            cut[point.partition] = max(point.sequence, cut.get(point.partition, 0))
    return cut
