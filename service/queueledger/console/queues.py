"""The queue tree, the waiting line, and why a job waits."""

from collections.abc import Iterable
from http import HTTPStatus

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from queueledger.console.request_context import ApiRefusedError, Document, WithPageRequest, link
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
    """A job may have gone since its link was shown. Its changes then say what became of it."""
    page.template = "why.html"
    try:
        report = await page.get("why", page.chosen("podgroup", "namespace"))
    except ApiRefusedError as error:
        group = {"object": f"podgroup/{page['namespace']}/{page['podgroup']}"}
        is_gone = error.status == HTTPStatus.NOT_FOUND and page["namespace"]
        if is_gone and await page.get_if_found("history", group, limit=1):
            return RedirectResponse(link("changes", group))
        raise
    return await page.show(report=report)


def resource_choice(rows: Iterable[Document], wanted: str) -> Document:
    """The resources to choose from, and the chosen one: by default, one that a queue limits."""
    limited: set[str] = set()
    held: set[str] = set()
    for row in rows:
        limited.update(name for limit in _LIMITS for name in row[limit] or ())
        held.update(row["allocated"])
    resource = wanted or by_interest(limited or held or ["cpu"])[0]
    return {"resources": by_interest({*limited, *held, resource}), "resource": resource}
