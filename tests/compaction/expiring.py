"""A ledger with old months, retention to run on it, and a search of all that it stores."""

import json
import time
from base64 import b64decode
from collections import defaultdict
from compression import zstd
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import patch

from queueledger.billing import close_publisher
from queueledger.billing.pricing import priced
from queueledger.compaction.retention import Retention
from queueledger.domain.accounting.events import Gap, Message
from queueledger.domain.accounting.facts import ImportFact, ImportFileFact, QueueFact
from queueledger.domain.accounting.holdings import Basis
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import boundaries
from queueledger.settings import Settings
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.store.tables import ACCOUNT_FIELDS
from queueledger.store.usage_queries import UsageQuery
from tests.support.books import Books
from tests.support.money import card, rate
from tests.support.objects import DEVICE, GPU
from tests.support.story import at

APRIL, MAY, JUNE, JULY = 744, 1464, 2208, 2928
"""In hours."""
MARCH_IS_DUE, APRIL_IS_DUE = MAY + 3, JUNE + 3
EXPIRING = ("march-pod", "alice@example.com", "old-row")
"""Names that only March has."""


@contextmanager
def closing_at(instant):
    clock = SimpleNamespace(time=lambda: instant, monotonic=time.monotonic)
    with patch.object(close_publisher, "time", clock):
        yield


class OldBooks(Books):
    """Each month is closed two hours after its end in UTC, and expires a month after that."""

    def __init__(self, ledger, folder, zone="UTC", topic=None):
        super().__init__(ledger)
        self.zone, self.topic, self.archives = zone, topic, folder / "archives"
        self.archives.mkdir(parents=True)
        self.keys = FolderKeyStore(folder / "keys")
        self.options = {
            "retention_months": 1,
            "archive_dir": self.archives,
            "signing_key_dir": folder / "keys",
            "timezone": zone,
        }

    async def close_at(self, month, hours, **options):
        with closing_at(at(hours + 2)):
            return await self.close(month, self.zone, hours + 2, keys=self.keys, **options)

    async def expire(self, hours):
        stores = self.ledger.database, self.ledger.log, self.topic
        return await Retention(Settings(**self.options), *stores).run(now=at(hours))

    def tell_march(self):
        rates = rate(GPU, "3"), rate(GPU, "1", queue="research", subtree=True), rate(DEVICE, "2")
        card(self, "standard", *rates, sharing={"idle": {}})
        card(self, "dearer", rate(GPU, "5"), *rates[1:], valid_from=at(30) + 1234)
        self.capacity_known(at(0) + 7)
        self.node(at(0), "node-1", 16, "H100")
        self.namespace(at(0), "a", "vision")
        self.namespace(at(0), "b", "speech")
        self.see(at(0), "", "nlp", QueueFact(parent="root"))
        self.group(at(1), "a", "train", "nlp")
        self.heartbeat(at(1) + 11)
        self.claim(at(2), "a", "devices", 2, ["long"])
        self.pod(at(2), "a", "long", group="train", claims=["devices"], scheduled_at=at(2))
        self.pod(at(2), "b", "vanishing", scheduled_at=at(2))
        self.see(at(20.4), "", "nlp", QueueFact(parent="research"))
        for number in range(40):
            start, name = at(3 + number) + 83 * number, f"march-pod-{number}"
            own = {"group": "train", "user": "alice@example.com", "scheduled_at": start}
            self.pod(start, "ab"[number % 2], name, 2, **own)
            over = {"phase": "Succeeded", "finished_at": start + 5000, "removed": True}
            self.pod(start + 5000, "ab"[number % 2], name, 2, **own, **over)
        self.put(Gap("Pod", at(50), at(51)), at(51))
        whole = ImportFileFact("pat", at(10), at(15.5), ["lab"], "old.csv")
        self.see(at(60), "", "20260303-00000000", whole)
        row = ImportFact("q", at(10), at(15.5), {GPU: "1"}, "lab", import_id="20260303-00000000")
        self.see(at(60), "c", "old-row", row)
        self.messages.append(Message(1, b"", b"\xff march-pod is not an event"))

    def tell_april(self):
        self.see(at(APRIL + 5), "", "nlp", QueueFact(parent="research", weight=4))
        self.namespace(at(APRIL + 9), "a", "speech")
        self.ran(at(APRIL + 20), at(APRIL + 30), "b", "april-pod", 2, user="bob@example.com")
        self.pod(at(APRIL + 30), "b", "april-pod", 2, phase="Succeeded", removed=True)
        self.heartbeat(at(APRIL + 40))
        self.listing += 1
        self.relisted(at(APRIL + 41), "Pod", ["Pod-a-long"], since=at(APRIL + 40))

    async def two_months(self):
        self.tell_march()
        await self.close_at("2026-03", APRIL)
        self.tell_april()
        await self.close_at("2026-04", MAY)
        return self

    async def totals(self, end=MAY):
        """Usage and cost by every dimension of an account, for each local day and some hours."""
        zone, bases = zone_named(self.zone), {"basis": list(Basis)}
        days = boundaries(at(-48), at(end), "day", zone)[1:]
        hours = boundaries(at(-1), at(50), "hour", zone)[1:-1]
        async with self.ledger.database.snapshot() as connection:
            return [
                await priced(connection, UsageQuery(cuts, ACCOUNT_FIELDS, bases), at(end))
                for cuts in (days, hours)
            ]


def unpacked(payloads):
    """The events, followed by the snapshots in them."""
    snapshots = defaultdict(bytes)
    for payload in payloads:
        with suppress(ValueError, KeyError):
            event = json.loads(payload)
            snapshots[event["data"]["name"]] += b64decode(event["content"])
    return b"\n".join([*payloads, *(zstd.decompress(each) for each in snapshots.values() if each)])


async def everything_in(ledger):
    """Every value of every table in every schema, with whatever is compressed in it."""
    found = [unpacked([event.payload for event in await ledger.events()])]
    for (table,) in await ledger.query(
        "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r'"
        " AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')"
    ):
        for row in await ledger.query(f"TABLE {table}"):
            for value in row:
                found.append(value if isinstance(value, bytes) else str(value).encode())
                if found[-1].startswith(b"\x28\xb5\x2f\xfd"):
                    found.append(zstd.decompress(value))
    return b"\n".join(found)


def names_in(content):
    return [name for name in EXPIRING if name.encode() in content]
