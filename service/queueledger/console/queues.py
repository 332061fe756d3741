"""The queue tree, the waiting line, and why a job waits."""

from collections.abc import Iterable

from fastapi import APIRouter, Response

from queueledger.console.request_context import Document, WithPageRequest
from queueledger.domain.units import by_interest

router = APIRouter()

QUEUE_ROWS = 40
_WAITING_ROWS = 20
_LIMITS = ("guarantee", "deserved", "capability")


@router.get("/queues")
async def queues(page: WithPageRequest) -> Response:
    page.template = "queues.html"
    part = page.chosen("queue", "namespace", "search")
    offset, line = page.offset(), page.offset("line")
    order = page.chosen("sort", "resource")
    tree = await page.get("queues", part | order, offset=offset, limit=QUEUE_ROWS)
    waiting = await page.get("pending", part, offset=line, limit=_WAITING_ROWS)
    return await page.show(
        tree=tree,
        waiting=waiting,
        size=QUEUE_ROWS,
        line_size=_WAITING_ROWS,
        **resource_choice(tree["rows"], page["resource"]),
    )


@router.get("/why")
async def why(page: WithPageRequest) -> Response:
    page.template = "why.html"
    return await page.show(report=await page.get("why", page.chosen("podgroup", "namespace")))


def resource_choice(rows: Iterable[Document], wanted: str) -> Document:
    """The resources to choose from, and the chosen one: by default, one that a queue limits."""
    limited: set[str] = set()
    held: set[str] = set()
    for row in rows:
        limited.update(name for limit in _LIMITS for name in row[limit] or ())
        held.update(row["allocated"])
    resource = wanted or by_interest(limited or held or ["cpu"])[0]
    return {"resources": by_interest({*limited, *held, resource}), "resource": resource}
