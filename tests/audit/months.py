"""Months whose bills rest on much that happened before they began."""

from queueledger.domain.accounting.events import Gap, Message
from queueledger.domain.accounting.facts import GpuActivityFact, ImportFact, QueueFact
from queueledger.domain.activity.shards import Shard
from tests.support.books import Books
from tests.support.money import adjustment, card, rate
from tests.support.objects import DEVICE, GPU
from tests.support.story import at

APRIL, MAY, JUNE, JULY = 744, 1464, 2208, 2928
"""In hours."""


async def march(ledger, **options):
    books = Books(ledger)
    rates = rate(GPU, "3"), rate(GPU, "1", queue="research", subtree=True), rate(DEVICE, "2")
    card(books, "standard", *rates, sharing={"idle": {}})
    adjustment(books, "goodwill", "vision", "2026-03", "-1.50")
    books.capacity_known(at(0))
    books.node(at(0), "node-1", 8, "H100")
    books.node(at(0), "old-node", 8, "L4")
    books.node(at(5), "old-node", 8, "L4", removed=True)
    books.namespace(at(0), "a", "vision")
    books.namespace(at(0), "b", "speech")
    for hour, parent in enumerate(["root", "root", "research", "research", "research"]):
        books.see(at(hour), "", "nlp", QueueFact(parent=parent, weight=hour))
    books.group(at(1), "a", "gone", "nlp")
    books.group(at(1), "b", "awaited", "nlp")
    books.claim(at(2), "a", "devices", 2, ["long"])
    books.pod(at(2), "a", "long", group="gone", claims=["devices"], scheduled_at=at(2))
    books.pod(at(2), "b", "waiting", group="awaited", node="", phase="Pending")
    books.claim(at(3), "a", "devices", 0, [], removed=True)
    books.group(at(3), "a", "gone", "nlp", removed=True)
    books.group(at(3), "b", "awaited", "nlp", removed=True)
    books.ran(at(3), at(4), "b", "brief")
    books.pod(at(4), "b", "brief", phase="Succeeded", finished_at=at(4), removed=True)
    books.see(at(APRIL), "b", "old-row", ImportFact("q", at(10), at(15), {GPU: "1"}))
    for hour in (10, APRIL - 1):
        name = Shard(at(hour), at(hour + 1), 0).name
        books.see(at(hour + 1), "", name, GpuActivityFact(at(hour), at(hour + 1), []))
    books.messages.append(Message(1, b"", b"\xff not an event"))
    books.put(Gap("Pod", at(APRIL), at(APRIL + 1)), at(APRIL + 1))
    await books.close("2026-03", through=APRIL + 2, **options)
    return books


async def april(books, **options):
    books.pod(at(APRIL + 5), "b", "waiting", group="awaited", scheduled_at=at(APRIL + 5))
    books.node(at(APRIL + 7), "node-1", 8, "H100", cordoned=True)
    books.namespace(at(APRIL + 9), "a", "speech")
    books.ran(at(APRIL + 20), at(APRIL + 30), "b", "in-april", 2)
    await books.close("2026-04", through=MAY + 2, **options)


async def may(books, **options):
    books.ran(at(MAY + 20), at(MAY + 30), "b", "in-may", 4)
    await books.close("2026-05", through=JUNE + 2, **options)
